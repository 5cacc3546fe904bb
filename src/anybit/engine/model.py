"""A model's folder and its adapters, loaded as graphs."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from anybit.backends.cpu.memory import release_freed_memory
from anybit.backends.divided import DividedProgram
from anybit.backends.placement import Placement, Precision, place
from anybit.checkpoint.adapter import Adapter, has_terms, holds_adapter
from anybit.checkpoint.adapter_base import check_base
from anybit.checkpoint.config import quantization_entry, read_json
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.checkpoint.unused import report_unused
from anybit.engine.adapted_programs import AdaptedPrograms, Slot
from anybit.engine.config import EngineConfig
from anybit.engine.offload import CacheSizes, Demand, Plan, Planner
from anybit.engine.parallel.ranks import Ranks
from anybit.errors import InputError
from anybit.ir import ops
from anybit.ir.division import Division
from anybit.ir.graph import Graph
from anybit.ir.step import Capacity, GraphRunnable
from anybit.ir.values import Value
from anybit.models import ARCHITECTURES, Architecture, read_architecture
from anybit.models.offload import DividedWeights, SizedWeights
from anybit.models.partition import Partition
from anybit.models.sources import ModelTensors
from anybit.models.traced import Trace
from anybit.models.tuning import Tuning
from anybit.models.weights import Mapped, Weights
from anybit.store.verified import verify_once

Stack = tuple[Tuning, ...]  # adapters, each applied to the result of the one before


class Model:
    """Adapters are numbered from 1. Number 0 is none, or the `default_adapter` that named this
    model as its base. One that lies beside the weights is part of the model, and beneath all."""

    def __init__(
        self,
        folder: Path,
        device: Placement | str | None = None,
        adapters: Iterable[str | os.PathLike[str]] = (),
        ranks: Ranks | None = None,
        demand: Demand | None = None,
        mapped: Mapped | None = None,
        default_adapter: Path | None = None,
        architecture: Architecture | Trace | None = None,
    ) -> None:
        """Without an `architecture`, it is the one that we wrote for the config's type. With a
        `demand`, a part of the model may stay on the CPU."""
        architecture = architecture or read_architecture(read_json(folder / "config.json"))
        trace = architecture if isinstance(architecture, Trace) else None
        partition = ranks.partition if ranks else Partition()
        check_split(architecture, partition.parts, partition.stages)
        self.adapters = [None if at is None else Adapter(at) for at in (default_adapter, *adapters)]
        own, stacks = _stacks(folder, self.adapters, architecture.vocabulary)
        for adapter in filter(None, self.adapters[1:]):
            check_base(adapter, folder)
        entry, files = quantization_entry(folder), TensorFiles(weight_files(folder))
        verify_once(weight_files(folder))
        keys = files.quantized_keys(entry.get("quantized_tensors")) if entry else []
        if isinstance(device, Placement):  # another model's, whose formats may differ
            self.placement = replace(device, formats=cache(files.formats))
        else:
            self.placement = place(device, files.formats)
        renamed = trace.keys if trace else {}

        def tensors_on(placement: Placement, may_map: bool) -> ModelTensors:
            matrices = mapped.matrices if mapped else {}
            if keys and may_map and placement.backends == ["cpu"]:
                from anybit.engine.packed import mapped_matrices  # which needs the extension

                matrices = mapped_matrices(folder, files, keys)
            return ModelTensors(files, placement, matrices, renamed)

        self._is_quantized = bool(entry)
        self._activations = entry.get("activations") if entry else None
        tensors = tensors_on(self.placement, may_map=not (mapped or ranks))
        plan = None if mapped or not demand else self._plan(demand, architecture, files, renamed)
        self.plan = plan
        self.placements = [self.placement, plan.cpu] if plan else [self.placement]
        # A packed copy has every matrix, which is a waste for a few layers.
        cpu_tensors = tensors_on(plan.cpu, may_map=plan.cpu_share > 0.5) if plan else None
        groups, self._slots = _grouped(own, stacks, architecture.vocabulary, has_terms(files))
        self._graphs: list[Graph] = []
        self._divisions: list[Division] = []
        held: dict[object, int] = {}
        cpu_held: dict[object, int] = {}
        after_layer = mapped.after_layer if mapped else None
        for common, choices in groups.items():
            if plan and cpu_tensors:
                divided = DividedWeights(tensors, cpu_tensors, plan.on_cpu, common, choices)
                self._graphs.append(_graph(architecture, divided))
                self._divisions.append(Division(self._graphs[-1], divided.is_on_cpu))
                held, cpu_held = held | divided.held, cpu_held | divided.cpu.held
                tensors.unread &= cpu_tensors.unread
            else:
                weights = Weights(tensors, partition, common, choices)
                self._graphs.append(_graph(architecture, weights, ranks, after_layer))
                held |= weights.held
        is_elsewhere = partial(
            _is_elsewhere, partition, 0 if isinstance(architecture, Trace) else architecture.layers
        )
        for tuning in dict.fromkeys(each for stack in stacks for each in stack):
            tuning.tensors.check_all_read(is_elsewhere)
        unused = trace.unknown_keys if trace else tensors.unread
        report_unused(folder, [key for key in unused if not is_elsewhere(key)])
        self.vocabularies = [_vocabulary(each, architecture.vocabulary) for each in stacks]
        self.vocabulary = self.vocabularies[0]
        self._read_as = dict(trace.read_as) if trace else {}
        self.is_traced = trace is not None
        self.short_context = architecture.short_context
        self.context = architecture.context
        self.offloaded_bytes = sum(cpu_held.values())
        self.weight_bytes = sum(held.values()) + self.offloaded_bytes
        release_freed_memory()

    @property
    def graph(self) -> Graph:
        """The first adapter's. All have the same caches and states."""
        return self._graphs[0]

    @property
    def sides(self) -> list[tuple[Placement, Graph]]:
        """What runs on the device, and then what runs on the CPU, if a part does."""
        if not self._divisions:
            return [(self.placement, self.graph)]
        return list(zip(self.placements, map(self._divisions[0].side, (False, True)), strict=True))

    def _precision(self, config: EngineConfig) -> Precision:
        exact = (config.activations or self._activations) == "float"
        return Precision(config.kv_cache_dtype, exact, self._is_quantized and not exact)

    def _plan(
        self,
        demand: Demand,
        architecture: Architecture | Trace,
        files: TensorFiles,
        renamed: Mapping[str, str],
    ) -> Plan | None:
        if not demand.may_offload(device := self.placement):
            return None
        sized = SizedWeights(files, renamed, device.device)
        graph, precision = _graph(architecture, sized), self._precision(demand.config)
        return Planner(graph, sized, architecture.context, device, demand, precision).plan()

    def cache_sizes(self, config: EngineConfig, draft: "Model | None" = None) -> list[CacheSizes]:
        """On each side."""
        draft_page = draft.page_bytes(config) if draft else 0
        return CacheSizes.of_sides(self.sides, self._precision(config), draft_page)

    def page_bytes(self, config: EngineConfig) -> int:
        return sum(each.page + each.window_page for each in self.cache_sizes(config))

    def capture(self, config: EngineConfig, capacity: Capacity) -> GraphRunnable:
        make: Callable[..., GraphRunnable] = self.placement.capture
        if self._divisions:
            make = partial(DividedProgram, self.placements)
        precision = self._precision(config)
        first, *others = self._divisions or self._graphs
        programs = [make(first, capacity, precision)]
        programs += [make(each, capacity, precision, caches_of=programs[0]) for each in others]
        if not self._read_as and all(
            slot == (0, number) for number, slot in enumerate(self._slots)
        ):
            return programs[0]
        return AdaptedPrograms(programs, self._slots, self._read_as)


