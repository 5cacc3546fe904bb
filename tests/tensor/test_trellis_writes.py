from dataclasses import replace

import pytest
import torch
from oracle import relative_error

import anybit
from anybit import QuantizedTensor
from anybit.tensor.update import differing_rows, with_update


@pytest.mark.parametrize("format", ["trellis2", "trellis4", "trellis6"])
@pytest.mark.parametrize("size", [0.3, 0.5, 1, 3])
def test_an_update_near_the_formats_own_error_is_right_on_average(format, size):
    weight = torch.randn(96, 256)
    q = anybit.quantize_tensor(weight, format)
    before = q.dequantize()
    error = (before - weight).norm()
    update = torch.randn_like(weight) * size * error / weight.numel() ** 0.5
    moved = q.add_(update).dequantize() - before
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.12)
    assert (moved - update).norm() < 1.8 * error


@pytest.mark.parametrize("size", [1e-4, 0.05])
def test_a_write_does_not_depend_on_torchs_default_dtype(size):
    q, update = anybit.quantize_tensor(torch.randn(256, 256), "trellis4"), torch.randn(256, 256)
    wanted = q.clone().add_(update * size)
    torch.set_default_dtype(torch.bfloat16)
    try:
        q.add_(update * size)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(part.equal(wanted._parts()[name]) for name, part in q._parts().items())


def test_scaling_rows_by_any_factors_keeps_the_codes():
    q = anybit.quantize_tensor(torch.randn(20, 100), "trellis3", importance=torch.rand(100) ** 4)
    codes, wanted = q._parts()["codes"], q.dequantize() * torch.linspace(-3, 3, 20)[:, None]
    assert relative_error(q.copy_(wanted).dequantize(), wanted) < 2**-10
    assert q._parts()["codes"].equal(codes)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("is_empty", [False, True])
def test_floats_load_into_a_layer_as_if_they_were_quantized(size, is_empty):
    weight = torch.randn(30, 70) * torch.rand(70) ** 4 * size
    layer = anybit.nn.Linear(70, 30, False, "meta" if is_empty else "cpu", format="trellis4")
    layer = layer.to_empty(device="cpu") if is_empty else layer
    layer.load_state_dict({"weight": weight})
    assert layer.weight.equal(anybit.quantize_tensor(weight, "trellis4"))


@pytest.mark.parametrize(("size", "used_columns"), [(1e9, 64), (1, 32)])
def test_a_row_that_the_column_scales_cannot_hold_lands(size, used_columns):
    weight = torch.randn(16, 64) * (torch.arange(64) < used_columns)
    q = anybit.quantize_tensor(weight, "trellis5")
    q[3] = row = torch.randn(64) * size
    assert relative_error(q[3], row) < 0.1


def test_a_write_reaches_permuted_columns():
    q, order = anybit.quantize_tensor(torch.randn(16, 70), "trellis5"), torch.randperm(70).int()
    spec, parts = replace(q._spec, permuted=True), q._parts() | {"order": order}
    q = QuantizedTensor._from_parts(spec, parts, q.dtype, q.device)
    for wanted in (q + torch.randn(16, 70) / 100, torch.randn(16, 70) * torch.rand(70)):
        assert relative_error(q.copy_(wanted).dequantize(), wanted) < 0.06


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_backends_copy_of_the_values_is_no_change(dtype):
    q = anybit.quantize_tensor(torch.randn(300, 576), "trellis4")
    theirs = q.dequantize() + torch.randn(300, 576) * 3e-7
    theirs[7] += 0.01
    assert differing_rows(q, theirs.to(dtype)).tolist() == [7]


def test_gains_below_a_step_of_fp16_are_kept_on_average_and_huge_ones_in_float():
    q, nothing = anybit.quantize_tensor(torch.randn(4000, 32), "trellis2"), torch.zeros(4000, 1)
    tuned = with_update(q, nothing, torch.zeros(1, 32), torch.full((4000,), 1.0002))
    assert (tuned.double().norm() / q.double().norm() - 1).item() == pytest.approx(2e-4, rel=0.1)
    huge = with_update(q, nothing, torch.zeros(1, 32), torch.full((4000,), 1e6))
    torch.testing.assert_close(huge, q * 1e6)
