"""A quantized matrix in a form that can be adjusted, in units that keep every row near 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes
from anybit.formats.spec import Spec
from anybit.quantization.rounding.scale_search import even_levels
from anybit.tensor.fit import fit

_STRETCHES = 16  # for each sign
_CLIPPING = {2: 12, 3: 10, 4: 7, 5: 4, 6: 3, 8: 2}  # by width, how many of them clip
# Error feedback makes a group's values a little larger than its weights.
_HEADROOM = 1.15


@dataclass
class Grid:
    """weight = units * (scales * level[codes] + offset_steps * offsets)"""

    spec: Spec
    units: Tensor  # [rows, 1]
    tables: Tensor | None  # [rows, entries], rising; None for even spacing
    offset_steps: Tensor | None  # [rows, 1]
    scales: Tensor  # [rows, groups], each a value that the format can store
    offsets: Tensor  # [rows, groups], whole numbers
    codes: Tensor  # [rows, cols] uint8, into `tables`

    @classmethod
    def for_rows(cls, spec: Spec, weights: Tensor, importance: Tensor) -> "Grid":
        """Chooses what a whole row shares. Scales, offsets and codes are still to be found."""
        kind, tables = spec.kind, None
        if kind.table == "learned":
            tables = fit(spec, weights, importance)["table"].to(weights.device, torch.float32)
        elif kind.table == "fixed":
            tables = weights.new_tensor(sorted(kind.entries)).expand(spec.rows, -1)
        scales = weights.new_zeros(spec.rows, spec.groups)
        codes = weights.new_zeros(spec.shape, dtype=torch.uint8)
        grid = cls(spec, scales[:, :1], tables, None, scales, scales.clone(), codes)
        groups = pad(weights, (0, spec.groups * spec.group_cols - spec.cols), mode="replicate")
        low, high = groups.view(spec.rows, spec.groups, -1).aminmax(dim=-1)
        upright, flipped = grid._spans(low, high)
        widest = torch.minimum(upright, flipped).amax(1, keepdim=True)
        if spec.offsets:
            # A row of equal values has no span, yet its offsets need a unit.
            widest = torch.maximum(widest, torch.maximum(-low, high).amax(1, keepdim=True) / 2**16)
        if kind.scale == "int8":
            grid.units = (widest * (_HEADROOM / 127)).clamp(min=2.0**-120)
        else:
            grid.units = torch.exp2((torch.frexp(widest).exponent - 7).clamp(min=-100).float())
        if spec.offsets:
            centres = (low + high).abs() / 2 + upright * grid._step() * 2
            grid.offset_steps = (centres.amax(1, keepdim=True) / grid.units / 127).clamp(min=1e-6)
        return grid

    @property
    def levels(self) -> Tensor:
        """The tables, even where they are not stored."""
        if self.tables is not None:
            return self.tables
        return even_levels(self.spec.kind.bits, self.scales)

    def candidates(self, values: Tensor) -> tuple[Tensor, Tensor]:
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

    def values(self, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        """In units. codes: [rows, cols]; scales and offsets: [rows, 1]."""
        values = self.levels.gather(1, codes.long()) * scales
        return values if self.offset_steps is None else values.add_(offsets * self.offset_steps)

    def parts(self) -> dict[str, Tensor]:
        spec, kind, codes = self.spec, self.spec.kind, self.codes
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

    def _ends(self) -> tuple[Tensor, Tensor]:
        return self.levels[:, :1], self.levels[:, -1:]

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
