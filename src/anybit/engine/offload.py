"""Chooses how much of a model stays on the CPU: what the config says, or as little as must."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from anybit.backends.placement import Placement, Precision
from anybit.engine.config import EngineConfig, Offload
from anybit.errors import InputError
from anybit.ir.division import Division
from anybit.ir.graph import Graph
from anybit.ir.step import PAGE_TOKENS
from anybit.ir.values import Matrix
from anybit.models.offload import OnCpu, SizedWeights, layer_number

# Tokens of cache, unless the config says. A short context is better than slow offloading.
_WHOLE_CONTEXT = 1024
_OFFLOADED_CONTEXT = 4096
_WORKING_BYTES = 2**29  # for a step's values, captured graphs and the vendor's libraries


class Demand(NamedTuple):
    """What a device must hold besides a model's own weights."""

    config: EngineConfig
    adapter_bytes: int = 0
    # Loads any draft onto the device, and returns the size of its pages.
    load_draft: Callable[[Placement], int] = lambda placement: 0

    def may_offload(self, placement: Placement) -> bool:
        if self.config.offload is None:
            return self.config.world_size == 1 and placement.has_own_memory
        return self.config.asks_to_offload and not placement.is_cpu


class Plan(NamedTuple):
    """For a model that has a part on the CPU."""

    offload: Offload
    description: str
    cpu: Placement
    on_cpu: OnCpu
    cpu_share: float  # of the weights
    tower_room: int  # the device's bytes that are freed for a tower, which the cache must not take


class CacheSizes(NamedTuple):
    """In bytes."""

    page: int
    window_page: int
    state: int

    @classmethod
    def of_sides(
        cls, sides: Iterable[tuple[Placement, Graph]], precision: Precision, draft_page: int
    ) -> list["CacheSizes"]:
        """The first is the device's, which also holds all of a draft's pages."""
        found: list[CacheSizes] = []
        for placement, graph in sides:
            pages = [0 if found else draft_page, 0]
            for each in graph.caches:
                pages[bool(each.window)] += placement.page_bytes(each, precision)
            found.append(cls(pages[0], pages[1], sum(4 * each.size for each in graph.states)))
        return found

    @classmethod
    def total(cls, sides: Sequence["CacheSizes"]) -> "CacheSizes":
        return cls(*map(sum, zip(*sides, strict=True)))

    def share(self, total: "CacheSizes") -> float:
        """The most that this side holds of any mix of pages and states."""
        return max((own / of for own, of in zip(self, total, strict=True) if of), default=0)


def adapter_bytes(config: EngineConfig) -> int:
    """They are widened to fp32."""
    files = (each for at in config.adapters.values() for each in Path(at).glob("*.safetensors"))
    return 2 * sum(each.stat().st_size for each in files)


