"""Rounds onto a table with a scale for each group, in units that keep every row near 1.

A group's scale is not fixed beforehand, as it is in GPTQ: each candidate is tried with error
feedback, and the best is kept.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes
from anybit.formats.spec import Spec
from anybit.quantization.rounding.feedback import MAX_RUN, Rounding, Run
from anybit.quantization.rounding.scale_search import even_levels, search_group
from anybit.tensor.fit import fit

_STRETCHES = 16  # for each sign
_CLIPPING = {2: 12, 3: 10, 4: 7, 5: 4, 6: 3, 8: 2}  # by width, how many of them clip
# Error feedback makes a group's values a little larger than its weights.
_HEADROOM = 1.15


class TableRounding(Rounding):
    """weight = units * (scales * level[codes] + offset_steps * offsets)"""

    units: Tensor  # [rows, 1]
    tables: Tensor | None = None  # [rows, entries], rising; None for even spacing
    offset_steps: Tensor | None = None  # [rows, 1]
    scales: Tensor  # [rows, groups], each a value that the format can store
    offsets: Tensor  # [rows, groups], whole numbers
    codes: Tensor  # [rows, cols] uint8, into `tables`, in the order of rounding

    def __init__(self, spec: Spec, weights: Tensor, importance: Tensor, order: Tensor) -> None:
        self.spec, self.order = spec, order
        if spec.kind.table == "learned":
            self.tables = fit(spec, weights, importance)["table"].to(weights.device, torch.float32)
        elif spec.kind.table == "fixed":
            self.tables = weights.new_tensor(sorted(spec.kind.entries)).expand(spec.rows, -1)
        self.scales = weights.new_zeros(spec.rows, spec.groups)
        self.offsets = self.scales.clone()
        self.codes = weights.new_zeros(spec.shape, dtype=torch.uint8)
        self._choose_units(weights)
        self.values = (weights / self.units)[:, order]
        self._is_scale_free = spec.group_cols <= MAX_RUN
        if not self._is_scale_free:
            self._choose_row_scales(importance[order])

    def round_columns(
        self, run: Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        scales, offsets = (
            self._candidates(aim) if self._is_scale_free else (self.scales, self.offsets)
        )
        shifts = None if self.offset_steps is None else offsets * self.offset_steps
        bits = self.spec.kind.bits
        choices, codes = search_group(aim, feedback, importance, bits, self.tables, scales, shifts)
        found = codes, scales.gather(1, choices[:, None]), offsets.gather(1, choices[:, None])

        def keep(rows: Tensor) -> None:
            group = slice(run.group, run.group + 1)
            stored = self.codes[:, run.places], self.scales[:, group], self.offsets[:, group]
            for old, new in zip(stored, found, strict=True):
                old.copy_(torch.where(rows, new, old))

        return self._rounded(*found), keep

    def refit_levels(self, errors: Tensor, hessian: Tensor) -> Tensor:
        """A Newton step for each entry of a learned table, kept in the rows where it helps."""
        if self.spec.kind.table != "learned" or self.tables is None:
            return super().refit_levels(errors, hessian)
        tables, codes = self.tables, self.codes.long()
        scales = self.scales[:, self.order // self.spec.group_cols]
        slopes = errors @ hessian
        pull = torch.zeros_like(tables).scatter_add_(1, codes, slopes * scales)
        mass = torch.zeros_like(tables).scatter_add_(1, codes, scales.square() * hessian.diagonal())
        moved = (tables + pull / (mass + 1e-20)).round_().clamp_(-64, 63)
        change = (moved - tables).gather(1, codes).mul_(scales)
        loss = torch.addmm(slopes, change, hessian, beta=-2).mul_(change).sum(1, keepdim=True)
        helps = (loss < 0) & (moved.diff(dim=1) > 0).all(1, keepdim=True)
        self.tables = torch.where(helps, moved, tables)
        return change.mul_(helps)

    def parts(self) -> dict[str, Tensor]:
        spec, kind, codes = self.spec, self.spec.kind, self.codes[:, self.order.argsort()]
        parts = {}
        if kind.table == "fixed":
            parts["table"] = self.units.new_tensor(kind.entries)
            codes = parts["table"].argsort(stable=True)[codes.long()]
        elif self.tables is not None:
            parts["table"] = self.tables
        parts["codes"] = pack_codes(pad(codes, (0, spec.blocks * BLOCK - spec.cols)), kind.bits)
        if kind.scale == "exponent":
            parts["scales"] = (torch.log2(self.scales * self.units).round() + 127).clamp(1, 227)
        else:
            parts |= {"scales": self.scales, "row_scales": self.units[:, 0]}
        if self.offset_steps is not None:
            parts |= {
                "offsets": self.offsets,
                "row_offsets": (self.offset_steps * self.units)[:, 0],
            }
        return {name: parts[name].to(dtype) for name, (_, dtype) in spec.parts.items()}

    def _choose_units(self, weights: Tensor) -> None:
        spec = self.spec
        groups = pad(weights, (0, spec.groups * spec.group_cols - spec.cols), mode="replicate")
        low, high = groups.view(spec.rows, spec.groups, -1).aminmax(dim=-1)
        upright, flipped = self._spans(low, high)
        widest = torch.minimum(upright, flipped).amax(1, keepdim=True)
        if spec.offsets:
            # A row of equal values has no span, yet its offsets need a unit.
            widest = torch.maximum(widest, torch.maximum(-low, high).amax(1, keepdim=True) / 2**16)
        if spec.kind.scale == "int8":
            self.units = (widest * (_HEADROOM / 127)).clamp(min=2.0**-120)
        else:
            self.units = torch.exp2((torch.frexp(widest).exponent - 7).clamp(min=-100).float())
        if spec.offsets:
            centres = (low + high).abs() / 2 + upright * self._step() * 2
            self.offset_steps = (centres.amax(1, keepdim=True) / self.units / 127).clamp(min=1e-6)

    def _choose_row_scales(self, importance: Tensor) -> None:
        """A group too long for one search takes the scale that is best without feedback."""
        losses, (scales, offsets) = [], self._candidates(self.values)
        bounds = (self._levels[:, 1:] + self._levels[:, :-1]) / 2
        for scale, offset in zip(scales.split(1, 1), offsets.split(1, 1), strict=True):
            shift = 0 if self.offset_steps is None else offset * self.offset_steps
            codes = torch.searchsorted(bounds, (self.values - shift) / scale.where(scale != 0, 1))
            losses.append((self.values - self._rounded(codes, scale, offset)).square() @ importance)
        best = torch.stack(losses, 1).argmin(1, keepdim=True)
        self.scales, self.offsets = scales.gather(1, best), offsets.gather(1, best)

    @property
    def _levels(self) -> Tensor:
        """The tables, even where they are not stored."""
        if self.tables is not None:
            return self.tables
        return even_levels(self.spec.kind.bits, self.scales)

    def _candidates(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets worth trying for one group. values: [rows, cols], in units."""
        kind = self.spec.kind
        low, high = values.aminmax(dim=1, keepdim=True)
        upright, flipped = self._spans(low, high)
        if kind.scale == "exponent":
            exponents = torch.frexp(upright).exponent + values.new_tensor([-1, 0, -2])
            return torch.exp2(exponents.clamp(-20, 20)), torch.zeros_like(exponents)
        # Finer formats gain nothing from clipping more than a few of their steps.
        stride = min(0.04, 0.4 / 2**kind.bits)
        steps = torch.arange(_STRETCHES, device=values.device) - _CLIPPING[kind.bits]
        if kind.scale == "float16":
            scales = upright * (1 + stride * torch.cat([steps, steps + 0.5]))
            return scales.clamp(max=2**15).half().float(), torch.zeros_like(scales)
        spans = torch.stack([upright, flipped], 1)
        scales = (spans + (spans * stride).clamp(min=1) * steps).round_().clamp_(0, 127)
        scales[:, 1].neg_()
        scales = scales.flatten(1)
        if self.offset_steps is None:
            return scales, torch.zeros_like(scales)
        first, last = self._ends()
        centred = ((low + high) - scales * (first + last)) / 2
        shift = torch.maximum(scales.abs() * self._step() / 3, self.offset_steps)
        offsets = torch.cat([centred, centred - shift, centred + shift], 1) / self.offset_steps
        return scales.repeat(1, 3), offsets.round_().clamp_(-127, 127)

    def _rounded(self, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        """In units. codes: [rows, cols]; scales and offsets: [rows, 1]."""
        values = self._levels.gather(1, codes.long()) * scales
        return values if self.offset_steps is None else values.add_(offsets * self.offset_steps)

    def _ends(self) -> tuple[Tensor, Tensor]:
        return self._levels[:, :1], self._levels[:, -1:]

    def _step(self) -> Tensor:
        first, last = self._ends()
        step: Tensor = (last - first) / (2**self.spec.kind.bits - 1)
        return step

    def _spans(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The sizes of scale that just cover low..high, with the table upright and flipped."""
        first, last = self._ends()
        if self.spec.offsets:
            return (high - low) / (last - first), (high - low) / (last - first)
        first, last = first.clamp(max=-1), last.clamp(min=1)
        return torch.maximum(low / first, high / last), torch.maximum(-high / first, -low / last)
