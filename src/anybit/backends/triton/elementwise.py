"""A Formula as one kernel, whose source is written from its terms."""

import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.torch.formula import TorchFormula
from anybit.backends.triton import overlap, rowwise
from anybit.backends.triton.launch import launch, power_of_two
from anybit.ir.formula import Apply, Constant, Formula, Input, Reduce

LONGEST_GROUP = 4096  # several terms of a reduction's group are held in registers at once
_COLS = 1024  # for each program, unless a reduction spans more
_FUNCTIONS = {
    **{kind: f'activated({{}}, "{kind}")' for kind in ("silu", "gelu", "gelu_tanh", "relu")},
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "sqrt", "rsqrt", "exp", "log")},
    "neg": "-{}",
    "tanh": "tanh({})",
    "sigmoid": "tl.sigmoid({})",
    "softplus": "softplus({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "gt": "tl.where({} > {}, 1.0, 0.0)",
    "eq": "tl.where({} == {}, 1.0, 0.0)",
    "where": "tl.where({} != 0, {}, {})",
}
_NEUTRAL = {"sum": "0.0", "max": '-float("inf")'}
# A program takes G groups of one token's columns, each padded to C.
_SOURCE = """\
def _evaluate({}, WIDTH: tl.constexpr, GROUP: tl.constexpr, G: tl.constexpr, C: tl.constexpr):
    overlap.wait()
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, C)[None, :]
    cols = (tl.program_id(1) * G + tl.arange(0, G)[:, None]) * GROUP + within
    present, zeros = (within < GROUP) & (cols < WIDTH), tl.zeros((G, C), tl.float32)
    {}
    tl.store(y + token * WIDTH + cols, t{}, present)
"""


@triton.jit
def _tanh(x):
    square = x * x
    small = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.03, small, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _softplus(x):
    u = tl.exp(-tl.abs(x))
    small = u * (1 - u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u * (1 / 5)))))
    return tl.where(x < 0, 0.0, x) + tl.where(u < 0.06, small, tl.log(1 + u))


@cache
def _kernel(source: str) -> Any:
    """Triton finds a function's source as tracebacks do."""
    name = f"<anybit formula {_kernel.cache_info().misses}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"__name__": __name__, "tl": tl, "overlap": overlap, "activated": rowwise.activated}
    scope |= {"tanh": _tanh, "softplus": _softplus}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["_evaluate"])


class TritonFormula(TorchFormula):
    """Constants are arguments, so layers that differ only in them share a kernel. Torch takes a
    formula whose reductions differ in their groups, or outgrow the registers."""

    def __init__(self, formula: Formula, width: int, device: torch.device) -> None:
        super().__init__(formula, width, device)
        groups = {each.group for each in self._terms if isinstance(each, Reduce)}
        self._group = max(groups, default=min(power_of_two(width), _COLS))
        self._fits = len(groups) <= 1 and self._group <= LONGEST_GROUP
        self._used = sorted({each.index for each in self._terms if isinstance(each, Input)})
        names = [f"x{index}, stride{index}" for index in self._used]
        names += [f"table{self._terms[each]}" for each in self._tables]
        lines = [f"t{number} = {self._expression(term)}" for term, number in self._terms.items()]
        arguments = ", ".join(["y", "positions", *names])
        self._kernel = _kernel(_SOURCE.format(arguments, "\n    ".join(lines), len(lines) - 1))

    def __call__(self, inputs: Sequence[Tensor], positions: Tensor) -> Tensor:
        if not self._fits:
            return super().__call__(inputs, positions)
        count, runs = len(inputs[0] if inputs else positions), -(-self._width // self._group)
        y = positions.new_empty(count, self._width, dtype=torch.float32)
        padded = power_of_two(self._group)
        together = min(power_of_two(runs), max(1, _COLS // padded))
        launch(
            self._kernel,
            (count, -(-runs // together)),
            *(y, positions),
            *(each for index in self._used for each in (inputs[index], inputs[index].stride(0))),
            *(*self._tables.values(), self._width, self._group, together, padded),
            num_warps=min(max(together * padded // 256, 1), 16),
            early=True,
        )
        return y

    def _expression(self, term: Formula) -> str:
        table = f"table{self._terms[term]}"
        match term:
            case Input(index=index):
                cols = "cols" if term.columns is None else f"tl.load({table} + cols, present, 0)"
                return f"tl.load(x{index} + token * stride{index} + {cols}, present, 1.0)"
            case Constant(value=Tensor()):
                return f"tl.load({table} + cols, present, 1.0)"
            case Constant():
                return f"zeros + tl.load({table})"
            case Apply(function="floor", operands=(Apply(function="div") as quotient,)):
                # A GPU's usual division is approximate, and may fall short of a whole number.
                a, b = (self._terms[each] for each in quotient.operands)
                return f"tl.floor(tl.div_rn(t{a}, t{b}))"
            case Apply():
                operands = (f"t{self._terms[each]}" for each in term.operands)
                return _FUNCTIONS[term.function].format(*operands)
            case Reduce(function=function):
                own = f"tl.where(present, t{self._terms[term.operand]}, {_NEUTRAL[function]})"
                return f"zeros + tl.{function}({own}, 1, keep_dims=True)"
        return "zeros + tl.load(positions + token).to(tl.float32)"
