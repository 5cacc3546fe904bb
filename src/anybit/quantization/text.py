"""Turns calibration text into a model's inputs."""

import contextlib
import inspect
import tomllib
from importlib import resources
from typing import Any

import torch
from jinja2 import TemplateError
from torch import nn

from anybit.errors import InputError

_WINDOW = 512


def builtin_texts(tokenizer: Any) -> list[str]:
    """About 1,000 tokens of prose, chat and code, with the chat in the model's own template."""
    sample = tomllib.loads(resources.files(__package__).joinpath("sample.toml").read_text("utf-8"))
    chat = "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in sample["chat"])
    if getattr(tokenizer, "chat_template", None):
        with contextlib.suppress(TemplateError):  # the plain form serves nearly as well
            chat = tokenizer.apply_chat_template(sample["chat"], tokenize=False)
    return [sample["prose"], chat + "\n" + sample["code"]]


def reads_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", "input_ids") == "input_ids"


def text_batches(model: nn.Module, tokenizer: Any, texts: list[str]) -> list[Any]:
    config = getattr(model, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    # RoBERTa's first two positions are reserved.
    window = (
        min(_WINDOW, positions - 2) if isinstance(positions, int) and positions > 2 else _WINDOW
    )
    device = next(model.parameters()).device
    takes = inspect.signature(model.forward).parameters
    batches = []
    for text in texts:
        tokens = tokenizer(text, verbose=False)["input_ids"]
        if not tokens:
            raise InputError("The tokenizer makes no tokens of the calibration text.")
        for ids in torch.tensor([tokens], device=device).split(window, dim=1):
            inputs = {"input_ids": ids, "decoder_input_ids": ids, "use_cache": False}
            named = {name: value for name, value in inputs.items() if name in takes}
            batches.append(named if "input_ids" in named else ids)
    return batches
