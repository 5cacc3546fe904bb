import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anybit

ops = torch.ops.anybit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("format", ["any4", "int8", "nf4", "trellis3"])
def test_operators_pass_opcheck(format, dtype):
    q = anybit.quantize_tensor(torch.randn(20, 70), format)
    matrix = q._packed, q._spec_json
    x, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 3, 70), (20,)))
    cases = [
        (ops.linear, (x, *matrix, bias, False)),
        (ops.linear, (x.detach().transpose(0, 1), *matrix, None, True)),
        (
            ops.linear_transposed,
            (torch.randn(3, 20, dtype=dtype, requires_grad=True), *matrix, True),
        ),
        (ops.dequantize, (torch.tensor([[0, 19]]), *matrix, dtype)),
    ]
    for op, arguments in cases:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_first_and_second_gradients_match_finite_differences():
    q = anybit.quantize_tensor(torch.randn(5, 37), offsets=True)
    x, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 37), (5,))
    )
    assert torch.autograd.gradcheck(lambda x, b: anybit.linear(x, q, b), (x, bias))
    assert torch.autograd.gradgradcheck(lambda x, b: anybit.linear(x, q, b), (x, bias))


@pytest.mark.parametrize(("activations", "tolerance"), [("float", 1e-5), ("int8", 0.015)])
def test_gradient_is_as_exact_as_the_activations(activations, tolerance):
    q = anybit.quantize_tensor(torch.randn(2100, 2050))  # more than one chunk of rows
    x, grad = torch.randn(3, 2050, requires_grad=True), torch.randn(3, 2100) * 1e-9
    y = anybit.linear(x, q, activations=activations)
    y.backward(grad)
    assert torch.equal(y, anybit.linear(x.detach(), q, activations=activations))
    wanted = grad.double() @ q.dequantize().double()
    assert (x.grad - wanted).norm() < tolerance * wanted.norm()


def test_a_grouped_product_of_mixed_formats_matches_single_ones():
    weights = [
        anybit.quantize_tensor(torch.randn(20, 70), each)
        for each in ("any4", "int8", "nf4", "trellis4")
    ]
    x, counts = torch.randn(30, 70, requires_grad=True), [1, 0, 19, 10]
    specs = "\n".join(each._spec_json for each in weights)
    arguments = x, [each._packed for each in weights], specs, counts, False
    torch.library.opcheck(ops.linear_grouped, arguments)
    results = [
        ops.linear_grouped(*arguments),
        torch.cat(list(map(anybit.linear, x.split(counts), weights))),
    ]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))


def test_observers_see_the_operator():
    q, x = anybit.quantize_tensor(torch.randn(8, 32)), torch.randn(1, 32)
    counter = FlopCounterMode(display=False, custom_mapping={ops.linear: lambda *args, **kwargs: 7})
    with counter:
        anybit.linear(x, q)
    assert counter.get_total_flops() == 7


def test_bytes_of_another_matrix_never_reach_a_kernel():
    small, large = (anybit.quantize_tensor(torch.randn(rows, 64)) for rows in (16, 64))
    with pytest.raises(anybit.AnybitError, match="CPU kernels need"):
        ops.linear(torch.randn(1, 64), small._packed, large._spec_json, None, False)
    with pytest.raises(anybit.AnybitError, match="CPU kernels need"):
        ops.linear(torch.randn(1, 32), large._packed, large._spec_json, None, False)


def test_torch_func_transforms_give_true_derivatives():
    layer, x = anybit.nn.Linear(64, 8), torch.randn(3, 64)
    weight = layer.weight.dequantize()
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (x,))[1], x @ weight.T)
    torch.testing.assert_close(
        torch.func.vmap(torch.func.jacrev(layer))(x), weight.expand(3, -1, -1)
    )
