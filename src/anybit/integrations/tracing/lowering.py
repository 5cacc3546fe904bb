"""Turns a dataflow into a trace's steps. A step is written when its result is first needed."""

import json
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anybit.integrations.tracing import patterns
from anybit.integrations.tracing.dataflow import (
    AXES,
    Columns,
    Dataflow,
    Level,
    Node,
    UntraceableError,
    is_run,
)
from anybit.ir.step import MAX_HEAD_DIM
from anybit.models.tuning import ABSORBED

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_MIXERS = ("attention", "convolution", "delta_rule", "mamba2", "experts")
_OPAQUE = (*_MIXERS, "linear", "embed", "embed_positions", "choices", "picked", "argument")
_MLP = re.compile(r"mlp|moe|ffn|feed_forward|expert|router|\.fc|up_proj|down_proj")

Term = tuple[Any, ...]  # an operation's name, and then its terms and settings


class Ref(NamedTuple):
    """Some of the columns of a step's result. Results are numbered through all steps."""

    number: int
    offset: int
    width: int


class Lowering:
    def __init__(self, flow: Dataflow, logits: Columns) -> None:
        self.steps: list[dict[str, Any]] = []
        self.arrays: list[list[float]] = []
        self._flow, self._section = flow, "head"
        self._widths: list[int] = []  # of each result
        self._written: dict[str, list[Ref]] = {}  # by the step, so that none is written twice
        self._array_numbers: dict[tuple[str, bytes], int] = {}
        self._values: dict[tuple[int, int, int], Ref] = {}
        self._wholes: dict[Node, Ref] = {}
        self._readers = Counter(node for node, _ in flow.parts(logits))
        self._siblings: dict[object, list[Node]] = defaultdict(list)  # that read the same columns
        for node in reversed(flow.nodes):
            if self._readers[node]:
                self._readers.update(node.sources)
                if node.op in ("linear", "picked"):
                    self._siblings[node.op, _key(node.operand(0))].insert(0, node)
        for node in flow.nodes:  # in order, so that no recursion is deeper than a layer
            if self._readers[node] and node.op in _MIXERS:
                self._whole(node)
        self._copied(self._value(logits))

    def _value(self, columns: Columns) -> Ref:
        if (key := _key(columns)) not in self._values:
            node = self._flow.only(columns)
            if node and (node in self._wholes or node.op in _OPAQUE):
                ref = self._selected(self._whole(node), columns - node.start)
            else:
                ref = self._fused(columns) or (
                    self._elementwise(self._computed(node, columns, {}), len(columns))
                    if node
                    else self._joined(columns)
                )
                if node and node.is_whole(columns):
                    self._wholes[node] = ref
            self._values[key] = ref
        return self._values[key]

    def _whole(self, node: Node) -> Ref:
        if node not in self._wholes:
            is_opaque = node.op in _OPAQUE
            self._wholes[node] = self._opaque(node) if is_opaque else self._value(node.columns)
        return self._wholes[node]

    def _opaque(self, node: Node) -> Ref:
        settings, operands = dict(node.settings), [*map(node.operand, range(len(node.stored)))]
        match node.op:
            case "argument":
                return Ref(-1 - settings["index"], 0, node.width)
            case "linear":
                return self._linears(node)
            case "choices" | "picked":
                keys, scores = operands
                if node.op == "choices":  # which the step that picks the shares also gives
                    alike = self._siblings["picked", _key(keys)]
                    scores = next(
                        (n.operand(1) for n in alike[::-1] if n.settings == settings), keys
                    )
                pair = self._value(keys), self._value(scores)
                results = self._write("top_k", pair, [node.width] * 2, **settings)
                return results[node.op == "picked"]
            case "attention":
                return self._attention(node, *operands)
            case "experts":
                inputs = tuple(map(self._value, operands))
                settings["activation"] = self._expert_activation(settings["activation"])
                self._section = "mlp"
                return self._one(
                    "experts", (self._copied(inputs[0]), *inputs[1:]), node.width, **settings
                )
        settings = {name: self._setting(each) for name, each in settings.items()}
        return self._one(node.op, tuple(map(self._value, operands)), node.width, **settings)

    def _linears(self, node: Node) -> Ref:
        x = self._copied(self._value(columns := node.operand(0)))
        siblings = self._siblings["linear", _key(columns)]
        self._section = "mlp" if _MLP.search(node.settings["layer"]) else "attention"
        layers = [each.settings | {"rows": each.width} for each in siblings]
        results = self._write("linears", (x,), [each.width for each in siblings], layers=layers)
        self._wholes.update(zip(siblings, results, strict=True))
        return self._wholes[node]

    def _attention(self, node: Node, q: Columns, k: Columns, v: Columns) -> Ref:
        settings = {name: self._setting(each) for name, each in node.settings.items()}
        heads = len(q) // settings["head_dim"]
        found = patterns.find_latent(self._flow, k, v, heads, settings["head_dim"])
        width = len(found.latent) + len(found.shared_key) if found else 0
        if not found or width > MAX_HEAD_DIM or not found.layer.endswith(ABSORBED):
            return self._one(
                "attention", tuple(map(self._value, (q, k, v))), node.width, **settings
            )
        # The keys' matrix moves to the queries, and the values' to the output, so that the cache
        # holds only the latent vector, once for all heads.
        rank, own = len(found.latent), found.key_rows
        product = {"layer": found.layer, "heads": heads, "sides": [own, found.value_rows, rank]}
        plain, rotated = (
            self._value(each.reshape(-1)) for each in np.split(q.reshape(heads, -1), [own], 1)
        )
        absorbed = self._one("absorb_keys", (plain,), heads * rank, **product)
        order = np.split(np.arange(heads * width), [heads * rank])
        queries = self._selected(
            self._one("concat", (absorbed, rotated), heads * width),
            np.hstack([each.reshape(heads, -1) for each in order]).reshape(-1),
        )
        keys = self._one(
            "concat", (self._value(found.latent), self._value(found.shared_key)), width
        )
        inputs = queries, keys, keys._replace(width=rank)
        mixed = self._one("attention", inputs, heads * rank, **settings | {"head_dim": width})
        return self._one("absorb_values", (mixed,), node.width, **product)

    def _expert_activation(self, columns: Columns) -> Any:
        count = len(self.steps)
        term = self._term(columns, {})
        terms, inputs = _flattened(term)
        is_plain = all(
            name not in ("vector", "literal", "position", "group_sum", "group_max")
            and (name != "input" or rest[1] is None)
            for name, *rest in terms
        )
        if not is_plain or len(self.steps) > count or any(each.number >= 0 for each in inputs):
            raise UntraceableError("its experts have an activation that the engine lacks")
        match term:
            case ("mul", (kind, ("input", (-1, _, _), _)), ("input", (-2, _, _), _)) if (
                kind in _ACTIVATIONS
            ):
                return kind
        return [["input", -1 - inputs[t[1]].number, None] if t[0] == "input" else t for t in terms]

    def _fused(self, columns: Columns) -> Ref | None:
        """As one of the operations that have a kernel of their own."""
        if self._flow.level(columns) < Level.TOKENS:
            return None
        if norm := patterns.find_norm(self._flow, columns):
            weight: Term = ("constant", 1.0)
            for index, gain in enumerate(norm.gains):
                weight = ("mul", weight, self._term(gain, {})) if index else self._term(gain, {})
            zeros = _constant(("constant", 0.0), norm.group) if norm.is_centred else None
            return self._one(
                "norm",
                (self._value(norm.x),),
                len(columns),
                weight=_constant(weight, norm.group),
                bias=zeros if norm.bias is None else self._setting(norm.bias),
                epsilon=norm.epsilon,
            )
        if rope := patterns.find_rope(self._flow, columns):
            return self._one(
                "rope",
                (self._value(rope.x), self._angles(rope.angles)),
                len(columns),
                head_dim=rope.head_dim,
                first=rope.first,
                interleaved=rope.is_interleaved,
            )
        return None

    def _angles(self, waves: patterns.Waves) -> Ref:
        is_plain = (waves.axes == AXES).all()
        if not is_plain and (waves.axes == AXES).any():
            raise UntraceableError("it mixes positions with and without axes")
        return self._one(
            "angles",
            (),
            2 * len(waves.frequencies),
            frequencies=self._array(waves.frequencies),
            factor=waves.factor,
            axes=None if is_plain else self._array(waves.axes),
        )

    def _joined(self, columns: Columns) -> Ref:
        parts = self._flow.parts(columns)
        inputs = tuple(self._value(columns[own]) for _, own in parts)
        order = np.concatenate([np.flatnonzero(own) for _, own in parts]).argsort()
        return self._selected(self._one("concat", inputs, len(columns)), order)

    def _term(self, columns: Columns, known: dict[object, Term]) -> Term:
        if (key := _key(columns)) not in known:
            node = self._flow.only(columns)
            is_residual = (
                node is not None
                and node.op == "add"
                and self._readers[node] > 1
                and all(each.level == Level.TOKENS for each in node.sources)
            )
            if node and (node in self._wholes or node.op in _OPAQUE or is_residual):
                known[key] = self._input(self._whole(node), columns - node.start)
            elif ref := self._values.get(key) or self._fused(columns):
                known[key] = "input", ref, None
            elif node:
                known[key] = self._computed(node, columns, known)
            else:
                known[key] = "input", self._value(columns), None
        return known[key]

    def _computed(self, node: Node, columns: Columns, known: dict[object, Term]) -> Term:
        flow, own = self._flow, columns - node.start
        match node.op:
            case "literal":
                if (scalar := flow.scalar(columns)) is not None:
                    return "constant", scalar
                return "literal", self._array(node.settings["values"][own])
            case "vector":
                picks = None if node.is_whole(columns) else self._array(own)
                return "vector", node.settings["name"], tuple(node.settings["shape"]), picks
            case "position" if (own == AXES).all():
                return ("position",)
            case "cos" | "sin" if waves := patterns.find_waves(flow, columns):
                return self._input(
                    self._angles(waves), np.arange(len(own)) + len(own) * waves.is_sine
                )
            case "position" | "tokens" | "mask" | "cos" | "sin":
                raise UntraceableError(f"it computes with {node.op} in a way that the engine lacks")
            case "group_sum" | "group_max":
                if (groups := flow.group_of(columns, node.op)) is None:
                    return self._input(self._whole(node), own)
                return node.op, self._term(groups.reshape(-1), known), groups.shape[1]
        operands = (node.operand(index, columns) for index in range(len(node.stored)))
        return node.op, *(self._term(each, known) for each in operands)

    def _input(self, ref: Ref, columns: Columns) -> Term:
        if is_run(columns):
            return "input", Ref(ref.number, ref.offset + int(columns[0]), len(columns)), None
        return "input", ref, self._array(columns)

    def _selected(self, ref: Ref, columns: Columns) -> Ref:
        term = self._input(ref, columns)
        return term[1] if term[2] is None else self._elementwise(term, len(columns))

    def _copied(self, ref: Ref) -> Ref:
        """For those who cannot read a view."""
        is_whole = ref.width == self._widths[ref.number]
        return ref if is_whole else self._elementwise(("input", ref, None), ref.width)

    def _elementwise(self, term: Term, width: int) -> Ref:
        match term:
            case ("add", ("input", a, None), ("input", b, None)):
                return self._one("add", (a, b), width)
            case (kind, ("input", x, None)) if kind in _ACTIVATIONS:
                return self._one("activate", (x,), width, kind=kind)
            case ("mul", (kind, ("input", x, None)), ("input", times, None)) | (
                "mul",
                ("input", times, None),
                (kind, ("input", x, None)),
            ) if kind in _ACTIVATIONS:
                return self._one("activate", (x, times), width, kind=kind)
            case (
                "mul",
                ("tanh", ("div", ("input", x, None), ("constant", cap))),
                ("constant", same),
            ) if cap == same:
                return self._one("soft_cap", (x,), width, cap=cap)
        terms, inputs = _flattened(term)
        return self._one("elementwise", tuple(inputs), width, terms=terms, width=width)

    def _setting(self, value: Any) -> Any:
        is_columns = isinstance(value, np.ndarray)
        return _constant(self._term(value, {}), len(value)) if is_columns else value

    def _array(self, values: NDArray[Any]) -> int:
        number = self._array_numbers.setdefault(
            (values.dtype.str, values.tobytes()), len(self.arrays)
        )
        if number == len(self.arrays):
            self.arrays.append(values.tolist())
        return number

    def _one(self, op: str, inputs: tuple[Ref, ...], size: int, /, **settings: Any) -> Ref:
        return self._write(op, inputs, [size], **settings)[0]

    def _write(
        self, op: str, inputs: tuple[Ref, ...], widths: list[int], /, **settings: Any
    ) -> list[Ref]:
        if any(each.number < 0 for each in inputs):
            raise UntraceableError("its experts have an activation that the engine lacks")
        reads = [each[:1] if each.width == self._widths[each.number] else each for each in inputs]
        step = {"op": op, "inputs": reads, "settings": settings}
        if (key := json.dumps(step)) not in self._written:
            self._written[key] = [
                Ref(at, 0, each) for at, each in enumerate(widths, len(self._widths))
            ]
            self._widths += widths
            self.steps.append(step | {"section": self._section})
        return self._written[key]


def _key(columns: Columns) -> tuple[int, int, int]:
    return int(columns[0]), len(columns), hash(columns.tobytes())


def _constant(term: Term, width: int) -> dict[str, Any]:
    terms, inputs = _flattened(term)
    if inputs:
        raise UntraceableError("it joins weights in a way that the engine lacks")
    return {"terms": terms, "width": width}


def _flattened(root: Term) -> tuple[list[list[Any]], list[Ref]]:
    """Terms that name earlier ones by their places, and the inputs that they read."""
    terms: list[list[Any]] = []
    inputs: dict[Ref, int] = {}
    places: dict[int, int] = {}

    def place(term: Term) -> int:
        if id(term) not in places:
            name, *rest = term
            if name == "input":
                rest[0] = inputs.setdefault(rest[0], len(inputs))
            elif name != "vector":
                rest = [place(each) if isinstance(each, tuple) else each for each in rest]
            places[id(term)] = len(terms)
            terms.append([name, *rest])
        return places[id(term)]

    place(root)
    return terms, list(inputs)
