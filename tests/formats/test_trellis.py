import json
import warnings
from itertools import product

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import TRELLISES, decode, relative_error, rotation, trellis_levels

import anybit
from anybit import QuantConfig
from anybit.backends.cpu import viterbi as native
from anybit.formats import FORMATS, Scheme
from anybit.formats.rotation import rotate
from anybit.formats.state import from_state
from anybit.formats.trellis import DISTORTIONS
from anybit.formats.viterbi import MEMORY, Feedback, search_path
from anybit.integrations.transformers.quantize import quantize_to_folder


@pytest.mark.parametrize("width", [32, 96, 128, 576, 1376, 2048])
def test_the_rotation_is_the_specifications_and_its_own_inverse(width):
    x = torch.randn(2, 3, width, dtype=torch.float64)
    torch.testing.assert_close(rotate(x), x @ rotation(width))
    torch.testing.assert_close(rotate(rotate(x)), x)
    torch.testing.assert_close(rotate(x.mT, dim=1), rotate(x).mT)


@settings(max_examples=30)
@given(
    st.sampled_from(TRELLISES),
    st.integers(3, 20),
    st.integers(1, 300),
    st.sampled_from([1e-25, 1e-3, 1, 1e20]),
)
def test_any_shape_and_magnitude_decodes_as_the_specification_says(format, rows, cols, size):
    weight = torch.randn(rows, cols, generator=torch.Generator().manual_seed(cols)) * size
    weight[0], weight[1] = 0, size
    q = anybit.quantize_tensor(weight, format)
    from_state("weight", state := q._state("weight"))
    values = q.dequantize()
    assert relative_error(values, decode(state)) < 1e-5 and not values[0].any()
    assert relative_error(values, weight) < 2 * DISTORTIONS[int(format[-1])] ** 0.5
    stored = sum(each.nbytes for key, each in state.items() if key != "weight_spec")
    assert q.nbytes == stored and q.group_size is None


@pytest.mark.parametrize(
    ("bits", "decibels"), [(2, 10.8), (3, 16.4), (4, 22.2), (5, 28.0), (6, 33.8)]
)
def test_gaussian_weights_come_2_decibels_closer_than_any_table_could(bits, decibels):
    """The best tables give 9.3, 14.6, 20.2, 26.0 and 31.9 (Max, 1960)."""
    weight = torch.randn(256, 512)
    values = anybit.quantize_tensor(weight, f"trellis{bits}").dequantize()
    distortion = relative_error(values, weight) ** 2
    assert distortion < 10 ** (-decibels / 10)
    assert distortion == pytest.approx(DISTORTIONS[bits], rel=0.03)


def test_outlying_rows_and_columns_hardly_hurt_the_others():
    weight = torch.randn(128, 256)
    weight[:, 7] *= 300
    weight[5] *= 30
    values = anybit.quantize_tensor(weight, "trellis4").dequantize()
    assert relative_error(values[6:, 8:], weight[6:, 8:]) < 0.12


def test_importance_moves_the_error_to_columns_that_matter_less():
    weight, importance = torch.randn(64, 256), torch.ones(256)
    importance[:8] = 1000
    plain, weighted = (
        (anybit.quantize_tensor(weight, "trellis3", importance=each).dequantize() - weight)
        .square()
        .sum(0)
        @ importance
        for each in (None, importance)
    )
    assert weighted < 0.2 * plain


