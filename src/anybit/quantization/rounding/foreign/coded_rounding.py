"""Rounds onto another runtime's coding.

Units are fixed first, from the weights. Each group then tries many scales and biases, each with
error feedback, and keeps the best.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anybit.errors import InputError
from anybit.formats.codes import pack_codes
from anybit.quantization.rounding.feedback import Rounding, Run
from anybit.quantization.rounding.foreign.candidates import Terms, candidates, choose_units
from anybit.quantization.rounding.foreign.coding import Coding
from anybit.quantization.rounding.scale_search import search_group


class CodedRounding(Rounding):
    def __init__(self, coding: Coding, weights: Tensor, order: Tensor) -> None:
        if (size := float(weights.abs().max())) > (most := torch.finfo(coding.dtype).max):
            raise InputError(
                f"A weight of size {size:.3g} is past the {most:.5g} that this format can hold. "
                "Rescale it, or choose another format."
            )
        self._coding, self._order, self.values = coding, order, weights.index_select(1, order)
        self._codes = torch.zeros_like(weights, dtype=torch.uint8)  # in the order of rounding
        shape = len(weights), weights.shape[1] // coding.group_cols
        self._terms = {name: weights.new_zeros(shape) for name in coding.terms}
        self._units = choose_units(coding, weights) if coding.multiples else {}
        self._tables = None
        if not isinstance(coding.levels, range):
            self._tables = weights.new_tensor(coding.levels).repeat(len(weights), 1)

    def round_columns(
        self, run: Run, aim: Tensor, feedback: Tensor, importance: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        coding, aim = self._coding, aim.contiguous()
        block = run.group * coding.group_cols // coding.block_cols
        units = {name: each[:, block, None] for name, each in self._units.items()}
        tried = candidates(coding, aim, units)
        centres = None
        if coding.has_biases:  # the search counts levels from the middle one
            centres = tried["biases"].add(tried["scales"], alpha=2 ** (coding.bits - 1))
        choices, codes = search_group(
            aim, feedback, importance, coding.bits, self._tables, tried["scales"], centres
        )
        levels = coding.levels_of(codes.clamp_(min=coding.first_code))
        found = {name: each.gather(1, choices[:, None]) for name, each in tried.items()}
        if not coding.multiples:
            found = _polished(coding, found, levels, aim, feedback.T * importance.sqrt())

        def keep(rows: Tensor) -> None:
            old = self._codes[:, run.places]
            old.copy_(torch.where(rows, codes, old))
            for name, new in found.items():
                old = self._terms[name][:, run.group, None]
                old.copy_(torch.where(rows, new, old))

        rounded = levels.mul_(found["scales"])
        return rounded.add_(found["biases"]) if coding.has_biases else rounded, keep

    def parts(self) -> dict[str, Tensor]:
        coding, codes = self._coding, self._codes.index_select(1, self._order.argsort())
        parts = {"codes": pack_codes(codes, coding.bits).flatten(1)}
        for name, term in self._terms.items():
            if (units := self._units.get(name)) is None:
                parts[name] = term.to(coding.dtype)
                continue
            multiples = term.unflatten(1, (units.shape[1], -1)) / units[..., None]
            parts[name] = multiples.nan_to_num_().round_().flatten(1).to(torch.int8)
            parts[f"{name}_unit"] = units.to(coding.dtype)
        return parts


def _polished(coding: Coding, terms: Terms, levels: Tensor, aim: Tensor, root: Tensor) -> Terms:
    """The floats that suit these levels best, where an error costs `|error @ root|^2`."""
    levels, aim, ones = levels @ root, aim @ root, root.sum(0)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(1, keepdim=True)

    def loss(terms: Terms) -> Tensor:
        miss = aim.addcmul(levels, terms["scales"], value=-1)
        if coding.has_biases:
            miss.addcmul_(ones, terms["biases"], value=-1)
        return dot(miss, miss)

    varying, mean = levels, (ones / (ones @ ones))[:, None]
    if coding.has_biases:
        varying = levels - levels @ mean * ones
    scales = dot(varying, aim) / dot(varying, varying)
    new = {"scales": coding.as_float(scales if coding.flips else scales.clamp_(min=0))}
    if coding.has_biases:
        new["biases"] = coding.as_float(aim.addcmul(levels, new["scales"], value=-1) @ mean)
    helps = loss(new) < loss(terms)  # and so not where either is NaN
    return {name: torch.where(helps, new[name], terms[name]) for name in terms}
