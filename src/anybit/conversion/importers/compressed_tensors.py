"""compressed-tensors, as LLM Compressor writes it. Only what it says of the weights is read."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Foreign, Matrix, powers_of_two, zero_point_offsets
from anybit.conversion.source import (
    FLOATS,
    Entry,
    Tensors,
    group_count,
    group_order,
    read_group_size,
    unpack_stream,
    unsupported,
    word_count,
)
from anybit.errors import CheckpointError
from anybit.formats.state import damaged

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
_BITS = {"int": (2, 3, 4, 5, 6, 8), "float": (4, 8)}
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_ACTIVATION_SUFFIXES = (
    *(f".{name}_scale" for name in ("q", "k", "v", "input_global")),
    *(f".{side}_{term}" for side in ("input", "output") for term in ("scale", "zero_point")),
)
_INDICES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Scheme:
    is_float: bool
    bits: int
    symmetric: bool
    rows_each: int | None  # that share a scale; None for all
    group_size: int | None

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return group_count(rows, self.rows_each), group_count(cols, self.group_size)


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    schemes = _schemes(entry)
    for layer in tensors.stems(".weight_packed", ".weight_scale"):
        yield _layer(tensors, layer, schemes)
    tensors.drop(*[key for key in tensors.left if key.endswith(_ACTIVATION_SUFFIXES)])


def _schemes(entry: Entry) -> list[_Scheme]:
    sparsity, groups = entry.get("sparsity_config"), entry.get("config_groups")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise unsupported(f"compressed-tensors' {sparsity['format']!r}", "dense weights")
    for name in ("transform_config", "moe_sparsity_config"):
        if entry.get(name):
            raise unsupported(f"compressed-tensors with a {name}", "those without one")
    if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
        raise _invalid("config_groups")
    for each in (entry, *groups.values()):
        if each.get("format") not in (*_FORMATS, *([] if each is entry else [None, "dense"])):
            raise unsupported(
                f"compressed-tensors' format {each.get('format')!r}", ", ".join(_FORMATS)
            )
    return [_scheme(each["weights"]) for each in groups.values() if each.get("weights")]


def _scheme(weights: object) -> _Scheme:
    if not isinstance(weights, dict):
        raise _invalid("weights")
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if type(bits) is not int or bits not in _BITS.get(kind, ()):
        known = "int of 2 to 6 or 8 bits, and float of 4 or 8"
        raise unsupported(f"compressed-tensors' {kind} of {bits!r} bits", known)
    group_size = read_group_size(weights.get("group_size") or -1)
    implied = "group" if group_size else "channel" if weights.get("group_size") else "tensor"
    strategy = weights.get("strategy") or implied
    if strategy not in _STRATEGIES:
        raise unsupported(f"compressed-tensors' strategy {strategy!r}", ", ".join(_STRATEGIES))
    rows_each = None if strategy == "tensor" else 1
    if strategy == "block":
        sides = weights.get("block_structure")
        if not isinstance(sides, list) or len(sides) != 2:
            raise _invalid("block_structure")
        rows_each, group_size = map(read_group_size, sides)
    symmetric = bool(weights.get("symmetric", True))
    if kind == "float" and not symmetric:
        raise unsupported("compressed-tensors' floats with zero points", "symmetric floats")
    return _Scheme(kind == "float", bits, symmetric, rows_each, group_size)


def _invalid(name: str) -> CheckpointError:
    return CheckpointError(
        f"The {name} in config.json is not what compressed-tensors writes. Download it again."
    )


def _layer(tensors: Tensors, layer: str, schemes: list[_Scheme]) -> Matrix:
    key = f"{layer}.weight"
    name = f"{key}_packed" if f"{key}_packed" in tensors.left else key
    if name in tensors.left and len(tensors.files.shape(name)) > 2:
        raise unsupported(f"{name}, which has over two sides", "a matrix for each expert")
    rows, width = tensors.shape(name, 2)
    data, scales = tensors.take(name), tensors.take(f"{key}_scale")
    cols = 2 * width if data.dtype == torch.uint8 else width
    if data.dtype == torch.int32:
        cols = int(tensors.take(f"{key}_shape", *_INDICES, shape=(2,))[1])
    tensors.drop(f"{key}_shape")
    # A layer's shapes tell its scheme, so the checkpoint's own patterns need never be run.
    scale_shape = tuple(scales.shape) if scales.dim() == 2 else (scales.numel(), 1)
    alike = [
        each
        for each in schemes
        if _holds(each, data, cols) and each.scale_shape(rows, cols) == scale_shape
    ]
    if not alike:
        raise damaged(name, "and its scales fit none of the config_groups in config.json")
    scheme = min(alike, key=lambda each: each.symmetric == (f"{key}_zero_point" in tensors.left))
    scale_rows = torch.arange(rows) // (scheme.rows_each or rows)
    is_mx = scales.dtype == torch.uint8
    scales = _scales(tensors, key, scales).view(scale_shape)
    offsets = _offsets(tensors, key, scheme, scales)
    scales, order = scales[scale_rows], _order(tensors, key, scheme, cols)

    if data.dtype == torch.float8_e4m3fn:
        groups = torch.arange(cols) // (scheme.group_size or cols)
        groups = groups if order is None else groups[order.argsort()]
        return Foreign(
            key=key,
            label="FP8",
            size=(rows, cols),
            bits=8,
            read=lambda some: data[some].float() * scales[some][:, groups],
        )
    if data.dtype == torch.int8:
        codes = data.view(torch.uint8) + 2 ** (scheme.bits - 1)
        if int(codes.max()) >> scheme.bits:
            raise damaged(name, f"holds values of more than {scheme.bits} bits")
    else:
        codes = unpack_stream(data, scheme.bits, cols)
    label = format = f"int{scheme.bits}"
    if scheme.is_float:
        label, format = ("MXFP4", "mx4") if is_mx else ("NVFP4", "fp4")
    return Coded(
        key=key,
        label=label,
        format=format,
        codes=codes if order is None else codes[:, order],
        scales=scales,
        group_size=scheme.group_size,
        offsets=None if offsets is None else offsets[scale_rows],
        order=order,
    )


def _holds(scheme: _Scheme, data: Tensor, cols: int) -> bool:
    if scheme.is_float:
        return data.dtype == (torch.uint8 if scheme.bits == 4 else torch.float8_e4m3fn)
    is_packed = data.dtype == torch.int32 and data.shape[1] == word_count(cols, scheme.bits)
    return is_packed or data.dtype == torch.int8


def _scales(tensors: Tensors, key: str, stored: Tensor) -> Tensor:
    if stored.dtype == torch.uint8:
        return powers_of_two(stored)
    if stored.dtype not in (*FLOATS, torch.float8_e4m3fn):
        raise damaged(f"{key}_scale", f"has dtype {stored.dtype}, where floats are needed")
    name = f"{key}_global_scale"
    if name in tensors.left or stored.dtype == torch.float8_e4m3fn:
        divisor = tensors.take(name, *FLOATS)
        if divisor.numel() != 1:
            raise damaged(name, "is not one number")
        return stored.float() / divisor.float().view(())
    return stored.float()


def _offsets(tensors: Tensors, key: str, scheme: _Scheme, scales: Tensor) -> Tensor | None:
    name, (rows, groups), bits = f"{key}_zero_point", scales.shape, scheme.bits
    if scheme.symmetric:
        tensors.drop(name)
        return None
    zeros = tensors.take(name, torch.int32, torch.int8)
    if zeros.dtype == torch.int8 and zeros.numel() == scales.numel():
        return -scales * zeros.view_as(scales)
    if zeros.dtype == torch.int32 and zeros.shape == (word_count(rows, bits), groups):
        return zero_point_offsets(scales, unpack_stream(zeros.T, bits, rows).T, bits)
    raise damaged(name, f"has shape {list(zeros.shape)}, which does not fit the scales")


def _order(tensors: Tensors, key: str, scheme: _Scheme, cols: int) -> Tensor | None:
    if (name := f"{key}_g_idx") not in tensors.left:
        return None
    indices = tensors.take(name, *_INDICES, shape=(cols,))
    if (indices == -1).all():  # never filled in
        return None
    size, order = group_order(name, indices, group_count(cols, scheme.group_size))
    if size != min(cols, scheme.group_size or cols):
        raise damaged(name, f"makes groups of {size}, which config.json does not describe")
    return order
