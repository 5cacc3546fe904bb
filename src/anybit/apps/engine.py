"""`anybit.Engine`, and the choice of a model's route."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from anybit.accelerator.choice import requested_accelerator
from anybit.apps.open_model import OpenedModel, open_folder, open_model
from anybit.checkpoint.adapter import Adapter
from anybit.engine import engine
from anybit.engine.config import EngineConfig
from anybit.engine.model import Model
from anybit.engine.native import load_native
from anybit.engine.parallel.ranks import launched
from anybit.engine.route import Route
from anybit.errors import InputError, UnsupportedModelError


class Engine(engine.Engine):
    """Generates text for many requests at once. Threads that share one share its batches."""

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], config: EngineConfig | None = None
    ) -> Self:
        """Loads a Hub name, a folder or a GGUF file, quantized or not.

        Another library's checkpoint is converted once, into the cache. An adapter is loaded with
        its base, and serves the requests that name no other.
        """
        if not isinstance(config, EngineConfig | None):
            raise InputError(f"config must be an anybit.EngineConfig, not {config!r}.")
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub name or a folder, not {type(model).__name__}.")
        opened = open_model(os.fspath(model))
        return cls(opened.folder, config or EngineConfig(), partial(_load_native, opened.adapter))


def native_engine(model: OpenedModel, config: EngineConfig) -> Engine:
    return Engine(model.folder, config, partial(_load_native, model.adapter))


def any_engine(
    model: OpenedModel, config: EngineConfig, dtype: torch.dtype = torch.float32
) -> Engine:
    """A model that has no graph takes the eager route, in `dtype`, with a warning."""
    try:
        return native_engine(model, config)
    except UnsupportedModelError as error:
        device = config.device or requested_accelerator() or "cpu"
        if device != "cpu" or model.adapter or config != EngineConfig(device=config.device):
            raise  # since Transformers would not honour what was asked for
        reason = str(error)
    from anybit.integrations.transformers.eager import load_eager

    warnings.warn(f"Running on Transformers, which is slower, on the CPU. {reason}", stacklevel=3)
    return Engine(model.folder, config, partial(load_eager, reason=reason, dtype=dtype))


def command_config(config: EngineConfig, adapters: Iterable[tuple[str, str]] = ()) -> EngineConfig:
    """Adds adapters by name and folder, and finds mistakes before a model is quantized."""
    named = dict(config.adapters)
    for name, folder in adapters:
        if name in named:
            raise InputError(f"Two adapters are named {name!r}. Rename one.")
        named[name] = folder
    for each in named.values():
        Adapter(each)
    if config.world_size == 1 < launched()[1]:
        raise InputError(
            f"{launched()[1]} processes were started, and the model is not split. Set "
            "tensor_parallel or pipeline_parallel in --engine-config."
        )
    return replace(config, adapters=named)


def _load_native(adapter: Path | None, folder: Path, config: EngineConfig) -> Route:
    return load_native(folder, config, open_folder, partial(Model, default_adapter=adapter))
