"""A file's matrices with their columns moved, or joined though their types differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Foreign, Matrix, Stored
from anybit.formats import BLOCK, FORMATS


def with_columns(matrix: Coded | Foreign, sources: Tensor) -> Matrix:
    """Column i becomes what column `sources[i]` was."""
    if isinstance(matrix, Foreign):
        return replace(matrix, read=lambda rows: matrix.read(rows)[:, sources])
    groups = sources.view(-1, BLOCK) // BLOCK
    if (groups != groups[:, :1]).any():  # heads narrower than a group
        return replace(matrix, order=sources.argsort())
    return replace(
        matrix,
        codes=matrix.codes[:, sources],
        scales=matrix.scales[:, groups[:, 0]],
        offsets=None if matrix.offsets is None else matrix.offsets[:, groups[:, 0]],
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Joined(Matrix):
    """It is stored in the widest of its parts' integers, which hold the others' codes too."""

    parts: Sequence[Coded | Foreign]
    rows: Tensor  # where each is among the parts' rows

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.parts[0].shape[1]

    def values(self, rows: slice) -> Tensor:
        wanted, first = self.rows[rows], 0
        values = torch.empty(len(wanted), self.shape[1])
        for part in self.parts:
            is_own = (wanted >= first) & (wanted < first + part.shape[0])
            if len(own := wanted[is_own] - first):
                low, high = int(own.min()), int(own.max())
                values[is_own] = part.values(slice(low, high + 1))[own - low]
            first += part.shape[0]
        return values

    def store(self) -> Stored:
        numbers, scales, offsets, bits = zip(*map(_integers, self.parts), strict=True)
        stored = Coded(
            key=self.key,
            label=self.label,
            format=f"int{max(bits)}",
            codes=(torch.cat(numbers) + 2 ** (max(bits) - 1)).to(torch.uint8)[self.rows],
            scales=torch.cat(scales)[self.rows],
            group_size=BLOCK,
            offsets=torch.cat(offsets)[self.rows] if any(each.any() for each in offsets) else None,
        ).store()
        assert stored is not None
        is_kept = all(isinstance(each, Coded) for each in self.parts)
        return replace(stored, codes_kept=is_kept, error=self.distance(stored.values))


def _integers(matrix: Coded | Foreign) -> tuple[Tensor, Tensor, Tensor, int]:
    """Signed numbers, their groups' scales and offsets, and the bits that the numbers need."""
    if isinstance(matrix, Foreign):
        groups = matrix.values(slice(None)).unflatten(1, (-1, BLOCK))
        scales = groups.abs().amax(2) / 127
        numbers = (groups / scales[..., None]).nan_to_num().round().flatten(1).short()
        return numbers, scales, torch.zeros_like(scales), 8
    kind, scales = FORMATS[matrix.format], matrix.scales
    offsets = torch.zeros_like(scales) if matrix.offsets is None else matrix.offsets
    if kind.table == "even":
        return matrix.codes.short() - 2 ** (kind.bits - 1), scales, offsets, kind.bits
    if matrix.table is not None:  # IQ4's, of whole numbers
        return matrix.table.short()[matrix.codes.int()], scales, offsets, 8
    halves = (2 * torch.tensor(kind.entries)).short()  # MXFP4's
    return halves[matrix.codes.int()], scales / 2, offsets, 5