def bytes_per_token(graph: Graph) -> int:
    """Of the weights that one token multiplies by."""
    total = 0
    for node in graph.nodes:
        if isinstance(node.op, ops.Linears):
            total += sum(each.data.nbytes for each in node.op.weights)
        elif isinstance(node.op, ops.Experts):
            chosen = node.op.experts[: node.inputs[1].width]
            total += sum(each.data.nbytes for expert in chosen for each in expert.matrices)
    return total


def check_split(architecture: Architecture | Trace, parts: int, stages: int) -> None:
    if isinstance(architecture, Trace):
        if parts * stages > 1:
            raise InputError(
                "A traced model cannot be split: set tensor_parallel and pipeline_parallel to 1. "
                f"These types can: {', '.join(ARCHITECTURES)}."
            )
        return
    for name, asked, counts in (
        ("tensor_parallel", parts, architecture.indivisibles),
        ("pipeline_parallel", stages, {"layers": architecture.layers}),
    ):
        if (most := math.gcd(*counts.values())) % asked:
            things = " and ".join(f"{count} {thing}" for thing, count in counts.items())
            choices = ", ".join(str(each) for each in range(1, most + 1) if most % each == 0)
            raise InputError(
                f"{name} is {asked}, which does not divide this model's {things}. "
                f"Use one of: {choices}."
            )


