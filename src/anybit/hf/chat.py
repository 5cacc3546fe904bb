"""A conversation with a model, through Transformers' `generate`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.locate import cache_folder, model_folder
from anybit.checkpoint.staging import OutputExistsError
from anybit.errors import CheckpointError, InputError
from anybit.hf.models import load_config, load_model, model_class, quantize_to_folder
from anybit.hf.tokenizer import load_tokenizer
from anybit.quantization.config import QuantConfig


def chat_folder(
    model: str, config: QuantConfig, asked: Iterable[str], notify: Callable[[str], object]
) -> Path:
    """The model itself if it is quantized, or else its copy in the cache, made if need be.

    `asked` names the settings that the user chose, which a quantized model must already have.
    """
    settings = config.to_dict()
    cached = cache_folder(model, settings)
    if (cached / "config.json").exists():
        return cached
    source = model_folder(model)
    kind = model_class(load_config(source))
    if not kind.can_generate() or kind.main_input_name != "input_ids":
        raise InputError(
            f"{kind.__name__} does not write text from a prompt. Choose a language model."
        )
    if entry := quantization_entry(source):
        for name in asked:
            if entry.get(name) != settings[name]:
                raise InputError(
                    f"{model} is already quantized, with {name} {entry.get(name)!r}. "
                    "Drop that option, or start from the float model."
                )
        return source
    notify(f"Quantizing {model} to {config.format}, into {cached}")
    try:
        quantize_to_folder(str(source), cached, config)
    except OutputExistsError:
        if not (cached / "config.json").exists():  # or else another run has just made it
            raise CheckpointError(f"The cached model {cached} is incomplete. Delete it.") from None
    return cached


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text = on_text
        self.text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self.on_text(text)


class Chat:
    """A model without a chat template continues each message by itself."""

    def __init__(
        self, folder: Path, max_tokens: int, temperature: float | None, system: str | None
    ) -> None:
        self.model = load_model(folder)
        self.tokenizer = load_tokenizer(str(folder), self.model.config)
        self.max_tokens = max_tokens
        self.sampling: dict[str, Any] = {}  # by default, the model's generation_config.json
        if temperature is not None:
            self.sampling = (
                {"do_sample": True, "temperature": temperature}
                if temperature
                else {"do_sample": False}
            )
        if system is not None and not self.tokenizer.chat_template:
            raise InputError("This model has no chat template, so it takes no system message.")
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, message: str, on_text: Callable[[str], object]) -> bool:
        """Returns whether the model ended its answer by itself."""
        messages = [*self.messages, {"role": "user", "content": message}]
        if self.tokenizer.chat_template:
            prompt = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            ids = self.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        else:
            ids = self.tokenizer.encode(message, verbose=False)
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        room = context - len(ids) if context else self.max_tokens
        if room <= 0:
            raise InputError(
                f"The conversation has {len(ids)} tokens, and the model's context holds "
                f"{context}. Shorten it, or start again."
            )
        streamer = _Streamer(self.tokenizer, on_text)
        inputs = torch.tensor([ids])
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(self.max_tokens, room),
            num_beams=1,
            streamer=streamer,
            **self.sampling,
        )
        self.messages = [*messages, {"role": "assistant", "content": streamer.text}]
        ends = self.model.generation_config.eos_token_id
        return output[0, -1].item() in (ends if isinstance(ends, list) else [ends])
