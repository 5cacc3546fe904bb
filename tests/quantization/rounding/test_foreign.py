import gguf
import numpy as np
import pytest
import torch

from anybit.errors import InputError
from anybit.quantization.rounding.foreign import coded_grid, coded_rounding, gguf_grids
from anybit.quantization.rounding.foreign.affine_grids import AffineGrid, SymmetricGrid, mlx_choices
from anybit.quantization.rounding.foreign.gguf_grids import GGUF_CHOICES, GGUF_GRIDS, GgufGrid
from anybit.quantization.rounding.grid import round_matrix
from anybit.quantization.rounding.scale_search import search_in_torch

COLS = 512
WIDE_RANGE = [AffineGrid(4, 64, torch.bfloat16), SymmetricGrid(8, 32, torch.float32)]
GRIDS = [
    *GGUF_GRIDS.values(),
    *WIDE_RANGE,
    AffineGrid(2, 32, torch.float16),
    AffineGrid(3, 128, torch.float32),
    AffineGrid(5, 64, torch.float16),
    AffineGrid(6, 32, torch.bfloat16),
    AffineGrid(8, 64, torch.bfloat16),
    SymmetricGrid(4, 128, torch.float16),
]
every_grid = pytest.mark.parametrize("grid", GRIDS, ids=repr)


@pytest.fixture(scope="module")
def hessian():
    torch.manual_seed(0)
    mixing = torch.randn(COLS, COLS) * torch.arange(1, COLS + 1)[:, None] ** -0.7
    x = torch.randn(2000, COLS) @ mixing * (0.5 * torch.randn(COLS)).exp()
    return x.T @ x


def stored_values(grid, parts):
    """As the runtime reads them, with none of our decoding."""
    if isinstance(grid, GgufGrid):
        kind = gguf.GGMLQuantizationType[grid.name]
        return torch.from_numpy(gguf.dequantize(grid.blocks(parts).numpy(), kind))
    bits = np.unpackbits(parts["codes"].numpy(), axis=1, bitorder="little")
    codes = bits.reshape(len(bits), -1, grid.group_size, grid.bits) @ 2 ** np.arange(grid.bits)
    codes, scales = torch.from_numpy(codes).float(), parts["scales"]
    assert scales.dtype == grid.scale_dtype and (scales >= 0).all()
    if isinstance(grid, SymmetricGrid):
        return ((codes - 2 ** (grid.bits - 1)) * scales[..., None]).flatten(1)
    assert parts["biases"].dtype == grid.scale_dtype
    return (codes * scales[..., None] + parts["biases"][..., None]).flatten(1)


def rounded(grid, weight, hessian, refit=False):
    return round_matrix(grid, weight, grid.objective(weight, hessian), refit)


def loss(grid, parts, weight, hessian):
    errors = (weight - stored_values(grid, parts)).double()
    return float((errors @ hessian.double() * errors).sum())


