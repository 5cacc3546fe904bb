"""The `torch.ops.anybit` operators, with their fake kernels and gradients.

Each takes a matrix as its backend's packed bytes and its Spec in JSON.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anybit.backends.dispatch import backend_for, dispatch_for
from anybit.errors import OutOfRangeError
from anybit.formats.spec import parse_spec


def linear(x: Tensor, packed: Tensor, spec: str, bias: Tensor | None, exact: bool) -> Tensor:
    """x: [..., cols] to [..., rows], in x's dtype."""
    compiling = torch.compiler.is_compiling()
    if not compiling and (
        forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    ):
        # Custom operators have no forward-mode or torch.func gradients, and would give zeros.
        rows = torch.arange(parse_spec(spec).rows, device=packed.device)
        y: Tensor = x @ dequantize(rows, packed, spec, x.dtype).T
        return y if bias is None else y + bias.to(y.dtype)
    if compiling or _needs_dispatcher(x, packed, bias):
        return _linear_op(x, packed, spec, bias, exact)  # type: ignore[no-any-return]
    if x.dtype is torch.float32 and x.is_cpu and (bias is None or bias.dtype is torch.float32):
        return _cpu_linear(spec)(packed, x, bias, exact)
    return _linear(x, packed, spec, bias, exact)


def is_transformed() -> bool:
    """Whether the caller is being compiled, traced, or differentiated other than by autograd."""
    return (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


@lru_cache(maxsize=4096)
def _cpu_linear(spec: str) -> Callable[..., Tensor]:
    matrix = parse_spec(spec)
    dispatch = dispatch_for("cpu")
    is_plain = not (matrix.permuted or matrix.rank)
    return partial((dispatch.kernels[matrix.format] if is_plain else dispatch).linear, matrix)


def _needs_dispatcher(x: Tensor, packed: Tensor, bias: Tensor | None) -> bool:
    """Whether anything observes the call. The dispatcher costs as much as a small layer."""
    return (
        type(x) is not Tensor
        or type(packed) is not Tensor
        or not (x.is_cpu or x.is_cuda or x.is_xpu)
        or (
            torch.is_grad_enabled()
            and (x.requires_grad or (bias is not None and bias.requires_grad))
        )
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def _linear(x: Tensor, packed: Tensor, spec: str, bias: Tensor | None, exact: bool) -> Tensor:
    matrix, backend = parse_spec(spec), backend_for(packed.device)
    if x.dtype is not torch.float64:
        return backend.linear(matrix, packed, x, bias, exact)
    rows = torch.arange(matrix.rows, device=packed.device)
    chunks = (backend.dequantize(matrix, packed, rows[some]) for some in matrix.row_chunks())
    y = torch.cat([x @ weights.double().T for weights in chunks], -1)
    return y if bias is None else y + bias


_linear_op = torch.library.custom_op("anybit::linear", _linear, mutates_args=())


@torch.library.custom_op("anybit::linear_transposed", mutates_args=())
def linear_transposed(y: Tensor, packed: Tensor, spec: str, exact: bool) -> Tensor:
    """y: [..., rows] to [..., cols], with no float copy of the matrix."""
    matrix, backend = parse_spec(spec), backend_for(packed.device)
    x = backend.linear_transposed(matrix, packed, y.reshape(-1, matrix.rows), exact)
    return x.view(*y.shape[:-1], matrix.cols)


@torch.library.custom_op("anybit::linear_grouped", mutates_args=())
def linear_grouped(
    x: Tensor, packed: list[Tensor], specs: str, counts: list[int], exact: bool
) -> Tensor:
    """x: [sum(counts), cols] in at most 32 bits. Each run of rows meets its own matrix.

    `specs` has a line for each.
    """
    matrices = [parse_spec(each) for each in specs.splitlines()]
    return backend_for(x.device).linear_grouped(matrices, packed, x, counts, exact)


@torch.library.custom_op("anybit::dequantize", mutates_args=())
def dequantize(rows: Tensor, packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """rows: [...] of indices, to [..., cols]. Values saturate at the dtype's limits."""
    matrix, flat = parse_spec(spec), rows.reshape(-1).long()
    # Nothing can be read back while a CUDA graph is captured; the kernel then clamps each index.
    if len(flat) and not (flat.is_cuda and torch.cuda.is_current_stream_capturing()):
        least, most = (int(end) for end in flat.aminmax())
        if least < 0 or most >= matrix.rows:
            raise OutOfRangeError(
                f"Index {least if least < 0 else most} is outside this embedding's "
                f"{matrix.rows} rows. Check that the tokenizer belongs to the model."
            )
    weights = backend_for(packed.device).dequantize(matrix, packed, flat)
    if dtype.itemsize < 4:
        weights.clamp_(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return weights.to(dtype).view(*rows.shape, matrix.cols)


@_linear_op.register_fake
def _(x: Tensor, packed: Tensor, spec: str, bias: Tensor | None, exact: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], parse_spec(spec).rows)


@linear_transposed.register_fake
def _(y: Tensor, packed: Tensor, spec: str, exact: bool) -> Tensor:
    return y.new_empty(*y.shape[:-1], parse_spec(spec).cols)


@linear_grouped.register_fake
def _(x: Tensor, packed: list[Tensor], specs: str, counts: list[int], exact: bool) -> Tensor:
    return x.new_empty(x.shape[0], parse_spec(specs.splitlines()[0]).rows)


@dequantize.register_fake
def _(rows: Tensor, packed: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    return rows.new_empty(*rows.shape, parse_spec(spec).cols, dtype=dtype)


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.spec, ctx.exact = inputs[2], inputs[-1]


def _keep_matrices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.specs, ctx.counts, ctx.exact = inputs[2:]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, _, _, wants_bias, _ = ctx.needs_input_grad
    grad_x = linear_transposed(grad, *ctx.saved_tensors, ctx.spec, ctx.exact) if wants_x else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_x, None, None, grad_bias, None


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear_op(grad, *ctx.saved_tensors, ctx.spec, None, True), None, None, None


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    runs = zip(grad.split(ctx.counts), ctx.saved_tensors, ctx.specs.splitlines(), strict=True)
    grad_x = torch.cat([linear_transposed(*each, ctx.exact) for each in runs])
    return grad_x, [None] * len(ctx.counts), None, None, None


_linear_op.register_autograd(_linear_backward, setup_context=_keep_matrix)
linear_transposed.register_autograd(_transposed_backward, setup_context=_keep_matrix)
linear_grouped.register_autograd(_grouped_backward, setup_context=_keep_matrices)
