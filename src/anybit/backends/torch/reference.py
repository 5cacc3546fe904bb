"""Each format's own codec, in plain torch: slow, obvious, and able to run on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from anybit.formats.spec import Parts, Spec

_ALIGNMENT = 16


def _spans(spec: Spec) -> dict[str, slice]:
    spans, start = {}, 0
    for name, (shape, dtype) in spec.parts.items():
        size = math.prod(shape) * dtype.itemsize
        spans[name] = slice(start, start + size)
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    return spans


def _views(spec: Spec, packed: Tensor) -> dict[str, Tensor]:
    spans = _spans(spec)
    return {
        name: packed[spans[name]].view(dtype).view(shape)
        for name, (shape, dtype) in spec.parts.items()
    }


def packed_bytes(spec: Spec) -> int:
    return int(max(span.stop for span in _spans(spec).values()))


def pack(spec: Spec, parts: Parts) -> Tensor:
    packed = parts["codes"].new_zeros(packed_bytes(spec))
    for name, view in _views(spec, packed).items():
        view.copy_(parts[name])
    return packed


def unpack(spec: Spec, packed: Tensor) -> dict[str, Tensor]:
    return {name: view.clone() for name, view in _views(spec, packed).items()}


def dequantize(spec: Spec, packed: Tensor, rows: Tensor) -> Tensor:
    return spec.codec.decode(spec, spec.select_rows(_views(spec, packed), rows))


def fit(spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
    spec.codec.fit(spec, weights, importance, parts)


def linear(spec: Spec, packed: Tensor, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    rows = torch.arange(spec.rows, device=packed.device)
    y = torch.cat([x @ dequantize(spec, packed, rows[some]).T for some in spec.row_chunks()], -1)
    y = y.to(x.dtype)  # which autocast may have changed
    return y if bias is None else y + bias


def transposed_in_float(spec: Spec, y: Tensor, read_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """y: [n, rows] to [n, cols], for any backend. A few rows are held in float at a time."""
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    x, rows = wide.new_zeros(len(y), spec.cols), torch.arange(spec.rows, device=y.device)
    for some in spec.row_chunks():
        x.addmm_(wide[:, some], read_rows(rows[some]).to(wide.dtype))
    return x.to(y.dtype)
