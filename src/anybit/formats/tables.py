"""The codec of the formats that are a table and a scale for each group: all of version 1."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.spec import Layout, Parts, Spec
from anybit.formats.table_search import fit_byte_scales

_SCALE_DTYPES = {"int8": torch.int8, "float16": torch.float16, "exponent": torch.uint8}


def layout(spec: Spec) -> Layout:
    kind, rows = spec.kind, spec.rows
    # Codes have three dimensions, so that no loader can take them for the float weight.
    parts: Layout = {
        "codes": ((rows, spec.blocks, BLOCK * kind.bits // 8), torch.uint8),
        "scales": ((rows, spec.groups), _SCALE_DTYPES[kind.scale]),
    }
    if kind.scale != "exponent":
        parts["row_scales"] = (rows,), torch.float32
    if kind.table == "learned":
        parts["table"] = (rows, 2**kind.bits), torch.int8
    elif kind.table == "fixed":
        parts["table"] = (2**kind.bits,), torch.float32
    if spec.offsets:
        parts["offsets"] = parts["scales"]
        parts["row_offsets"] = (rows,), torch.float32
    return parts


def shared_parts(spec: Spec) -> tuple[str, ...]:
    return ("table",) if spec.kind.table == "fixed" else ()


def value_range(spec: Spec, name: str) -> tuple[int, int] | None:
    if name == "table":
        return -64, 63
    return (1, 127 + 100) if name == "scales" and spec.kind.scale == "exponent" else None


def decode(spec: Spec, parts: Parts) -> Tensor:
    kind = spec.kind
    codes = unpack_codes(parts["codes"], kind.bits)[:, : spec.cols].long()
    if kind.table == "even":
        entries = (codes - 2 ** (kind.bits - 1)).float()
    else:
        entries = parts["table"].float().expand(len(codes), -1).gather(1, codes)
    if kind.scale == "exponent":
        scales = (parts["scales"].int() << 23).view(torch.float32)
    else:
        scales = parts["scales"].float() * parts["row_scales"][:, None]
    groups = torch.arange(spec.cols, device=codes.device) // spec.group_cols
    weights: Tensor = entries * scales[:, groups]
    if spec.offsets:
        offsets = parts["offsets"].float() * (parts["scales"].float() if spec.float16_scales else 1)
        weights += (offsets * parts["row_offsets"][:, None])[:, groups]
    return weights


def fit(spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
    """A fixed table must already be in `parts`, since an import keeps its source's."""
    fit_rows = _fit_fixed_table if spec.kind.table == "fixed" else fit_byte_scales
    fit_rows(spec, weights, importance, parts)


def row_units(sizes: Tensor) -> Tensor:
    """A power of two for each row brings any magnitude into fp16's range, without rounding."""
    return torch.exp2((_exponent(sizes.amax(1)) - 15).clamp(min=-100).float())


def _fit_fixed_table(spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
    table = parts["table"]
    padding = (0, spec.groups * spec.group_cols - spec.cols)
    groups = pad(weights, padding).view(spec.rows, spec.groups, -1)
    exact_scales = groups.abs().amax(-1) / table.abs().max()
    if spec.kind.scale == "exponent":
        # Of the two powers around the exact scale, the lower clips and the upper is coarser.
        lower = (_exponent(exact_scales) - 1).clamp(min=-126)
        column_weights = pad(importance, padding).view(spec.groups, -1)
        errors = []
        for step in (0, 1):
            scaled = torch.ldexp(groups, -(lower + step)[..., None])
            misses = table[_nearest(table, scaled)] - scaled
            errors.append((misses.square() * column_weights).sum(-1) * 4**step)
        exponents = lower + (errors[1] < errors[0])
        parts["scales"].copy_(exponents + 127)
        scales = torch.exp2(exponents.float())
    else:
        row_scales = parts["row_scales"].copy_(row_units(exact_scales))[:, None]
        scales = parts["scales"].copy_(exact_scales / row_scales).float() * row_scales
    codes = _nearest(table, groups / torch.where(scales > 0, scales, 1)[..., None])
    parts["codes"].copy_(pack_codes(codes.flatten(1)[:, : spec.blocks * BLOCK], spec.kind.bits))


def _exponent(values: Tensor) -> Tensor:
    """As `frexp` gives it for normal numbers. Not every device has that operator."""
    return torch.where(values > 0, (values.view(torch.int32) >> 23) - 126, 0)


def _nearest(table: Tensor, values: Tensor) -> Tensor:
    rising, order = table.sort(stable=True)
    return order[torch.bucketize(values, (rising[1:] + rising[:-1]) / 2)]
