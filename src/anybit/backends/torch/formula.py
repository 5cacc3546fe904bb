"""Evaluates a Formula in plain torch, a term at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from anybit.ir.formula import Apply, Constant, Formula, Input, Reduce, numbered

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    **ACTIVATIONS,
    "softplus": functional.softplus,
    "min": torch.minimum,
    "max": torch.maximum,
    "gt": lambda a, b: (a > b).float(),
    "eq": lambda a, b: (a == b).float(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}  # the others have torch's names


class TorchFormula:
    def __init__(self, formula: Formula, width: int, device: torch.device) -> None:
        self._terms, self._width = numbered(formula), width
        self._tables: dict[Formula, Tensor] = {}  # constants, and the columns of gathers
        for term in self._terms:
            if isinstance(term, Constant):
                value = torch.as_tensor(term.value, dtype=torch.float32, device=device)
                self._tables[term] = value.contiguous()
            elif isinstance(term, Input) and term.columns is not None:
                self._tables[term] = term.columns.to(device, torch.int64).contiguous()

    def __call__(self, inputs: Sequence[Tensor], positions: Tensor) -> Tensor:
        """`positions` matter only to a formula that has a Position, or no inputs."""
        shape = len(inputs[0] if inputs else positions), self._width
        values: dict[Formula, Tensor] = {}
        for term in self._terms:
            match term:
                case Input(columns=None):
                    y = inputs[term.index]
                case Input():
                    y = inputs[term.index].index_select(1, self._tables[term])
                case Constant():
                    y = self._tables[term]
                case Apply():
                    function = _FUNCTIONS.get(term.function) or getattr(torch, term.function)
                    y = function(*(values[each] for each in term.operands))
                case Reduce():
                    runs = values[term.operand].expand(shape).unflatten(1, (-1, term.group))
                    reduced = runs.sum(2, True) if term.function == "sum" else runs.amax(2, True)
                    y = reduced.expand_as(runs).flatten(1)
                case _:
                    y = positions[:, None].float()
            values[term] = y
        return y.expand(shape).contiguous()
