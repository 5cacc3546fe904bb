"""A trace: a model as a list of steps that name their weights, which is written into a Graph.

A step's `inputs` are earlier results, as [number] or [number, offset, width]. A formula is a list
of terms, each of which names earlier ones by their places. Lists of numbers are in `arrays`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor

from anybit.backends.torch.formula import TorchFormula
from anybit.ir import formula
from anybit.ir.graph import Graph
from anybit.ir.ops import Expert
from anybit.ir.values import Matrix, Table, Value
from anybit.models.experts import ExpertLayout
from anybit.models.rope import Rope

_CPU = torch.device("cpu")


class NamedWeights(Protocol):
    """As `Weights` gives them. A trace is checked on others."""

    def vector(self, name: str, *shape: int) -> Tensor: ...

    def matrix(self, layer: str, rows: int, cols: int, bias: bool, transposed: bool) -> Matrix: ...

    def embedding(self, layer: str, rows: int, cols: int, tied: bool, head: str) -> Table: ...

    def positions(self, layer: str, rows: int, cols: int, first: int) -> Table: ...

    def head(
        self, embedding_layer: str, rows: int, cols: int, tied: bool, layer: str, bias: bool
    ) -> Matrix: ...

    def experts(self, name: str, layout: ExpertLayout, hidden: int) -> list[Expert]: ...

    def rearranged(
        self, layer: str, rows: int, cols: int, arrange: Callable[[Tensor], Tensor]
    ) -> Matrix: ...


@dataclass(frozen=True, kw_only=True)
class Trace:
    vocabulary: int
    context: int
    short_context: int | None  # past it, LongRoPE turns all of a sequence by other angles
    steps: list[dict[str, Any]]
    arrays: list[list[float]]
    tail: int  # the first step that only tokens with logits need
    hidden_states: int  # the step that gives them
    embedding: str
    head: str
    tied: bool
    read_as: list[tuple[int, int]]  # a token id, and the one that the model reads in its place
    keys: dict[str, str]  # the checkpoint's key for each weight that the module names otherwise
    unknown_keys: list[str]  # that the module has no place for

    def write(
        self, g: Graph, w: NamedWeights, after_layer: Callable[[int], object] | None = None
    ) -> Graph:
        """`after_layer` is called in each step with the number of each layer that has run."""
        writer, results, layer = _Writer(self, g, w), list[Value](), None
        for index, step in enumerate(self.steps):
            if after_layer and (index == self.tail or _layer_number(step) not in (None, layer)):
                if layer is not None:
                    g.exchange(lambda output, layer=layer: after_layer(layer), Value(1))
                layer = _layer_number(step)
            inputs = [_view(results[number], *part) for number, *part in step["inputs"]]
            g.section = step["section"] if index < self.tail else "head"
            if index == self.tail:
                inputs = [g.select_outputs(*inputs)]
            results += writer.step(step["op"], inputs, step["settings"])
            if index == self.hidden_states:
                g.hidden_states = results[-1]
        return g


def _layer_number(step: dict[str, Any]) -> int | None:
    """Of a product in the model's list of layers."""
    name = step["settings"]["layers"][0]["layer"] if step["op"] == "linears" else ""
    return next((int(each) for each in name.split(".") if each.isdigit()), None)


def _view(x: Value, offset: int = 0, width: int | None = None) -> Value:
    return x if width is None else Value(width, x.per_output, x, offset)


@dataclass(frozen=True)
class _Absorbed:
    """Each head has its keys' rows and then its values'. Queries go through the keys' backwards."""

    is_for_keys: bool
    key_rows: int
    heads: int

    def __call__(self, weight: Tensor) -> Tensor:
        by_head: Tensor = weight.unflatten(0, (self.heads, -1))
        keys, values = by_head[:, : self.key_rows], by_head[:, self.key_rows :]
        return (keys.mT if self.is_for_keys else values).flatten(0, 1)


