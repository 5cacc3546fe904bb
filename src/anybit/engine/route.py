"""What an engine is made of, whichever way its model runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from anybit.engine.config import EngineConfig
from anybit.engine.core import Core
from anybit.engine.inputs import InputProcessor
from anybit.engine.model import Model
from anybit.engine.parallel.lockstep import Lockstep


@dataclass(frozen=True, kw_only=True)
class Route:
    """A loaded model: as our graph ("native"), or as Transformers' own module ("eager")."""

    name: Literal["native", "eager"]
    reason: str
    config: EngineConfig  # with its limits filled in
    device: torch.device
    device_reason: str
    core: Core
    inputs: Mapping[str | None, InputProcessor]  # by adapter
    model: Model | None = None
    lockstep: Lockstep | None = None
    # Takes the reason, where a native route finds that its graph lacks what images need.
    load_eager: "Callable[[str], Route] | None" = None
