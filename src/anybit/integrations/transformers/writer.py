"""Streams text through Transformers' `generate`, for the models that the engine lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from anybit.errors import InputError, check_unicode
from anybit.integrations.transformers.models import check_writes_text, load_model
from anybit.integrations.transformers.tokenizer import load_tokenizer


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(text)


class Writer:
    def __init__(
        self, folder: Path, max_tokens: int, temperature: float | None, seed: int | None
    ) -> None:
        check_writes_text(folder)
        self.model = load_model(folder)
        self.tokenizer = load_tokenizer(str(folder), self.model.config)
        self.has_template = bool(self.tokenizer.chat_template)
        self.max_tokens = max_tokens
        self.sampling: dict[str, Any] = {}  # by default, the model's generation_config.json
        if temperature is not None:
            self.sampling = (
                {"do_sample": True, "temperature": temperature}
                if temperature
                else {"do_sample": False}
            )
        torch.seed() if seed is None else torch.manual_seed(seed)

    def write(self, prompt: str | list[dict[str, str]], on_text: Callable[[str], object]) -> bool:
        """Returns whether the model ended the text by itself."""
        is_text = isinstance(prompt, str)
        try:
            text = (
                prompt
                if is_text
                else self.tokenizer.apply_chat_template(
                    prompt, add_generation_prompt=True, tokenize=False
                )
            )
        except TemplateError as error:
            raise InputError(f"The chat template refuses these messages: {error}") from error
        check_unicode(str(text))
        ids = torch.tensor([self.tokenizer.encode(text, add_special_tokens=is_text, verbose=False)])
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        room = context - ids.numel() if context else self.max_tokens
        if room <= 0:
            raise InputError(
                f"The prompt has {ids.numel()} tokens, and the model's context holds {context}. "
                "Shorten it."
            )
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(self.max_tokens, room),
            num_beams=1,
            streamer=_Streamer(self.tokenizer, on_text),
            **self.sampling,
        )
        ends = self.model.generation_config.eos_token_id
        return output[0, -1].item() in (ends if isinstance(ends, list) else [ends])
