"""A conversation with a model."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from anybit.accelerator.choice import requested_accelerator
from anybit.engine.config import EngineConfig
from anybit.engine.engine import Engine
from anybit.engine.params import SamplingParams
from anybit.errors import InputError, UnsupportedModelError

Messages = list[dict[str, str]]


class _Writer(Protocol):
    has_template: bool

    def write(self, prompt: str | Messages, on_text: Callable[[str], object]) -> bool:
        """Returns whether the model ended the text by itself."""


def load_engine(folder: Path, config: EngineConfig) -> Engine | None:
    """None, with a warning, for a model that must run on Transformers."""
    try:
        return Engine(folder, config)
    except UnsupportedModelError as error:
        device = config.device or requested_accelerator() or "cpu"
        if device != "cpu" or config != EngineConfig(device=config.device):
            raise  # since Transformers would not honour what was asked for
        warnings.warn(
            f"Running on Transformers, which is slower, on the CPU. {error}", stacklevel=3
        )
        return None


class _EngineWriter:
    def __init__(self, engine: Engine, params: SamplingParams) -> None:
        self.engine, self.params = engine, params
        self.has_template = "default" in engine._tokenizer.chat_templates

    def write(self, prompt: str | Messages, on_text: Callable[[str], object]) -> bool:
        pieces = self.engine.stream(prompt, self.params)
        try:
            while True:
                on_text(next(pieces))
        except StopIteration as end:
            return bool(end.value.finish_reason == "stop")
        finally:
            pieces.close()


class Chat:
    """A model without a chat template continues each message by itself."""

    def __init__(
        self, folder: Path, config: EngineConfig, params: SamplingParams, system: str | None
    ) -> None:
        engine = load_engine(folder, config)
        self.team = engine._team if engine else None
        self.device_reason = engine.device_reason if engine else None
        if engine:
            self._writer: _Writer = _EngineWriter(engine, params)
        else:
            from anybit.integrations.transformers.writer import Writer

            self._writer = Writer(folder, params.max_tokens or 512, params.temperature, params.seed)
        if system is not None and not self._writer.has_template:
            raise InputError("This model has no chat template, so it takes no system message.")
        self.messages: Messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, message: str, on_text: Callable[[str], object]) -> bool:
        """Returns whether the model ended its answer by itself."""
        messages, pieces = [*self.messages, {"role": "user", "content": message}], []

        def keep(piece: str) -> None:
            pieces.append(piece)
            on_text(piece)

        ended = self._writer.write(messages if self._writer.has_template else message, keep)
        self.messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        return ended
