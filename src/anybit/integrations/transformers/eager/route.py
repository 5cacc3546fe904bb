"""Loads a model for the eager route."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from anybit.accelerator.host import free_address_space
from anybit.backends.placement import place
from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.checkpoint.adapter_base import check_base
from anybit.checkpoint.config import read_json
from anybit.engine.adapters import adapted_processors
from anybit.engine.config import EngineConfig
from anybit.engine.core import Core
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.decoding.sampler import Filter
from anybit.engine.inputs import InputProcessor
from anybit.engine.params import ModelDefaults
from anybit.engine.route import Route
from anybit.errors import InputError, UnsupportedModelError, first_line
from anybit.integrations.transformers.eager.modules import load_modules, weight_bytes
from anybit.integrations.transformers.eager.program import EagerProgram
from anybit.integrations.transformers.eager.scheduler import EagerScheduler
from anybit.integrations.transformers.eager.tokenizer import eager_tokenizer
from anybit.integrations.transformers.eager.traits import traits_of
from anybit.integrations.transformers.models import check_writes_text, working_dtype
from anybit.integrations.transformers.vision.tower import eager_vision
from anybit.nn.layers import set_activations

# The sampling filters that the engine lacks.
_FILTERS = {
    "top_h": transformers.TopHLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


def load_eager(
    folder: Path,
    config: EngineConfig,
    reason: str,
    dtype: torch.dtype | None = None,
    default_adapter: Path | None = None,
) -> Route:
    """Adapters are numbered as in `Model`, and run in float32 with their model."""
    check_writes_text(folder)
    named = (default_adapter, *config.adapters.values())
    adapters = [None if each is None else Adapter(each) for each in named]
    for adapter in filter(None, [*adapters, Adapter(folder) if holds_adapter(folder) else None]):
        if (task := adapter.settings.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            raise UnsupportedModelError(
                f"The adapter {adapter.folder} has task_type = {task!r}, so it does not write text."
            )
    for adapter in filter(None, adapters[1:]):
        check_base(adapter, folder)
    placement = place(config.device)
    if any(adapters) or holds_adapter(folder):
        dtype = torch.float32
    try:
        modules = load_modules(
            folder, adapters, dtype or working_dtype(placement.device), placement.device
        )
    except torch.OutOfMemoryError as error:
        raise InputError(
            "The model does not fit in the device's memory. Use a smaller format, or set "
            f"ANYBIT_ACCELERATOR=cpu. {first_line(error)}"
        ) from error
    for module in modules if config.activations else ():
        set_activations(module, config.activations or "")
    traits = traits_of(modules[0])
    rows = [len(each.get_input_embeddings().weight) for each in modules]
    sizes = [max(traits.logits, each) if each == rows[0] else each for each in rows]
    program = EagerProgram(modules, traits, max(sizes))
    spare = placement.spare_memory(weight_bytes(modules))
    if placement.device.type == "cpu":
        spare = min(spare, free_address_space())
    scheduler = EagerScheduler(program, config, config.kv_cache_bytes or spare // 2)
    inputs = _inputs(folder, modules[0], scheduler.config, sizes[0])
    # A prompt that must be read in one piece would have all its logits in memory at once.
    inputs = replace(inputs, longest_scored=0 if traits.reads_whole else traits.short_context)
    visions = {module: eager_vision(folder, module) for module in modules}
    return Route(
        name="eager",
        reason=reason,
        config=scheduler.config,
        device=placement.device,
        device_reason=str(placement),
        core=Core(program, scheduler),
        inputs={
            name: replace(each, vision=visions[modules[each.adapter]])
            for name, each in adapted_processors(folder, inputs, adapters, sizes).items()
        },
    )


def _inputs(folder: Path, module: Any, config: EngineConfig, vocabulary: int) -> InputProcessor:
    tokenizer, path = eager_tokenizer(folder, module.config), folder / "generation_config.json"
    settings = read_json(path) if path.exists() else module.generation_config.to_dict()
    return InputProcessor(
        tokenizer,
        Grammars(tokenizer, vocabulary),
        ModelDefaults.of(settings, path),
        config,
        vocabulary,
        continues_prompt=not module.config.is_encoder_decoder,
        last_filter=_last_filter(settings),
    )


def _last_filter(settings: dict[str, Any]) -> Filter | None:
    warpers = [
        kind(settings[key]) for key, kind in _FILTERS.items() if 0 < (settings.get(key) or 0) < 1
    ]
    return partial(_warp, warpers) if warpers else None


def _warp(warpers: list[Any], scores: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = torch.from_numpy(scores)[None]
    for warper in warpers:
        rows = warper(None, rows)
    return rows[0].numpy()
