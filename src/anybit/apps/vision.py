"""Gives a native route its model's vision tower, which loads when the first image comes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import read_json
from anybit.engine.images import ImagePrompt, Vision
from anybit.engine.model import Model
from anybit.engine.route import Route
from anybit.engine.text.tokenizer import ImageChat


def with_vision(route: Route, folder: Path, load_eager: Callable[[str], Route] | None) -> Route:
    """`load_eager` gets the reason, if the graph turns out to lack what the images need."""
    sections = {"text_config", "vision_config"}  # Qwen2-VL's config has only the second
    if route.model is None or sections.isdisjoint(read_json(folder / "config.json")):
        return route
    vision = _LazyVision(folder, route.model)
    inputs = {name: replace(each, vision=vision) for name, each in route.inputs.items()}
    return replace(route, inputs=inputs, load_eager=load_eager)


class _LazyVision:
    def __init__(self, folder: Path, model: Model) -> None:
        self._folder, self._model = folder, model
        self._loaded: Vision | None = None
        self._lock = threading.Lock()

    def __call__(
        self, chat: ImageChat, images: Sequence[Any], check_length: Callable[[int], object]
    ) -> ImagePrompt:
        from anybit.integrations.transformers.vision.native import NativeVision

        with self._lock:
            if self._loaded is None:
                model = self._model
                self._loaded = NativeVision(self._folder, model.graph, model.placement.device)
        return self._loaded(chat, images, check_length)