@pytest.mark.parametrize(("silent", "level"), [(150, 0), (250, 0), (200, 1e-7)])
def test_columns_that_calibration_left_silent_keep_their_weights(silent, level):
    """As behind a ReLU, where other text wakes other neurons."""
    weight, importance = torch.randn(64, 256), torch.ones(256)
    importance[:silent] = level
    values = anybit.quantize_tensor(weight, "trellis4", importance=importance).dequantize()
    assert relative_error(values[:, :silent], weight[:, :silent]) < 0.2
    assert relative_error(values[:, silent:], weight[:, silent:]) < DISTORTIONS[4] ** 0.5


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("size", [1e3, 1e7])
def test_one_huge_row_does_not_choose_the_column_scales(effort, size):
    layer = torch.nn.Linear(256, 64)
    layer.weight.data[0] *= size
    weight, batches = layer.weight.detach().clone(), [torch.randn(1024, 256)]
    anybit.quantize(layer, QuantConfig("trellis4", effort=effort), calibration=batches)
    errors = (layer.weight.dequantize() - weight).norm(dim=1) / weight.norm(dim=1)
    assert errors.max() < 0.11


def test_a_row_too_small_for_its_scale_does_not_grow():
    weight = torch.randn(64, 256)
    weight[:24] *= torch.logspace(-7, -13, 24)[:, None]
    for format in ("trellis2", "trellis6"):
        errors = anybit.quantize_tensor(weight, format).dequantize() - weight
        assert (errors.norm(dim=1) / weight.norm(dim=1)).max() < 1.2


def test_a_trainable_weight_is_fitted_without_a_warning():
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(action="error"):
            anybit.quantize_tensor(torch.nn.Linear(64, 8).weight, "trellis4")
    finally:
        torch.set_warn_always(False)


def test_the_search_finds_the_best_of_all_codes():
    aims, before = torch.randn(5, 7).double() * 60, torch.randint(4, (5, MEMORY))
    found = search_path(aims, aims.new_tensor(FORMATS["trellis2"].entries), before.byte())
    every = torch.tensor(list(product(range(4), repeat=7)))
    for aim, start, codes in zip(aims, before, found, strict=True):
        levels = trellis_levels(torch.cat([start.expand(len(every), -1), every], 1), 2)
        assert every[(levels[:, MEMORY:] - aim).square().sum(1).argmin()].equal(codes.long())


@pytest.mark.parametrize("with_feedback", [False, True])
@pytest.mark.parametrize(("bits", "cols"), [(2, 5), (4, 256), (6, 45)])
def test_the_kernel_searches_as_plain_torch_does_in_float64(bits, cols, with_feedback):
    aims, before = torch.randn(37, cols) * 70, torch.randint(4, (37, MEMORY)).byte()
    levels = aims.new_tensor(FORMATS[f"trellis{bits}"].entries)
    feedback = Feedback(torch.randn(cols, cols).tril(-1) / 20, torch.rand(cols) + 0.5)
    found = native.search_path(aims, levels, before, feedback if with_feedback else None)
    wide = Feedback(*(each.double() for each in feedback)) if with_feedback else None
    same = (found == search_path(aims.double(), levels.double(), before, wide)).all(1)
    assert same.float().mean() > 0.9  # two paths can all but tie


@pytest.mark.parametrize(("override", "version"), [("int8", 1), ("trellis5", 2)])
def test_a_file_is_version_2_only_if_it_needs_to_be(tiny_llama, tmp_path, override, version):
    config = QuantConfig(overrides={"layers.0.self_attn.k_proj": override})
    quantize_to_folder(str(tiny_llama), tmp_path / "first", config)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    for name in ("first", "second"):
        entry = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]
        assert entry["format_version"] == version


def test_other_layers_of_a_trellis_model_keep_their_groups():
    config = QuantConfig("Trellis3", overrides={"up": "any4"})
    assert config.scheme_for(pattern="up") == Scheme("any4", 32, False)
    assert config.scheme_for(is_embedding=True).label == "int6"


def test_what_a_trellis_cannot_have_is_refused():
    with pytest.raises(anybit.AnybitError, match="trellis4 has no offsets"):
        QuantConfig("trellis4", offsets=True)
    with pytest.raises(anybit.AnybitError, match="at most 131,072 columns"):
        anybit.quantize_tensor(torch.zeros(1, 2**17 + 1), "trellis4")