class Planner:
    """`graph` was written with `weights`."""

    def __init__(
        self,
        graph: Graph,
        weights: SizedWeights,
        context: int,
        device: Placement,
        demand: Demand,
        precision: Precision,
    ) -> None:
        self._graph, self._sizes, self._tower_bytes = graph, weights.sizes, weights.tower_bytes()
        self._context, self._demand, self._precision = context, demand, precision
        self._device, self._cpu = device, replace(device, device=torch.device("cpu"))
        found = [(layer_number(each.name), each.is_experts) for each in self._sizes.values()]
        self._layers = sorted({number for number, _ in found if number is not None})
        self._mixtures = sorted({n for n, is_experts in found if is_experts and n is not None})

    def plan(self) -> Plan | None:
        """None leaves the model whole."""
        if not any(offload := self._choose()):
            return None
        share = 1 - self._bytes(self._kept(offload)) / max(1, self._bytes(self._sizes))
        tower = self._tower_bytes if self._tower_bytes and self._fits(offload) else 0
        return Plan(
            offload, self._describe(offload), self._cpu, self._on_cpu(offload), share, tower
        )

    def _choose(self) -> Offload:
        """Experts go first, since a token reads few of them and they have no cache."""
        layers, mixtures, text = len(self._layers), len(self._mixtures), self._demand.config.offload
        if (asked := Offload.parse(text)) is not None:
            if asked.experts and not mixtures:
                raise InputError(
                    f"offload is {text!r}, but this model has no experts. Use "
                    f"'layers:N', for the last N of its {layers} layers."
                )
            return Offload(min(asked.experts, mixtures), min(asked.layers, layers))
        choices = [Offload(count, 0) for count in range(mixtures + 1)]
        choices += [Offload(mixtures, count) for count in range(1, layers + 1)]
        if self._fits(choices[0]):
            return choices[0]
        return choices[min(bisect_left(choices, True, lo=1, key=self._fits), len(choices) - 1)]

    def _on_cpu(self, offload: Offload) -> OnCpu:
        layers, mixtures = self._layers[::-1], self._mixtures[::-1]
        return OnCpu(frozenset(layers[: offload.layers]), frozenset(mixtures[: offload.experts]))

    def _kept(self, offload: Offload) -> set[Matrix]:
        holds = self._on_cpu(offload).holds
        return {m for m, size in self._sizes.items() if not holds(size.name, size.is_experts)}

    def _bytes(self, matrices: Iterable[Matrix]) -> int:
        return sum(self._sizes[each].bytes for each in matrices)

    def _describe(self, offload: Offload) -> str:
        on_cpu, count = self._on_cpu(offload), len(self._layers)
        parts = [f"the last {offload.layers} of {count} layers"] * bool(offload.layers)
        if experts := len(on_cpu.experts - on_cpu.layers):
            parts.append(f"the experts of {experts} {'more' if parts else f'of {count} layers'}")
        return " and ".join(parts)

    def needed_bytes(self, offload: Offload) -> int:
        """Of the device."""
        demand, config, kept = self._demand, self._demand.config, self._kept(offload)
        division = Division(self._graph, lambda matrix: matrix not in kept)
        graphs = (self._device, division.side(False)), (self._cpu, division.side(True))
        sides = CacheSizes.of_sides(graphs, self._precision, demand.load_draft(self._device))
        total = CacheSizes.total(sides)
        tokens = _OFFLOADED_CONTEXT if any(offload) else _WHOLE_CONTEXT
        least = config.kv_cache_bytes or self._least(total, config, tokens)
        cache = math.ceil(sides[0].share(total) * least)
        work = _WORKING_BYTES if any(offload) else min(self._step_bytes(config), _WORKING_BYTES)
        # Unless the config sizes it, the cache takes half of what the weights leave.
        room = cache + work if config.kv_cache_bytes else 2 * max(cache, work)
        if any(offload):
            if not config.kv_cache_bytes:  # that half must do even if loading takes a little more
                room = max(room, 2 * cache + work)
            room += self._tower_bytes  # which alone is no cause, since no image may ever come
        return self._bytes(kept) + room + demand.adapter_bytes

    def _fits(self, offload: Offload) -> bool:
        needed = self.needed_bytes(offload)  # first, since it loads the draft
        return needed <= self._device.spare_memory(0)

    def _least(self, sizes: CacheSizes, config: EngineConfig, default_tokens: int) -> int:
        """For one sequence."""
        tokens = min(self._context, config.max_seq_len or config.max_input_len or default_tokens)
        window = max((each.window or 0 for each in self._graph.caches), default=0)
        seen = min(tokens, window + config.max_num_tokens)
        pages, window_pages = (each // PAGE_TOKENS + 2 for each in (tokens, seen))
        return pages * sizes.page + window_pages * sizes.window_page + sizes.state

    def _step_bytes(self, config: EngineConfig) -> int:
        """Four of a full step's largest value, in fp32."""
        rows = config.max_num_tokens, min(config.max_num_tokens, config.max_batch_size)
        values = (each for node in self._graph.nodes for each in node.outputs)
        return 4 * 4 * max(rows[each.per_output] * each.width for each in values)
