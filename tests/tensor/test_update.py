import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anybit
from anybit import QuantizedTensor
from anybit.formats import FORMATS
from anybit.tensor.random_rounding import round_at_random
from anybit.tensor.update import differing_rows, with_rows, with_update

both_families = pytest.mark.parametrize("format", ["any4", "trellis4"])


def tuned(format, rows=70, cols=100, rank=4):
    q = anybit.quantize_tensor(torch.randn(rows, cols), format)
    return with_update(q, torch.randn(rows, rank) / 10, torch.randn(rank, cols) / 10)


@settings(max_examples=40)
@given(st.sampled_from(list(FORMATS)), st.booleans(), st.booleans(), st.floats(-4, 1))
def test_two_updates_of_any_size_survive_saving(format, offsets, has_gains, magnitude):
    torch.manual_seed(0)
    offsets = offsets and FORMATS[format].takes_offsets
    q = anybit.quantize_tensor(torch.randn(50, 90), format, offsets=offsets)
    start = wanted = q.dequantize().double()
    for rank in (3, 2):
        up, down = torch.randn(50, rank) * 10**magnitude, torch.randn(rank, 90)
        gains = 1 + torch.randn(50) / 100 if has_gains else None
        q, wanted = with_update(q, up, down, gains), wanted + up.double() @ down.double()
        wanted = wanted * gains[:, None] if has_gains else wanted
    assert isinstance(q, QuantizedTensor) != (has_gains and format == "mx4")
    torch.save(q, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()))
    # A trellis's row scales take the gains, and are rounded to fp16.
    rounding = 2**-10 * wanted.norm() if has_gains and FORMATS[format].table == "trellis" else 0
    assert (again.double() - wanted).norm() < 0.01 * (wanted - start).norm() + rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@both_families
def test_products_lookups_and_gradients_include_the_term(format, dtype):
    q, x = tuned(format), torch.randn(2, 3, 100, dtype=dtype, requires_grad=True)
    parts = q._parts()
    plain = QuantizedTensor._from_parts(q._spec.without_term, parts, q.dtype, q.device)
    wanted = plain.dequantize().double() + parts["up"].double() @ parts["down"].double()
    q, bias = QuantizedTensor._from_parts(q._spec, parts, q.dtype, q.device), torch.randn(70)
    y = anybit.linear(x, q, bias.to(dtype), activations="float")
    (gradient,) = torch.autograd.grad(y.sum(), x)
    with torch.no_grad():
        short = anybit.linear(x, q, bias.to(dtype), activations="float")
    for found, right in [
        *((each, x.double() @ wanted.T + bias) for each in (y, short)),
        (gradient[0, 0], wanted.sum(0)),
        (torch.nn.functional.embedding(torch.tensor([69, 3]), q), wanted[[69, 3]]),
    ]:
        torch.testing.assert_close(found.double(), right, rtol=1e-4, atol=1e-4)


def test_a_term_costs_its_factors_and_never_more_than_floats():
    q = anybit.quantize_tensor(torch.randn(64, 96).bfloat16())
    assert with_update(q, torch.randn(64, 5), torch.randn(5, 96)).nbytes == q.nbytes + 2 * 5 * 160
    assert with_update(q, torch.zeros(64, 5), torch.randn(5, 96)).nbytes == q.nbytes
    assert type(with_update(q, torch.randn(64, 40), torch.randn(40, 96))) is torch.Tensor


@both_families
def test_rows_are_replaced_exactly(format):
    q, rows, values = tuned(format), torch.tensor([5, 69]), torch.randn(2, 100)
    wanted = q.dequantize().index_copy(0, rows, values)
    assert differing_rows(q, wanted.bfloat16()).equal(rows)
    assert (with_rows(q, rows, values) - wanted).abs().max() < 1e-3


@pytest.mark.parametrize("rows", [60, 75])
@both_families
def test_resizing_keeps_the_old_rows_codes(format, rows):
    q = anybit.quantize_tensor(torch.randn(70, 100), format, importance=torch.rand(100) ** 4)
    values = torch.cat([q.dequantize(), torch.randn(5, 100) / 1000])[:rows]
    q.data = values
    assert q[:70].equal(values[:70])
    # A trellis's new rows share the columns' scales, and so the importance.
    bound = 0.12 if format == "any4" else 0.15
    assert (q[70:] - values[70:]).norm() <= bound * values[70:].norm()


@both_families
def test_a_write_to_a_matrix_with_a_term_lands(format):
    q = tuned(format)
    q = QuantizedTensor._from_parts(q._spec, q._parts(), q.dtype, q.device)  # as it is stored
    wanted = q.dequantize()
    wanted[3] = torch.randn(100)
    q[3] = wanted[3]
    assert (q[3] - wanted[3]).norm() < 0.12 * wanted[3].norm()
    assert q[4:].equal(wanted[4:])


def test_rounding_at_random_does_not_depend_on_torchs_default_dtype():
    values = torch.randn(20_000)
    wanted = round_at_random(values, torch.float16)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert round_at_random(values, torch.float16).equal(wanted)
    finally:
        torch.set_default_dtype(torch.float32)


def test_rounding_at_random_is_right_on_average_and_leaves_exact_values():
    exact = torch.randn(200_000).bfloat16()
    assert round_at_random(exact.float(), torch.bfloat16).equal(exact)
    update = torch.randn(200_000).sign() * 2e-4
    moved = round_at_random(exact + update, torch.bfloat16).float() - exact
    assert (moved @ update) / (update @ update) == pytest.approx(1, abs=0.05)
