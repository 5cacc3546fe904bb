"""Rounds onto another runtime's coding.

Units are fixed first, from the weights. Each group then tries many of the scales and biases that
can be stored, each with error feedback, and keeps the best.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anybit.errors import InputError
from anybit.formats.codes import pack_codes
from anybit.quantization.rounding.feedback import Rounding, Run
from anybit.quantization.rounding.foreign.coding import SUPER_BLOCK, Coding
from anybit.quantization.rounding.scale_search import search_group

_CLIPPING = {2: 12, 3: 10, 4: 7, 5: 4, 6: 3, 8: 2}
_HEADROOM = 1.1


class CodedRounding(Rounding):
    def __init__(self, coding: Coding, weights: Tensor, order: Tensor) -> None:
        if (size := float(weights.abs().max())) > (most := torch.finfo(coding.dtype).max):
            raise InputError(
                f"A weight of size {size:.3g} is past the {most:.5g} that this format can hold. "
                "Rescale it, or choose another format."
            )
        self.coding, self.order, self.values = coding, order, weights[:, order]
        self.codes = torch.zeros_like(weights, dtype=torch.uint8)
        shape = len(weights), weights.shape[1] // coding.group_cols
        self.terms = {name: weights.new_zeros(shape) for name in coding.terms}
        self.tables = None
        if not isinstance(coding.levels, range):
            self.tables = weights.new_tensor(coding.levels).repeat(len(weights), 1)
        self.units = self._choose_units(weights) if coding.multiples else {}

    def round_columns(
        self, run: Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        coding = self.coding
        tried = self._candidates(run.group, aim)
        shifts = None
        if coding.has_biases:
            shifts = tried["biases"].add(tried["scales"], alpha=2 ** (coding.bits - 1))
        choices, codes = search_group(
            aim, feedback, importance, coding.bits, self.tables, tried["scales"], shifts
        )
        codes.clamp_(min=coding.first_code)
        found = {name: each.gather(1, choices[:, None]) for name, each in tried.items()}

        def keep(rows: Tensor) -> None:
            self.codes[:, run.places] = torch.where(rows, codes, self.codes[:, run.places])
            for name, new in found.items():
                old = self.terms[name][:, run.group, None]
                old.copy_(torch.where(rows, new, old))

        return coding.levels_of(codes).mul_(found["scales"]).add_(found.get("biases", 0)), keep

    def parts(self) -> dict[str, Tensor]:
        coding = self.coding
        parts = {"codes": pack_codes(self.codes[:, self.order.argsort()], coding.bits).flatten(1)}
        for name, term in self.terms.items():
            if (units := self.units.get(name)) is None:
                parts[name] = term.to(coding.dtype)
                continue
            multiples = term.unflatten(1, (units.shape[1], -1)) / units[..., None]
            parts[name] = multiples.nan_to_num_().round_().flatten(1).to(torch.int8)
            parts[f"{name}_unit"] = units.to(coding.dtype)
        return parts

    def _choose_units(self, weights: Tensor) -> dict[str, Tensor]:
        coding = self.coding
        assert coding.multiples
        groups = weights.view(len(weights), -1, SUPER_BLOCK // coding.group_cols, coding.group_cols)
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        largest = {"scales": torch.minimum(*self._spans(low, high)).amax(-1)}
        if coding.has_biases:
            largest["biases"] = low.amin(-1)
        units = {name: each * _HEADROOM / coding.multiples[-1] for name, each in largest.items()}
        return {name: coding.as_float(each + each.sign() * 2**-25) for name, each in units.items()}

    def _spans(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        first, last = self.coding.levels[self.coding.first_code], self.coding.levels[-1]
        if self.coding.has_biases:
            return (high - low) / (last - first), (high - low) / (last - first)
        return torch.maximum(low / first, high / last), torch.maximum(-high / first, -low / last)

    def _candidates(self, group: int, aim: Tensor) -> dict[str, Tensor]:
        coding = self.coding
        block = group * coding.group_cols // SUPER_BLOCK
        units = {name: each[:, block, None] for name, each in self.units.items()}

        def stored(name: str, values: Tensor) -> Tensor:
            if not coding.multiples:
                return coding.as_float(values)
            multiples = (values / units[name]).nan_to_num_().round_()
            return multiples.clamp_(coding.multiples[0], coding.multiples[-1]).mul_(units[name])

        low, high = aim.amin(1, keepdim=True), aim.amax(1, keepdim=True)
        if coding.multiples and coding.has_biases:
            low = low.clamp(max=0)
        stride = min(0.04, 0.4 / 2**coding.bits)
        steps = (torch.arange(16, device=aim.device) - _CLIPPING[coding.bits]).roll(
            -_CLIPPING[coding.bits]
        )
        if not (coding.flips or coding.has_biases):
            steps = torch.cat([steps, steps + 0.5])
        least = units.get("scales", 2**-24 if coding.dtype == torch.float16 else 0)
        upright, flipped = (
            (each + (each * stride).clamp(min=least) * steps).clamp_(min=0)
            for each in self._spans(low, high)
        )
        scales = stored("scales", torch.cat([upright, -flipped], 1) if coding.flips else upright)
        if not coding.has_biases:
            return {"scales": scales}
        centred = (low + high - scales * coding.levels[-1]) / 2
        shift = (scales / 6).clamp(min=units["biases"].abs() if units else 0)
        biases = torch.cat([centred + shift * each for each in (0, -1, 1, -2, 2, -3)], 1)
        return {"scales": scales.repeat(1, 6), "biases": stored("biases", biases)}
