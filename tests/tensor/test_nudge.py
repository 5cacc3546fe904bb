import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anybit
from anybit.formats import FORMATS


def low_rank(rows, cols, size):
    update = torch.randn(rows, 8) @ torch.randn(8, cols)
    return update * size / update.std()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_far_below_one_step_is_kept_with_less_error_than_a_new_fit(format, dtype):
    weight = torch.randn(192, 500)
    q = anybit.quantize_tensor(weight.to(dtype), format)
    before = q.dequantize(torch.float32)
    error = (before - weight).norm()
    update = low_rank(192, 500, 0.1 * error / weight.numel() ** 0.5)
    q.add_(update)
    moved = q.dequantize(torch.float32) - before
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
    # With its path kept, a trellis has steps of four levels.
    assert (moved - update).norm() < (0.9 if FORMATS[format].table == "trellis" else 0.65) * error


def test_scaling_rows_is_exact():
    q = anybit.quantize_tensor(torch.randn(20, 100))
    wanted = q.dequantize() * (1 + torch.randn(20, 1) / 50)
    q.copy_(wanted)
    torch.testing.assert_close(q.dequantize(), wanted)


@settings(max_examples=60)
@given(
    st.sampled_from(list(FORMATS)),
    st.integers(1, 20),
    st.integers(40, 200),
    st.sampled_from([32, 128, None]),
    st.booleans(),
    st.floats(-7, 2),
)
def test_an_update_of_any_size_leaves_a_sound_matrix_near_its_aim(
    format, rows, cols, group_size, offsets, magnitude
):
    torch.manual_seed(cols)
    settings = {"group_size": group_size, "offsets": offsets and FORMATS[format].takes_offsets}
    q = anybit.quantize_tensor(torch.randn(rows, cols), format, **settings)
    aim = q.dequantize() + low_rank(rows, cols, 10**magnitude)
    q.copy_(aim)
    layer = anybit.nn.Linear(cols, rows, bias=False)
    layer.load_state_dict(q._state("weight"))  # which checks every part's range
    typical = anybit.quantize_tensor(like := torch.randn(64, cols), format, **settings)
    assert (layer.weight - aim).norm() / aim.norm() < 2.2 * (typical - like).norm() / like.norm()


def test_a_slice_of_rows_reads_only_those_and_writes_through():
    q = anybit.quantize_tensor(torch.randn(50, 64))
    before = q.dequantize()
    some = q[10:40:3]
    assert some.equal(before[10:40:3])
    assert some.untyped_storage().nbytes() == some.nbytes
    some[1].zero_()
    before[13] = 0
    assert q.dequantize().equal(before)
