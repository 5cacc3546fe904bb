"""Chooses codes, scales, offsets and tables for a float matrix."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from anybit.backends.dispatch import backend_for
from anybit.backends.viterbi import search_for
from anybit.errors import InputError
from anybit.formats import trellis
from anybit.formats.spec import MAX_MAGNITUDE, Parts, Spec
from anybit.formats.tables import row_units

# A column that the calibration left silent may still matter elsewhere.
_IMPORTANCE_FLOOR = 0.01
_BUSY_QUANTILE = 0.9  # of the columns that are not silent, and below a few outlying ones


def check_values(weight: Tensor, name: str) -> None:
    if weight.is_meta or not weight.numel():
        return
    least, most = (end.item() for end in weight.detach().aminmax())
    if not -torch.inf < least <= most < torch.inf:
        raise InputError(f"{name} holds NaN or infinite values. Repair it, or download it again.")
    if max(-least, most) > MAX_MAGNITUDE / 4:
        raise InputError(
            f"{name} holds a value of size {max(-least, most):.3g}, past the limit of "
            f"{MAX_MAGNITUDE / 4:.3g}. Rescale it, or leave it unquantized."
        )


def fit(
    spec: Spec, weight: Tensor, importance: Tensor | None, like: Parts | None = None
) -> dict[str, Tensor]:
    """weight: [rows, cols], already checked; importance: [cols]. Fits on the weight's device.

    The result keeps the shared table, column scales and order of columns of the parts `like`.
    """
    device = weight.device
    if spec.permuted:
        order = (like["order"] if like else torch.arange(spec.cols, dtype=torch.int32)).to(device)
        importance = None if importance is None else importance.to(device)[order]
        return fit(spec.unpermuted, weight.detach()[:, order], importance, like) | {"order": order}
    if spec.float16_scales:
        parts = fit(replace(spec, float16_scales=False), weight, importance)
        names = [name for name in ("scales", "offsets") if name in parts]
        return parts | float16_terms(*(parts[n] * parts[f"row_{n}"][:, None] for n in names))
    is_rotated = spec.kind.table == "trellis"
    columns = column_weights(importance, spec.cols, is_rotated).to(device)
    fit_rows, parts = backend_for(device).fit, spec.empty_parts(device)
    if spec.kind.table == "fixed":
        parts["table"].copy_(like["table"] if like else torch.tensor(spec.kind.entries))
    if spec.kind.table == "trellis":
        fit_rows = partial(trellis.fit, search=search_for(device))
        if like and like["col_scales"].all():  # `to_empty` leaves zeros
            parts["col_scales"].copy_(like["col_scales"])
        else:
            parts["col_scales"].copy_(trellis.column_scales(weight, columns))
    # A GPU takes more rows at a time, to outweigh the cost of launching each step.
    for some in spec.row_chunks(2**22 if weight.is_cpu else 2**24):
        rows = weight.detach()[some].float().contiguous()
        fit_rows(replace(spec, rows=len(rows)), rows, columns, spec.select_rows(parts, some))
    return parts


def float16_terms(scales: Tensor, offsets: Tensor | None = None) -> dict[str, Tensor]:
    """The parts that hold these fp32 terms, each [rows, groups], in a format with fp16 scales."""
    if offsets is not None:
        # An offset counts in scales, so a constant group needs one that is not zero.
        scales = torch.where(scales.abs() * 2**15 < offsets.abs(), offsets / 2**15, scales)
    if scales.shape[1] == 1:
        units, halves = scales[:, 0].clone(), torch.ones_like(scales)
    else:
        units = row_units(scales.abs())
        halves = scales / units[:, None]
    parts = {"scales": halves.half(), "row_scales": units}
    if offsets is not None:
        zero_points = offsets / torch.where(scales != 0, scales, 1)
        parts |= {"offsets": zero_points.half(), "row_offsets": units.clone()}
    return parts


def column_weights(importance: Tensor | None, cols: int, is_rotated: bool = False) -> Tensor:
    if importance is None:
        return torch.ones(cols, dtype=torch.float32, device="cpu")
    values = importance.detach().cpu().double()
    if values.shape != (cols,) or not (values.isfinite() & (values >= 0)).all():
        raise InputError(f"importance must be {cols} finite values, none negative: one a column.")
    values = values / (values.max() or 1)
    # The bound keeps the smallest weights within reach of fp32 sums.
    weights = values + (_IMPORTANCE_FLOOR * values.median()).clamp(min=1e-8)
    if is_rotated and values.any():
        # A column's error then grows without bound as its importance falls, where a table's stays
        # within a step. So the floor must hold even if most columns, and the median, are silent.
        weights.clamp_(min=_IMPORTANCE_FLOOR * values[values > 0].quantile(_BUSY_QUANTILE))
    return weights.float()
