"""PyTorch's arithmetic, restated on cells. Each rule takes its operator's own arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from anybit.integrations.tracing.dataflow import TOKENS, Cells, Dataflow, UntraceableError

Operand = Cells | float
_UNARY = (
    "neg",
    "exp",
    "log",
    "tanh",
    "sigmoid",
    "relu",
    "sqrt",
    "rsqrt",
    "abs",
    "floor",
    "cos",
    "sin",
)


def _add(op: str, f: Dataflow, a: Cells, b: Operand, alpha: float = 1) -> Cells:
    return f.pointwise(op, a, b if alpha == 1 else f.pointwise("mul", b, alpha))


def _div(f: Dataflow, a: Cells, b: Operand, rounding_mode: str | None = None) -> Cells:
    if rounding_mode == "trunc":
        raise UntraceableError("rounds towards zero")
    quotient = f.pointwise("div", a, b)
    return f.pointwise("floor", quotient) if rounding_mode else quotient


def _pow(f: Dataflow, x: Cells, exponent: Operand) -> Cells:
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return f.pointwise("sqrt" if exponent > 0 else "rsqrt", x)
        if exponent in (1, 2, 3, 4):
            return x if exponent == 1 else f.pointwise("mul", _pow(f, x, exponent - 1), x)
    raise UntraceableError("raises to an unusual power")


def _clamp(f: Dataflow, x: Cells, min: Operand | None = None, max: Operand | None = None) -> Cells:
    for op, limit in (("max", min), ("min", max)):
        if limit is not None and not (isinstance(limit, float) and math.isinf(limit)):
            x = f.pointwise(op, x, limit)
    return x


def _softplus(f: Dataflow, x: Cells, beta: float = 1, threshold: float = 20) -> Cells:
    if threshold < 15:
        raise UntraceableError("cuts a softplus short")
    return f.pointwise("div", f.pointwise("softplus", f.pointwise("mul", x, beta)), beta)


def _silu(f: Dataflow, x: Cells) -> Cells:
    node = f.only(columns := f.columns(x))
    if node and node.op == "convolution" and node.is_whole(columns) and not node.settings["silu"]:
        return f.revised(x, node, silu=True)
    return f.pointwise("silu", x)


def _gelu(f: Dataflow, x: Cells, approximate: str = "none") -> Cells:
    return f.pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _not(f: Dataflow, x: Cells) -> Cells:
    return f.pointwise("eq", x, 0)


def _reduce(
    op: str,
    f: Dataflow,
    x: Cells,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Cells:
    axes = tuple(dim or range(x.ndim))
    result = f.reduced("group_max" if op == "amax" else "group_sum", x, axes)
    if op == "mean":
        result = f.pointwise("div", result, x.size // result.size)
    return result if keepdim else result.squeeze(axes)


def _softmax(f: Dataflow, x: Cells, dim: int, half_to_float: bool) -> Cells:
    powers = f.pointwise("exp", f.pointwise("sub", x, f.reduced("group_max", x, [dim])))
    return f.pointwise("div", powers, f.reduced("group_sum", powers, [dim]))


def _vector_norm(
    f: Dataflow, x: Cells, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Cells:
    if ord not in (1, 2):
        raise UntraceableError("takes an unusual norm")
    total = _reduce("sum", f, _pow(f, x, 2) if ord == 2 else f.pointwise("abs", x), dim, keepdim)
    return _pow(f, total, 1 / ord)


def _layer_norm(
    f: Dataflow, x: Cells, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Cells]:
    mean = partial(_reduce, "mean", f, dim=range(-len(shape), 0), keepdim=True)
    x = f.pointwise("sub", x, mean(x))
    x = f.pointwise("mul", x, f.pointwise("rsqrt", f.pointwise("add", mean(_pow(f, x, 2)), eps)))
    x = x if weight is None else f.pointwise("mul", x, weight)
    return (x if bias is None else f.pointwise("add", x, bias),)


def _outer_product(f: Dataflow, a: Cells, b: Cells) -> Cells:
    if a.shape[-1] != 1:
        f.check(a, b)
        raise UntraceableError("multiplies matrices outside Transformers' attention and layers")
    return f.pointwise("mul", a, b)


def _top_k(
    f: Dataflow, x: Cells, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Cells, ...]:
    if not largest:
        raise UntraceableError("chooses the smallest scores")
    x = np.moveaxis(x, dim, -1)
    return tuple(np.moveaxis(f.top_k(op, x, x, k), -1, dim) for op in ("picked", "choices"))


def _max(f: Dataflow, x: Cells, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(dim, int):
        return _reduce("amax", f, x) if dim is None else f.pointwise("max", x, dim)
    return tuple(each if keepdim else each.squeeze(dim) for each in _top_k(f, x, 1, dim))


def picked(f: Dataflow, scores: Cells, choices: Cells) -> Cells:
    """Along the last axis."""
    node = f.only(columns := f.columns(choices))
    if node and node.op == "choices" and node.is_whole(columns):
        keys = f.by_token(node.operand(0))
        if scores.shape[-1] == keys.shape[-1] == node.settings["group"]:
            scores = np.broadcast_to(scores.reshape(-1, keys.shape[-1]), keys.shape)
            return f.top_k("picked", keys, scores, node.settings["k"]).reshape(choices.shape)
    raise UntraceableError("indexes a tensor by values that are no router's choices")


def _gather(f: Dataflow, x: Cells, dim: int, index: Cells, sparse_grad: bool = False) -> Cells:
    return np.moveaxis(picked(f, np.moveaxis(x, dim, -1), np.moveaxis(index, dim, -1)), -1, dim)


def _scatter(f: Dataflow, x: Cells, dim: int, index: Cells, source: Operand) -> Cells:
    shape = [length if axis == dim % x.ndim else 1 for axis, length in enumerate(x.shape)]
    places = f.literal(np.arange(x.shape[dim]).reshape(shape))
    for rank in range(index.shape[dim]):
        value = source if isinstance(source, int | float) else source.take([rank], dim)
        x = f.pointwise("where", f.pointwise("eq", index.take([rank], dim), places), value, x)
    return x


def _convolution(
    f: Dataflow,
    x: Cells,
    weight: Cells,
    bias: Cells | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Cells:
    """Transformers pads both ends, and drops the outputs past the last token."""
    channels, taps = len(weight), weight.shape[-1]
    expected = (1, channels, TOKENS), [1], [taps - 1], [1], False, channels
    if (x.shape, stride, padding, dilation, transposed, groups) != expected:
        raise UntraceableError("has a convolution that is not causal, dense and depthwise")
    vectors = {"weight": f.constant(weight), "bias": None if bias is None else f.constant(bias)}
    y = f.opaque("convolution", channels, x[0].T, silu=False, **vectors)
    past_the_end = f.fault("a convolution reads later tokens")
    return np.pad(y.T, [(0, 0), (0, taps - 1)], constant_values=past_the_end)[None]


def _plain(op: str) -> Callable[..., Cells]:
    return lambda f, *operands: f.pointwise(op, *operands)


RULES: Mapping[str, Callable[..., Cells | tuple[Cells, ...]]] = {
    **{op: _plain(op) for op in (*_UNARY, "mul", "gt", "eq", "where")},
    **{op: partial(_reduce, op) for op in ("sum", "mean", "amax")},
    "add": partial(_add, "add"),
    "sub": partial(_add, "sub"),
    "rsub": lambda f, a, b, alpha=1: _add("sub", f, b, a, alpha),
    "div": _div,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "reciprocal": lambda f, x: f.pointwise("div", 1, x),
    "pow": _pow,
    "log1p": lambda f, x: f.pointwise("log", f.pointwise("add", x, 1)),
    "expm1": lambda f, x: f.pointwise("sub", f.pointwise("exp", x), 1),
    "silu": _silu,
    "gelu": _gelu,
    "softplus": _softplus,
    "maximum": _plain("max"),
    "minimum": _plain("min"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda f, x, limit: _clamp(f, x, None, limit),
    "lt": lambda f, a, b: f.pointwise("gt", b, a),
    "le": lambda f, a, b: _not(f, f.pointwise("gt", a, b)),
    "ge": lambda f, a, b: _not(f, f.pointwise("gt", b, a)),
    "ne": lambda f, a, b: _not(f, f.pointwise("eq", a, b)),
    "logical_not": _not,
    "masked_fill": lambda f, x, mask, value: f.pointwise("where", mask, value, x),
    "_softmax": _softmax,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "mm": _outer_product,
    "bmm": _outer_product,
    "topk": _top_k,
    "max": _max,
    "gather": _gather,
    "scatter": _scatter,
    "convolution": _convolution,
}
