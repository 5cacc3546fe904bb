import pytest
import torch
from oracle import FORMATS, relative_error

import anybit

# The least error that any one table of this many bits leaves on normal values (Max, 1960).
LLOYD_MAX = {2: 0.3428, 3: 0.1859, 4: 0.0975, 5: 0.0500, 6: 0.0254, 8: 0.0064}


def error(weight, *args, **kwargs):
    return relative_error(anybit.quantize_tensor(weight, *args, **kwargs).dequantize(), weight)


@pytest.mark.parametrize("format", [name for name in FORMATS if name.startswith(("any", "int"))])
def test_searched_scales_beat_the_best_single_table(format):
    assert error(torch.randn(64, 2048), format) < LLOYD_MAX[int(format[-1])]


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_learned_tables_beat_even_ones(bits):
    weight = torch.distributions.StudentT(5).sample((64, 2048))
    assert error(weight, f"any{bits}") < 0.97 * error(weight, f"int{bits}")


def test_a_whole_row_table_comes_close_to_lloyd_max():
    assert error(torch.randn(32, 8192), "any3", None) < 1.02 * LLOYD_MAX[3]


def test_offsets_absorb_a_shift():
    weight = torch.randn(32, 256) + 5 * torch.randn(32, 8).repeat_interleave(32, 1)
    assert error(weight, "int4", offsets=True) < 0.5 * error(weight, "int4")


@pytest.mark.parametrize("format", ["any4", "int4", "mx4"])
def test_importance_lowers_the_weighted_error(format):
    weight, sizes = torch.randn(64, 512), torch.randn(512).exp()
    plain, weighted = (
        anybit.quantize_tensor(weight, format, importance=each) for each in (None, sizes**2)
    )
    gain = 1 if format == "mx4" else 0.85  # mx4 has only two scales to choose from
    assert ((weighted - weight) * sizes).norm() < gain * ((plain - weight) * sizes).norm()


def test_nf4_matches_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(64, 256).bfloat16().float()
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    torch.testing.assert_close(anybit.quantize_tensor(weight, "nf4", 64).dequantize(), theirs)


@pytest.mark.parametrize("format", ["fp4", "mx4"])
def test_e2m1_values_are_kept_exactly(format):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weight = torch.cat([values, -values]).repeat(3, 4) * torch.tensor([[1], [2.0**-40], [2.0**40]])
    assert torch.equal(anybit.quantize_tensor(weight, format).dequantize(), weight)


@pytest.mark.parametrize("format", FORMATS)
def test_error_does_not_depend_on_magnitude(format):
    weight = torch.randn(16, 96)
    for factor in (2.0**-80, 2.0**20, 2.0**80):
        assert error(weight * factor, format) == pytest.approx(error(weight, format), rel=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_degenerate_rows_stay_finite(format):
    weight = torch.zeros(5, 70)
    weight[1], weight[2, 3], weight[3] = 2, -4, 1e-42
    for offsets in {False, format.startswith(("any", "int"))}:
        restored = anybit.quantize_tensor(
            weight, format, offsets=offsets, importance=torch.zeros(70)
        )
        torch.testing.assert_close(restored.dequantize(), weight, rtol=0.02, atol=0.02)
        assert not restored.dequantize()[0].any()


@pytest.mark.parametrize("format", FORMATS)
def test_the_edge_of_fp16_does_not_become_infinite(format):
    weight = ((torch.rand(16, 64) * 4 - 2).clamp(-1, 1) * 65504).half()
    assert anybit.quantize_tensor(weight, format).dequantize().isfinite().all()


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.full((2, 2), torch.nan), {}, "NaN or infinite"),
        (torch.tensor([[1, -torch.inf]]), {}, "NaN or infinite"),
        (torch.full((2, 2), 3e38), {}, "past the limit"),
        (torch.ones(4), {}, "matrix"),
        (torch.ones(0, 4), {}, "side"),
        (torch.ones(2, 2, dtype=torch.int8), {}, "float"),
        ([[1.0]], {}, "torch.Tensor"),
        (torch.ones(2, 2), {"format": "q4"}, "any4, any3, .* mx4"),
        (torch.ones(2, 2), {"group_size": 48}, "32, 64, 128"),
        (torch.ones(2, 2), {"format": "nf4", "offsets": True}, "no offsets"),
        (torch.ones(2, 2), {"importance": torch.ones(3)}, "importance"),
        (torch.ones(2, 2), {"importance": -torch.ones(2)}, "importance"),
    ],
)
def test_bad_input_is_named(weight, options, message):
    with pytest.raises(anybit.AnybitError, match=message):
        anybit.quantize_tensor(weight, **options)