def _stacks(
    folder: Path, adapters: Sequence[Adapter | None], vocabulary: int
) -> tuple[Stack, list[Stack]]:
    """The folder's own, and what runs for each adapter's number."""

    def stacked(below: Stack, adapter: Adapter) -> Stack:
        return *below, Tuning(adapter, adapter.vocabulary(folder, _vocabulary(below, vocabulary)))

    own = stacked((), Adapter(folder)) if holds_adapter(folder) else ()
    stacks = []
    for adapter in adapters:
        if adapter is None or (own and adapter.is_copy_of(folder)):  # never applied twice
            stacks.append(own)
        else:
            stacks.append(stacked(own, adapter))
    return own, stacks


def _vocabulary(stack: Stack, stored: int) -> int:
    return stack[-1].vocabulary if stack else stored


def _grouped(
    own: Stack, stacks: Sequence[Stack], vocabulary: int, is_merged: bool
) -> tuple[dict[Stack, list[Tuning | None]], list[Slot]]:
    """The common adapters of each graph with its choices, and where each stack runs.

    A model that `is_merged` has updates of its own, which even no adapter must choose.
    """
    groups: dict[Stack, list[Tuning | None]] = {}
    slots = []
    for stack in stacks:
        is_choice = (
            stack is not own
            and stack[-1].only_updates_products
            and stack[-1].vocabulary == _vocabulary(own, vocabulary)
        )
        common = own if is_choice else stack
        choices = groups.setdefault(common, [])
        if has_updates := bool(stack or is_merged):
            choices.append(stack[-1] if is_choice else None)
        slots.append(Slot(list(groups).index(common), len(choices) if has_updates else 0))
    return groups, slots


def _graph(
    architecture: Architecture | Trace,
    w: Weights,
    ranks: Ranks | None = None,
    after_layer: Callable[[int], object] | None = None,
) -> Graph:
    """Stages form a ring, so that the head is with the embedding, which it may be tied to, and
    with the rank that samples."""
    if isinstance(architecture, Trace):
        return architecture.write(Graph(), w, after_layer)
    g, partition, hidden = Graph(peers=ranks), w.partition, architecture.hidden
    if ranks and partition.stage:
        x = g.exchange(ranks.receive, Value(hidden))
    else:
        x = architecture.embed(g, w)
    for layer in partition.layers(architecture.layers):
        x = architecture.layer(g, w, x, layer)
        if after_layer:
            g.exchange(lambda output, layer=layer: after_layer(layer), Value(1))
    if partition.stage == partition.stages - 1:
        x = g.select_outputs(x)
    if ranks and partition.stages > 1:
        g.exchange(ranks.send, Value(1, x.per_output), x)
        if partition.stage:
            return g
        x = g.exchange(ranks.receive, Value(hidden, per_output=True))
    g.hidden_states = architecture.last_norm(g, w, x)
    architecture.head(g, w, g.hidden_states)
    return g


def _is_elsewhere(partition: Partition, layers: int, name: str) -> bool:
    """The first stage answers for whatever is in no layer."""
    number = re.search(r"\.([0-9]{1,9})\.", f"{name}.")
    if number and int(number[1]) < layers:
        return int(number[1]) not in partition.layers(layers)
    return partition.stage > 0
