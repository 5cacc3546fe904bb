"""Fits byte scales, tables and offsets on any device, by the same search as csrc/fit.cpp.

For each row: alternate a search for each group's signed scale with weighted k-means on the table;
then round the scales to bytes, and search again among neighbouring bytes. It uses no float64,
which some devices lack, and no atomic sums, so a device gives the same result each time.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes
from anybit.formats.spec import Parts, Spec

_TABLE_ROUNDS = 5
_TINY = 1e-30
# What the fit converges to on normal weights.
_FIRST_TABLES = {
    2: (-64, -22, 11, 48),
    3: (-64, -41, -23, -8, 6, 20, 36, 56),
    4: (-64, -51, -41, -32, -24, -17, -10, -4, 2, 8, 14, 21, 28, 36, 46, 57),
}
_CACHED_WEIGHTS = 2**17  # on a CPU, the hundred passes over this many stay in its cache

Terms = tuple[Tensor, Tensor]  # scales and offsets, each [rows, groups, 1]


def fit_byte_scales(spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
    for some in spec.row_chunks(_CACHED_WEIGHTS if weights.is_cpu else weights.numel()):
        for name, part in _Fitter(spec, weights[some], importance).run().items():
            parts[name][some] = part


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values.abs() > _TINY, 1 / values, 0)


def _bytes(values: Tensor, unit: Tensor, step: int = 0) -> Tensor:
    return torch.where(unit > _TINY, values / unit + step, 0).clamp(-127, 127).round()


class _Fitter:
    def __init__(self, spec: Spec, weights: Tensor, importance: Tensor) -> None:
        self.spec, self.entries = spec, 2**spec.kind.bits
        self.magnitude = weights.abs().amax(1)
        x = weights * _inverse(self.magnitude)[:, None]
        # Padding repeats the last column, so that it moves no extreme, and has no importance.
        extra, shape = spec.groups * spec.group_cols - spec.cols, (spec.groups, spec.group_cols)
        self.x = torch.cat([x, x[:, -1:].expand(-1, extra)], 1).unflatten(1, shape)
        self.w = pad(importance, (0, extra)).view(shape)
        self.sum_w = self.w.sum(-1, keepdim=True)
        self.mean_x = (self.w * self.x).sum(-1, keepdim=True) / self.sum_w
        self.low, self.high = self.x.amin(-1, keepdim=True), self.x.amax(-1, keepdim=True)
        self.scales = self.offsets = torch.zeros_like(self.low)
        self.learns = spec.kind.table == "learned"
        even = range(-self.entries // 2, self.entries // 2)
        first = x.new_tensor(_FIRST_TABLES[spec.kind.bits] if self.learns else even)
        self._set_table(first.expand(len(x), -1))

    def run(self) -> dict[str, Tensor]:
        self._search()
        for index in range(_TABLE_ROUNDS if self.learns else 0):
            self._update_table(rescale=True)
            if index == _TABLE_ROUNDS // 2:
                self._search()
            else:
                self._polish()
        units = tuple(
            each.abs().amax(1, keepdim=True) / 127 for each in (self.scales, self.offsets)
        )
        self._keep_best(self._neighbouring_bytes(units, reach=2), solve=False)
        if self.learns:
            self._update_table(rescale=False)
            self._keep_best(self._neighbouring_bytes(units, reach=1), solve=False)
        spec, codes = self.spec, self._codes().flatten(1)
        parts = {
            "codes": pack_codes(codes[:, : spec.blocks * BLOCK], spec.kind.bits),
            "scales": _bytes(self.scales, units[0])[..., 0],
            "row_scales": units[0].flatten() * self.magnitude,
            "table": self.table,
            "offsets": _bytes(self.offsets, units[1])[..., 0],
            "row_offsets": units[1].flatten() * self.magnitude,
        }
        return {name: parts[name].to(dtype) for name, (_, dtype) in spec.parts.items()}

    def _set_table(self, table: Tensor) -> None:
        """Entries are integers, so floor(2v) decides which is nearest to v."""
        self.table = table
        if self.learns:
            halves = torch.arange(-128, 128, device=table.device)
            bounds = table[:, None, 1:] + table[:, None, :-1]
            self.code_of_half = (halves[:, None] >= bounds).sum(-1)
            self.entry_of_half = table.gather(1, self.code_of_half)

    def _nearest(self, scales: Tensor, offsets: Tensor, codes: bool = False) -> Tensor:
        x = self.x - offsets if self.spec.offsets else self.x
        if not self.learns:
            half: int = self.entries // 2
            entries: Tensor = (x * _inverse(scales)).round_().clamp_(-half, half - 1)
            return entries + half if codes else entries
        halves = (x * (2 * _inverse(scales))).add_(128).clamp_(0, 255).long().flatten(1)
        return (self.code_of_half if codes else self.entry_of_half).gather(1, halves).view_as(x)

    def _codes(self) -> Tensor:
        return self._nearest(self.scales, self.offsets, codes=True)

    def _keep_best(self, trials: Iterable[Terms], solve: bool = True) -> None:
        """With `solve`, each trial first moves to the least-squares fit of its codes."""
        best = self.scales, self.offsets
        least = torch.full_like(self.scales, torch.inf)
        for scales, offsets in trials:
            q = self._nearest(scales, offsets)
            if solve:
                scales, offsets = self._solve(q, scales, offsets)
            misses = torch.addcmul(self.x, q, scales, value=-1)
            if self.spec.offsets:
                misses -= offsets
            errors = misses.square_().mul_(self.w).sum(-1, keepdim=True)
            better, least = errors < least, torch.minimum(errors, least)
            best = torch.where(better, scales, best[0]), torch.where(better, offsets, best[1])
        self.scales, self.offsets = best

    def _solve(self, q: Tensor, scales: Tensor, offsets: Tensor) -> Terms:
        weighted = q * self.w
        sum_qq, sum_xq = ((weighted * each).sum(-1, keepdim=True) for each in (q, self.x))
        if not self.spec.offsets:
            return sum_xq / (sum_qq + _TINY), offsets
        sum_q = weighted.sum(-1, keepdim=True)
        mean_q = sum_q / self.sum_w
        spread = sum_qq - mean_q * sum_q
        solved = (sum_xq - sum_q * self.mean_x) / spread
        scales = torch.where(spread > 1e-4 * sum_qq, solved, scales)
        return scales, self.mean_x - scales * mean_q

    def _search(self) -> None:
        self._keep_best(self._stretches())
        self._polish()

    def _stretches(self) -> Iterator[Terms]:
        """The table over each group, both ways round, a little past its extremes and short."""
        first, last = self.table[:, :1, None], self.table[:, -1:, None]
        if self.spec.offsets:
            span = (self.high - self.low) / (last - first)
            spans = span, -span
        else:
            down, up = first.clamp(max=-1), last.clamp(min=1)
            spans = (
                torch.maximum(self.low / down, self.high / up),
                torch.minimum(self.high / down, self.low / up),
            )
        stride = min(0.04, 0.4 / self.entries)
        for step in range(-8, 9):
            for span in spans:
                scales, offsets = span / (1 + stride * step), self.offsets
                if self.spec.offsets:
                    offsets = (self.low + self.high - scales * (first + last)) / 2
                yield scales, offsets

    def _polish(self) -> None:
        steps = (0, -0.2, 0.2)
        self._keep_best((self.scales * (1 + step / self.entries), self.offsets) for step in steps)

    def _neighbouring_bytes(self, units: tuple[Tensor, ...], reach: int) -> Iterator[Terms]:
        for step in range(-reach, reach + 1):
            for offset_step in (-1, 0, 1) if self.spec.offsets else (0,):
                yield (
                    units[0] * _bytes(self.scales, units[0], step),
                    units[1] * _bytes(self.offsets, units[1], offset_step),
                )

    def _update_table(self, rescale: bool) -> None:
        """One step of weighted k-means. With `rescale`, the table is stretched over all 7 bits."""
        codes, weights = self._codes(), self.w * self.scales
        terms = torch.stack([weights * (self.x - self.offsets), weights * self.scales])
        sums = [(terms * (codes == code)).sum((2, 3)) for code in range(self.entries)]
        pull, mass = torch.stack(sums, -1)
        centres = torch.where(mass > _TINY, pull / mass, self.table).sort(1).values
        if rescale:
            unit = torch.maximum(centres[:, :1] / -64, centres[:, -1:] / 63).clamp(min=0.25)
            centres, self.scales = centres / unit, self.scales * unit[..., None]
        # Entries must rise strictly within -64..63, so entry i less i must never fall.
        ranks = torch.arange(self.entries, device=codes.device)
        lowered = (centres.round() - ranks).clamp(-64, 64 - self.entries)
        self._set_table(lowered.cummax(1).values + ranks)
