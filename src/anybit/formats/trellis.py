"""The codec of trellis-coded quantization (Marcellin and Fischer, 1990), in a rotated basis.

There are twice as many levels as a code can name. The lowest bits of a row's codes, its path, run
through a convolutional code that gives the two lowest bits of each level's index. Viterbi's search
chooses the path, and so rounds the whole row at once.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK, Format
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.rotation import rotate
from anybit.formats.spec import Layout, Parts, Spec
from anybit.formats.viterbi import LOOKAHEAD, MAX_COLS, MEMORY, Search, level_indices, search_path

# By bits: the standard deviation that the levels were fitted to, and the share of its variance
# that rounding then leaves as error.
DEVIATIONS = {2: 63.5, 3: 48.6, 4: 41.6, 5: 64.7, 6: 62.2}
DISTORTIONS = {2: 0.0816, 3: 0.0223, 4: 0.00591, 5: 0.00154, 6: 0.000406}

_RUN = MAX_COLS - LOOKAHEAD  # columns that one search settles
_TYPICAL_COLUMN_SCALE = 2**-8  # which puts row scales in the middle of fp16's range
_SMALLEST_COLUMN = 1e-3  # of the mean


def layout(spec: Spec) -> Layout:
    return {
        "codes": ((spec.rows, spec.blocks, BLOCK * spec.kind.bits // 8), torch.uint8),
        "row_scales": ((spec.rows,), torch.float16),
        "col_scales": ((spec.cols,), torch.bfloat16),
    }


def shared_parts(spec: Spec) -> tuple[str, ...]:
    return ("col_scales",)


def value_range(spec: Spec, name: str) -> tuple[int, int] | None:
    return None


def decode(spec: Spec, parts: Parts) -> Tensor:
    codes = pad(unpack_codes(parts["codes"], spec.kind.bits), (MEMORY, 0))
    rotated = rotate(levels_of(spec.kind, codes))[:, : spec.cols]
    return rotated * parts["row_scales"].float()[:, None] * parts["col_scales"].float()


def levels_of(kind: Format, codes: Tensor) -> Tensor:
    """codes: [rows, MEMORY + n], which start with those before. Returns [rows, n] in fp32."""
    levels, indices = codes.new_tensor(kind.entries, dtype=torch.float32), level_indices(codes)
    return levels.index_select(0, indices.flatten().int()).view(indices.shape)


def fit(
    spec: Spec,
    weights: Tensor,
    importance: Tensor,
    parts: Parts,
    search: Search = search_path,
) -> None:
    """The column scales must already be in `parts`, and stand for the importance."""
    values, row_scales = in_level_units(spec, weights, parts["col_scales"])
    levels = values.new_tensor(spec.kind.entries)
    codes = values.new_zeros(len(values), MEMORY + values.shape[1], dtype=torch.uint8)
    for start in range(0, values.shape[1], _RUN):
        aims, first = values[:, start : start + _RUN + LOOKAHEAD], start + MEMORY
        codes[:, first : first + aims.shape[1]] = search(aims, levels, codes[:, start:first])
    parts["codes"].copy_(pack_codes(codes[:, MEMORY:], spec.kind.bits))
    parts["row_scales"].copy_(row_scales)


def in_level_units(spec: Spec, weights: Tensor, col_scales: Tensor) -> tuple[Tensor, Tensor]:
    """What the levels should be, [rows, blocks * 32], and the fp16 row scales that make it so."""
    values = rotate(pad(weights / col_scales.float(), (0, spec.blocks * BLOCK - spec.cols)))
    sizes = values.norm(dim=1) / (DEVIATIONS[spec.kind.bits] * values.shape[1] ** 0.5)
    scales = sizes.clamp(2**-24, 65504).half()
    # Zeros are nearer to a row that is below the error of fp16's smallest scale.
    is_kept = sizes > 2**-24 * DISTORTIONS[spec.kind.bits] ** 0.5
    return values.div_(scales.float()[:, None]), scales * is_kept


def column_scales(weight: Tensor, importance: Tensor, evenness: float = 0) -> Tensor:
    """With random signs, in bfloat16. weight: [rows, cols]; importance: [cols], positive.

    The rotation shares the error evenly among the scaled columns. Without error feedback, the
    least weighted error then comes with `(mean square / importance) ** 0.25`; with perfect
    feedback, from columns of equal size. `evenness` leads from the first to the second.
    """
    weight = weight.detach()
    largest = float(max(-weight.amin(), weight.amax())) or 1
    squares = _column_squares(weight, largest)
    squares = squares.clamp(min=float(squares.mean()) * _SMALLEST_COLUMN**2 or 1)
    effects = squares / squares.max() * (importance / importance.max())
    scales = squares.sqrt() / (effects / effects.mean() + evenness) ** 0.25
    scales *= (squares / scales.square()).mean().sqrt()
    scales = (scales * (largest * _TYPICAL_COLUMN_SCALE)).clamp(2.0**-120, 2.0**100)
    random = torch.Generator().manual_seed(0)
    signs = torch.randint(2, scales.shape, generator=random, device="cpu") * 2 - 1
    return (scales * signs.to(scales)).bfloat16()


def _column_squares(weight: Tensor, unit: float) -> Tensor:
    """The mean of each column's. No row counts for more than a matrix of typical rows would, or
    all others would take on the chance pattern of a huge one."""
    runs = weight.split(1024)
    sizes = torch.cat([(rows.float() / unit).square().sum(1) for rows in runs])
    most = (len(sizes) * sizes.where(sizes > 0, torch.nan).nanmedian()).clamp(min=1e-30)
    shares = (most / sizes).clamp(max=1)
    shares = (shares * (sizes.sum() / (sizes * shares).sum())).nan_to_num(1)  # to keep the total
    pairs = zip(runs, shares[:, None].split(1024), strict=True)
    sums = [(rows.float() / unit).square().mul_(own).sum(0) for rows, own in pairs]
    return torch.stack(sums).sum(0) / len(weight)
