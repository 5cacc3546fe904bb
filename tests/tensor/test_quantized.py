import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FORMATS, decode, relative_error

import anybit


@pytest.fixture(params=["int8", "trellis6"])
def q(request):
    return anybit.quantize_tensor(torch.randn(20, 70), request.param)


@given(
    format=st.sampled_from(FORMATS),
    rows=st.integers(8, 70),
    cols=st.integers(16, 1200),
    batch=st.lists(st.integers(1, 6), max_size=3),
)
def test_linear_matches_float64(format, rows, cols, batch):
    torch.manual_seed(rows * cols)
    q, x, bias = (
        anybit.quantize_tensor(torch.randn(rows, cols), format),
        torch.randn(*batch, cols),
        torch.randn(rows),
    )
    expected = x.double() @ decode(q._state("weight")).T + bias
    assert anybit.linear(x, q, bias).shape == expected.shape
    assert relative_error(anybit.linear(x, q, bias), expected) < 0.025
    assert relative_error(anybit.linear(x, q, bias, activations="float"), expected) < 2e-6


def test_an_outlier_coarsens_only_its_own_block():
    weight, x = torch.randn(64, 256), torch.randn(4, 256)
    weight[:, :32], x[:, 5] = 0, 1e4
    q = anybit.quantize_tensor(weight)
    assert relative_error(anybit.linear(x, q), x @ q.dequantize().T) < 0.012


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_activation_spoils_its_own_token_only(q, tokens, bad):
    x = torch.randn(tokens, 70)
    x[1, 69] = bad
    assert anybit.linear(x, q).isfinite().any(1).tolist() == [t != 1 for t in range(tokens)]
    assert anybit.linear(x, q)[0].isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 71)}, "shape"),
        ({"x": torch.ones(2, 70, dtype=torch.int32)}, "floats"),
        ({"x": torch.ones(2, 70, device="meta")}, "meta"),
        ({"bias": torch.ones(3)}, "bias"),
        ({"weight": torch.ones(20, 70)}, "quantize_tensor"),
        ({"activations": "int4"}, "activations"),
    ],
)
def test_linear_names_bad_input(q, arguments, message):
    with pytest.raises(anybit.AnybitError, match=message):
        anybit.linear(**{"x": torch.ones(2, 70), "weight": q} | arguments)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 1,
        lambda w: w[3:7, ::2],
        lambda w: w[torch.tensor([1, 1, 4])],
        lambda w: torch.ones(2, 70) @ w.T,
        lambda w: torch.cat([w, w]),
        lambda w: w.norm(dim=1),
        lambda w: w.reshape(-1).chunk(2)[1],
        lambda w: w.to(torch.int32),
        lambda w: w.double().sum(),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.from_numpy(w[2].numpy()),
        lambda w: torch.zeros(20, 70).copy_(w),
        lambda w: torch.nn.functional.linear(torch.ones(70), w),
        lambda w: torch.nn.functional.embedding(torch.tensor([2]), w),
    ],
)
def test_it_reads_as_its_dequantized_values(q, read, mode):
    with mode():
        torch.testing.assert_close(read(q), read(q.dequantize()))


def _add_to_data(w):
    w.data += 1


def _assign_data(w):
    w.data = w.data * 2


def _two_views(w):
    first, second = w[0], w[1]
    first.fill_(1)
    second.fill_(2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        _add_to_data,
        _assign_data,
        _two_views,
        lambda w: w.copy_(torch.ones(70)),
        lambda w: w.__setitem__(3, 0.5),
        lambda w: w.data[3].zero_(),
        lambda w: w.T[5][2:].mul_(-1),
        lambda w: torch.nn.init.constant_(w[:4], 2),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_mul_([w], 3),
    ],
)
def test_writing_refits(q, write, mode):
    expected, format = q.dequantize(), q.format
    with mode():
        write(expected)
        write(q)
    assert q.format == format
    assert relative_error(q.dequantize(), expected) < (0.01 if format == "int8" else 0.03)


@pytest.mark.parametrize("format", ["any4", "trellis4"])
def test_rows_that_are_not_written_are_not_rounded_again(format):
    q = anybit.quantize_tensor(torch.randn(20, 70), format)
    before = q.dequantize()
    q[0] = 1
    assert torch.equal(q.dequantize()[1:], before[1:])


def test_a_refused_write_changes_nothing(q):
    before = q.dequantize()
    with pytest.raises(anybit.AnybitError, match="NaN"):
        q[0, 0] = torch.nan
    assert torch.equal(q.dequantize(), before)


def _saved_and_loaded(q):
    file = io.BytesIO()
    torch.save(q, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [torch.clone, copy.deepcopy, _saved_and_loaded, torch.Tensor.double]
)
def test_copies_stay_packed_and_are_independent(q, duplicate):
    before, other = q.dequantize(), duplicate(q)
    q.zero_()
    assert isinstance(other, anybit.QuantizedTensor)
    assert torch.equal(other.dequantize(torch.float32), before)
