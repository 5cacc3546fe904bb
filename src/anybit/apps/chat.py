"""A conversation with a model."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from anybit.engine.engine import Engine
from anybit.engine.params import SamplingParams
from anybit.errors import InputError


class Chat:
    """A model without a chat template continues each message by itself."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None = None) -> None:
        self._engine, self._params = engine, params
        self._has_template = "default" in engine.inputs(params.adapter).tokenizer.chat_templates
        if system is not None and not self._has_template:
            raise InputError("This model has no chat template, so it takes no system message.")
        self.messages: list[dict[str, Any]] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})

    def reply(
        self, message: str, on_text: Callable[[str], object], images: Sequence[Any] = ()
    ) -> bool:
        """Returns whether the model ended its answer by itself."""
        parts = [{"type": "image", "image": each} for each in images]
        content = [*parts, {"type": "text", "text": message}] if parts else message
        messages = [*self.messages, {"role": "user", "content": content}]
        prompt = messages if self._has_template else messages[-1:] if parts else message
        with closing(self._engine.stream(prompt, self._params)) as pieces:
            try:
                while True:
                    on_text(next(pieces))
            except StopIteration as end:
                answer = end.value
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return bool(answer.finish_reason == "stop")
