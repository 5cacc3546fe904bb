"""Loads a model as our own graph, in one process or split between several."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from anybit.backends.placement import Placement
from anybit.checkpoint.config import read_json
from anybit.engine.adapters import input_processors
from anybit.engine.config import EngineConfig
from anybit.engine.core import Core
from anybit.engine.decoding.speculation import Speculator
from anybit.engine.model import Model, check_split
from anybit.engine.offload import Demand, adapter_bytes
from anybit.engine.parallel.lockstep import Lockstep
from anybit.engine.parallel.ranks import Ranks, checksum, launched
from anybit.engine.params import ModelDefaults
from anybit.engine.route import Route
from anybit.engine.scheduling.capacity import common_footprint, fit, measure
from anybit.engine.scheduling.pace import Pace, Workload
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError, first_line
from anybit.ir.step import Capacity
from anybit.models import read_architecture


def load_native(
    folder: Path,
    config: EngineConfig,
    open_draft: Callable[[str], Path] = Path,
    read_model: Callable[..., Model] = Model,
    read_draft: Callable[..., Model] = Model,
) -> Route:
    """Raises UnsupportedModelError for a model that has no graph."""
    ranks = _join(folder, config) if config.world_size > 1 else None
    try:
        return _Loader(folder, config, ranks, read_draft).load(open_draft, read_model)
    except BaseException:
        if ranks:
            ranks.leave()
        raise


class _Loader:
    """Each stage that can fail runs on all ranks together, so that all fail or none."""

    def __init__(
        self,
        folder: Path,
        config: EngineConfig,
        ranks: Ranks | None,
        read_draft: Callable[..., Model],
    ) -> None:
        self._folder, self._config, self._ranks = folder, config, ranks
        self._read_draft = read_draft

    def load(self, open_draft: Callable[[str], Path], read_model: Callable[..., Model]) -> Route:
        ranks, asked = self._ranks, self._config
        if len(set(self._on_all_ranks(lambda: self._read(open_draft, read_model)))) > 1:
            raise InputError("The ranks were given different models or configs. Give all the same.")
        model = self._model
        neighbours = ranks.connect(model.placement.device) if ranks else 1
        sizes = self._on_all_ranks(lambda: measure(asked, model, self._draft, neighbours))
        has_cpu_cache = any(map(any, model.cache_sizes(asked)[1:]))  # beside a device's
        on_cpu = model.placement.device.type == "cpu" or has_cpu_cache
        pace = Pace(Workload.of(model.graph), is_exact=model.placement.backends == ["cpu"])
        footprint = common_footprint(sizes)
        config, capacity, scheduler = fit(asked, model.context, footprint, on_cpu, pace)
        scheduler.short_context = model.short_context
        self._on_all_ranks(lambda: self._prepare(config, capacity))
        lockstep, place = None, str(model.placement)
        if plan := model.plan:
            config = replace(config, offload=str(plan.offload))
            place += f" The CPU runs {plan.description}, with the {plan.cpu.kernels} kernels."
            if asked.offload is None:
                warnings.warn(
                    f"The model does not fit {model.placement.device}, so the CPU runs "
                    f"{plan.description} ({model.offloaded_bytes / 1e9:.1f} GB), which is slower. "
                    f"To choose, set offload, which is now '{plan.offload}'.",
                    stacklevel=2,
                )
        if ranks:
            lockstep = Lockstep(ranks, self._program)
            place = f"Rank {ranks.rank} of {ranks.size}, over {ranks.backend}. {place}"
            core = Core(lockstep, scheduler, self._speculator, lockstep.check)
        else:
            core = Core(self._program, scheduler, self._speculator)
        return Route(
            name="native",
            reason="The engine has a graph for this model.",
            config=config,
            device=model.placement.device,
            device_reason=place,
            core=core,
            inputs=self._inputs,
            model=model,
            lockstep=lockstep,
        )

    def _on_all_ranks(self, action: Callable[[], Any]) -> list[Any]:
        def explained() -> Any:
            try:
                return action()
            except torch.OutOfMemoryError as error:
                more = "" if self._ranks else "keep more on the CPU with offload, "
                raise InputError(
                    "The model and its KV cache do not fit in the device's memory. Lower "
                    f"kv_cache_bytes, {more}use a smaller format or more devices, or set "
                    f"ANYBIT_ACCELERATOR=cpu. {first_line(error)}"
                ) from error

        return self._ranks.collect(explained) if self._ranks else [explained()]

    def _read(self, open_draft: Callable[[str], Path], read_model: Callable[..., Model]) -> int:
        """Returns a checksum of what ranks must agree on. Their paths and cards may differ."""
        folder, config, ranks = self._folder, self._config, self._ranks
        ModelDefaults.read(folder)  # which may refuse the model before its weights are read
        draft = None
        if config.draft_model and not (ranks and ranks.rank):
            draft = open_draft(config.draft_model)

        @cache  # a plan to offload loads it before the model
        def draft_on(placement: Placement) -> Model | None:
            return self._load_draft(draft, placement) if draft else None

        def draft_page_bytes(placement: Placement) -> int:
            return loaded.page_bytes(config) if (loaded := draft_on(placement)) else 0

        demand = Demand(config, adapter_bytes(config), draft_page_bytes)
        self._model = read_model(folder, config.device, config.adapters.values(), ranks, demand)
        self._draft = draft_on(self._model.placement)
        paths = {"device": None, "draft_model": None, "adapters": list(config.adapters)}
        return checksum([asdict(config) | paths, read_json(folder / "config.json")])

    def _load_draft(self, folder: Path, placement: Placement) -> Model:
        draft = self._read_draft(folder, placement)
        if draft.graph.states:
            raise InputError(
                f"The draft model {self._config.draft_model} has recurrent layers, whose state "
                "cannot take back a wrong guess. Choose another, or use speculation='ngram'."
            )
        ours, theirs = Tokenizer(self._folder).backend, Tokenizer(folder).backend
        if ours and theirs and ours.get_vocab(False) != theirs.get_vocab(False):
            raise InputError(
                f"The draft model {self._config.draft_model} has another vocabulary. Choose one "
                "of the same family."
            )
        return draft

    def _prepare(self, config: EngineConfig, capacity: Capacity) -> None:
        self._inputs = input_processors(self._folder, self._model, config)
        drafting = None
        if draft := self._draft:
            shared = min(draft.vocabulary, *self._model.vocabularies)
            program = draft.capture(config, replace(capacity, window_pages=None))
            drafting = program, config.max_num_tokens, shared, draft.short_context or draft.context
        self._speculator = (
            Speculator(config.max_draft_tokens, drafting) if config.speculation else None
        )
        self._program = self._model.capture(config, capacity)


def _join(folder: Path, config: EngineConfig) -> Ranks:
    if (started := launched()[1]) != (size := config.world_size):
        architecture = read_architecture(read_json(folder / "config.json"))
        check_split(architecture, config.tensor_parallel, config.pipeline_parallel)
        raise InputError(
            f"tensor_parallel times pipeline_parallel is {size}, but the number of "
            f"processes is {started}. Start them with: torchrun --nproc-per-node {size}"
        )
    return Ranks(config)