def awkward_rows():
    rows = torch.randn(16, COLS)
    rows[0], rows[1], rows[2] = 0, 0.37, -0.37
    rows[3] *= (2 * torch.randn(COLS // 16)).exp().repeat_interleave(16)  # every multiple
    rows[4, 100], rows[5, 64:320] = 3000, 0
    rows[6], rows[7] = rows[6].abs() + 5, -rows[7].abs() - 5
    rows[8], rows[9] = rows[8].sign() * 65504, rows[9] * 65504 / rows[9].abs().max() * 0.999
    rows[10:] *= torch.tensor([1e-3, 1e-4, 1e-5, 1e-7, 1e-12, 1e-42])[:, None]
    return rows


@every_grid
@pytest.mark.parametrize("has_feedback", [False, True])
def test_the_runtime_reads_what_we_decode_and_it_is_close(grid, has_feedback):
    weight = awkward_rows()
    parts = rounded(grid, weight, torch.eye(COLS), True) if has_feedback else grid.fit(weight, None)
    values = stored_values(grid, parts)
    assert torch.equal(values, grid.decode(weight.shape, parts)) and not values[0].any()
    held = [grid.blocks(parts)] if isinstance(grid, GgufGrid) else parts.values()
    assert sum(each.nbytes for each in held) == grid.stored_bytes(weight.shape)
    errors, sizes = (each.double().square().mean(1).sqrt() for each in (weight - values, weight))
    floor = 2.0**-24 * (13 if "IQ4" in repr(grid) else 1)  # a step, at fp16's smallest scale
    assert (errors <= 2.5 / 2**grid.bits * sizes + floor).all()


@pytest.mark.parametrize("grid", WIDE_RANGE, ids=repr)
@pytest.mark.parametrize("size", [1e-28, 1e27])
def test_scales_with_a_wide_range_hold_weights_whose_squares_do_not_fit(grid, size, hessian):
    weight = torch.randn(4, COLS) * size
    for parts in grid.fit(weight, None), rounded(grid, weight, hessian, True):
        errors = (weight - stored_values(grid, parts)).double()
        assert errors.norm() < 3 / 2**grid.bits * weight.double().norm()


@pytest.mark.parametrize("grid", [GGUF_GRIDS["Q4_K"], AffineGrid(2, 32, torch.float16)], ids=repr)
def test_a_weight_past_fp16_is_refused_and_not_clipped(grid):
    weight = torch.randn(2, COLS)
    weight[1, 7] = -1e5
    for run in lambda: grid.fit(weight, None), lambda: rounded(grid, weight, torch.eye(COLS)):
        with pytest.raises(InputError, match=r"1e\+05 is past the 65504"):
            run()


@pytest.mark.parametrize("name", GGUF_GRIDS)
def test_sizes_are_ggufs(name):
    cols, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert GGUF_GRIDS[name].stored_bytes((5, 3 * cols)) == 15 * size
    assert GGUF_GRIDS[name].stored_bytes((5, 3 * cols // 2)) is None


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_a_plain_fit_is_closer_than_the_gguf_packages(name):
    weight, grid, kind = torch.randn(16, COLS), GGUF_GRIDS[name], gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = stored_values(grid, grid.fit(weight, None))
    assert (weight - ours).square().sum() < 0.9 * (weight - theirs).square().sum()


def test_q8_0_never_holds_the_code_that_a_byte_cannot_negate(hessian):
    grid = GGUF_GRIDS["Q8_0"]
    blocks = grid.blocks(rounded(grid, torch.randn(64, COLS), hessian))
    assert blocks.view(-1, 34)[:, 2:].view(torch.int8).min() == -127


@every_grid
def test_each_stage_lowers_the_output_error(grid, hessian):
    weight = torch.randn(24, COLS) * 0.02
    fits = grid.fit(weight, None), grid.fit(weight, hessian.diagonal())
    plain, weighted = (loss(grid, each, weight, hessian.diagonal().diag()) for each in fits)
    fed, refitted = (
        loss(grid, rounded(grid, weight, hessian, refit), weight, hessian)
        for refit in (False, True)
    )
    assert weighted < plain
    assert refitted < fed < 0.5 * loss(grid, fits[1], weight, hessian)


@pytest.mark.parametrize("name", ["Q2_K", "IQ4_XS", "Q5_1", "Q8_0"])
def test_plain_torch_rounds_as_well_and_ignores_the_defaults(name, hessian, monkeypatch):
    weight, grid = torch.randn(24, COLS), GGUF_GRIDS[name]
    native = loss(grid, rounded(grid, weight, hessian), weight, hessian)
    monkeypatch.setattr(coded_rounding, "search_group", search_in_torch)
    with torch.device("meta"):
        parts = rounded(grid, weight, hessian)
        grid.blocks(grid.fit(weight[:, :256], None))
    assert loss(grid, parts, weight, hessian) == pytest.approx(native, rel=0.05)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@every_grid
def test_a_gpu_rounds_as_well(grid, hessian):
    weight, device = torch.randn(64, COLS), torch.accelerator.current_accelerator()
    parts = rounded(grid, weight.to(device), hessian.to(device), True)
    here = {name: each.cpu() for name, each in parts.items()}
    assert torch.equal(grid.decode(weight.shape, parts).cpu(), stored_values(grid, here))
    wanted = loss(grid, rounded(grid, weight, hessian, True), weight, hessian)
    assert loss(grid, here, weight, hessian) == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize("name", ["Q3_K", "Q4_K"])
def test_pieces_give_what_the_whole_does(name, monkeypatch):
    weight, importance, grid = torch.randn(7, 768).bfloat16(), torch.rand(768), GGUF_GRIDS[name]
    whole = stored_values(grid, grid.fit(weight, importance))
    for setting, value in ("_PIECE_ROWS", 3), ("_PIECE_COLS", 512), ("_DECODED_AT_ONCE", 1600):
        monkeypatch.setattr(coded_grid, setting, value)
    monkeypatch.setattr(gguf_grids, "_PACKED_AT_ONCE", 1000)
    parts = grid.fit(weight.T.contiguous().T, importance)
    assert torch.equal(stored_values(grid, parts), whole)
    assert torch.equal(grid.decode(weight.shape, parts), whole)


@pytest.mark.parametrize("name", ["Q2_K", "IQ4_XS", "Q5_1"])
def test_rows_can_be_scaled_for_an_attention_sink(name):
    weight, grid = torch.randn(4, COLS), GGUF_GRIDS[name]
    parts = grid.fit(weight, None)
    before = stored_values(grid, parts)
    scaled = grid.scale_rows(parts, torch.tensor([3, 1]), torch.tensor([0.97, 1.02]))
    wanted = before * torch.tensor([1, 1.02, 1, 0.97])[:, None]
    assert (stored_values(grid, scaled) - wanted).norm() < 0.001 * wanted.norm()
    assert torch.equal(stored_values(grid, parts), before)


@pytest.mark.parametrize("choices", [GGUF_CHOICES, mlx_choices(torch.bfloat16)[6:12]])
def test_a_cost_that_follows_from_anothers_is_near_its_own(choices, hessian):
    weight = torch.randn(24, COLS) * 0.02
    costs = {
        each.grid: loss(each.grid, rounded(each.grid, weight, hessian), weight, hessian)
        for each in choices
    }
    for each in (each for each in choices if each.like):
        assert costs[each.grid] / costs[each.like] == pytest.approx(each.ratio, rel=0.25)
        assert each.grid.coding.block_cols % each.like.coding.block_cols == 0