class _Writer:
    def __init__(self, trace: Trace, g: Graph, w: NamedWeights) -> None:
        self._trace, self._g, self._w = trace, g, w
        self._array = cache(
            lambda at, dtype: torch.tensor(trace.arrays[at], dtype=dtype, device=_CPU)
        )
        self._numbers = count()  # for caches and states, which all adapters' graphs name alike
        self._caches: dict[object, tuple[str, Value, Value]] = {}

    def step(self, op: str, inputs: list[Value], s: dict[str, Any]) -> Sequence[Value]:
        if op == "linears":
            return self._g.linears(
                inputs[0], *(self._matrix(inputs[0].width, **each) for each in s["layers"])
            )
        if op == "top_k":
            return self._g.top_k(inputs[0], inputs[1], s["k"], s["group"])
        return [self._rowwise(op, inputs, s) or self._layer(op, inputs, s)]

    def _rowwise(self, op: str, inputs: list[Value], s: dict[str, Any]) -> Value | None:
        g = self._g
        match op, inputs:
            case "add", [a, b]:
                return g.add(a, b)
            case "activate", _:
                return g.activate(s["kind"], *inputs)
            case "soft_cap", [x]:
                return g.soft_cap(x, s["cap"])
            case "concat", _:
                return g.concat(*inputs)
            case "elementwise", _:  # whose inputs an adapter's vocabulary may have widened
                width = None if inputs else s["width"]
                return g.elementwise(self._formula(s["terms"]), *inputs, width=width)
            case "norm", [x]:
                return g.norm(
                    x, self._constant(s["weight"]), s["epsilon"], self._optional(s["bias"])
                )
            case "angles", _:
                frequencies = self._array(s["frequencies"], torch.float32)
                if "long_frequencies" in s:
                    long = self._array(s["long_frequencies"], torch.float32)
                    return Rope(frequencies, s["factor"], long_frequencies=long).angles(g)
                axes = None if s["axes"] is None else self._array(s["axes"], torch.int64)
                return g.angles(frequencies, s["factor"], axes)
            case "rope", [x, angles]:
                return g.rope(x, angles, s["head_dim"], s["first"], s["interleaved"])
        return None

    def _layer(self, op: str, inputs: list[Value], s: dict[str, Any]) -> Value:
        g, w, trace, name = self._g, self._w, self._trace, f"{op} {next(self._numbers)}"
        match op, inputs:
            case "embed", _:
                is_input = s["layer"] == trace.embedding
                table = (
                    w.embedding(
                        s["layer"], s["rows"], s["cols"], trace.tied and is_input, trace.head
                    )
                    if s["rows"] == trace.vocabulary
                    else w.positions(s["layer"], s["rows"], s["cols"], 0)
                )
                return g.embed(table, s["scale"], is_input)
            case "embed_positions", _:
                return g.embed_positions(w.positions(s["layer"], s["rows"], s["cols"], s["first"]))
            case "attention", [q, k, v]:
                places = tuple((each.whole or each, each.offset, each.width) for each in (k, v))
                shared, k, v = self._caches.setdefault((places, s["window"]), (name, k, v))
                options: dict[str, Any] = s | {"sinks": self._optional(s["sinks"])}
                return g.attention(shared, q, k, v, **options)
            case "absorb_keys" | "absorb_values", [x]:
                keys, values, rank = s["sides"]
                arrange = _Absorbed(op == "absorb_keys", keys, s["heads"])
                rows = s["heads"] * (keys + values)
                return g.head_linears(x, w.rearranged(s["layer"], rows, rank, arrange))
            case "experts", [x, choices, shares]:
                experts = w.experts(s["layer"], ExpertLayout(**s["layout"]), x.width)
                kind = s["activation"]
                return g.experts(
                    x,
                    choices,
                    shares,
                    experts,
                    self._formula(kind) if isinstance(kind, list) else kind,
                )
            case "convolution", [x]:
                weight = self._constant(s["weight"]).view(x.width, -1)
                return g.convolution(name, x, weight, self._optional(s["bias"]), s["silu"])
            case "delta_rule", [q, k, v, log_decay, beta]:
                return g.delta_rule(name, q, k, v, log_decay, beta, s["key_dim"])
            case "mamba2", [x, dt, b, c]:
                a, d = self._constant(s["a"]), self._constant(s["d"])
                return g.mamba2(name, x, dt, b, c, a, d, s["state_size"])
        raise ValueError(f"a trace has the unknown step {op!r}")

    def _matrix(self, cols: int, layer: str, rows: int, bias: bool, transposed: bool) -> Matrix:
        trace = self._trace
        if layer == trace.head:
            return self._w.head(trace.embedding, rows, cols, trace.tied, layer, bias)
        return self._w.matrix(layer, rows, cols, bias, transposed)

    def _optional(self, constant: dict[str, Any] | None) -> Tensor | None:
        return None if constant is None else self._constant(constant)

    def _constant(self, constant: dict[str, Any]) -> Tensor:
        return _evaluated(self._formula(constant["terms"]), constant["width"])

    def _formula(self, terms: list[list[Any]]) -> formula.Formula:
        """What depends only on weights is computed here, once."""
        made: list[formula.Formula] = []
        for name, *rest in terms:
            term = self._term(name, rest, made)
            operands = formula.operands_of(term)
            is_constant = operands and all(isinstance(each, formula.Constant) for each in operands)
            if is_constant and (width := formula.width_of(term, [])):
                term = formula.Constant(_evaluated(term, width))
            made.append(term)
        return made[-1]

    def _term(self, name: Any, rest: list[Any], made: list[formula.Formula]) -> formula.Formula:
        match name, rest:
            case "input", [index, picks]:
                return formula.Input(
                    index, None if picks is None else self._array(picks, torch.int64)
                )
            case "constant", [value]:
                return formula.Constant(value)
            case "literal", [values]:
                return formula.Constant(self._array(values, torch.float32))
            case "vector", [key, shape, picks]:
                vector = self._w.vector(key, *shape).flatten()
                if len(vector) == 1:
                    return formula.Constant(vector.item())
                return formula.Constant(
                    vector if picks is None else vector[self._array(picks, torch.int64)]
                )
            case "position", _:
                return formula.Position()
            case "group_sum" | "group_max", [operand, group]:
                return formula.Reduce("sum" if name == "group_sum" else "max", made[operand], group)
        return formula.Apply(name, tuple(made[each] for each in rest))


def _evaluated(constant: formula.Formula, width: int) -> Tensor:
    return TorchFormula(constant, width, _CPU)([], torch.zeros(1, device=_CPU))[0]
