"""Turns calibration text into a model's inputs."""

import contextlib
import inspect
import random
import tomllib
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn

from anybit.data.files import Chat, Example
from anybit.errors import InputError, first_line

_WINDOW = 512
_OPENING = 8  # tokens
_OPENINGS_FOR_A_WINDOW = 8
_PIECE_CHARACTERS = 2**12  # a long file is tokenized piece by piece, only as far as needed


class Openings(dict[str, Tensor]):
    """A batch of short texts. They are oversampled, so each counts for only a share."""

    share = 1 / _OPENINGS_FOR_A_WINDOW


def builtin_texts(tokenizer: Any) -> list[str]:
    """About 1,000 tokens of prose, chat and code, with the chat in the model's own template."""
    sample = _resource("sample.toml")
    return [sample["prose"], _own_chat(tokenizer, sample["chat"]) + "\n" + sample["code"]]


def builtin_prompts(tokenizer: Any) -> list[str]:
    """Prose, chat, code and other languages, mixed so that any run of them has some of each."""
    placed = []
    for kind, prompts in _resource("prompts.toml").items():
        for index, prompt in enumerate(prompts):
            if kind == "chat":
                prompt = _own_chat(tokenizer, [{"role": "user", "content": prompt}], is_open=True)
            placed.append(((index + 0.5) / len(prompts), prompt))
    return [prompt for _, prompt in sorted(placed)]


def reads_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", "input_ids") == "input_ids"


def window_size(model: nn.Module) -> int:
    config = getattr(model, "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    positions = getattr(text_config, "max_position_embeddings", None)
    positions = positions or getattr(text_config, "max_seq_len", None)
    # RoBERTa's first two positions are reserved.
    return min(_WINDOW, positions - 2) if isinstance(positions, int) and positions > 2 else _WINDOW


def prompt_size(model: nn.Module) -> int:
    """The most tokens that leave the model room to write."""
    return max(1, window_size(model) // 4)


def example_text(example: Example, tokenizer: Any, is_open: bool = False) -> str:
    """`is_open` begins the assistant's next turn."""
    if isinstance(example.content, str):
        return example.content
    if not getattr(tokenizer, "chat_template", None):
        return _plain_chat(example.content)
    try:
        return str(
            tokenizer.apply_chat_template(
                example.content, tools=example.tools, add_generation_prompt=is_open, tokenize=False
            )
        )
    except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"{example.place}: the model's chat template refuses these messages "
            f"({first_line(error)}). Change them, or give plain text."
        ) from error


def has_start_token(tokenizer: Any, text: str) -> bool:
    """As a chat template leaves it."""
    start = getattr(tokenizer, "bos_token", None)
    return isinstance(start, str) and text.startswith(start)


def encode(tokenizer: Any, text: str) -> list[int]:
    has_start = has_start_token(tokenizer, text)
    return list(tokenizer(text, add_special_tokens=not has_start, verbose=False)["input_ids"])


def text_windows(model: nn.Module, tokenizer: Any, texts: Sequence[str]) -> list[Tensor]:
    """Each text starts a window of its own."""
    encoded = (torch.tensor(encode(tokenizer, each), device="cpu") for each in texts)
    return [window for ids in encoded if len(ids) for window in ids.split(window_size(model))]


def packed_windows(
    model: nn.Module, tokenizer: Any, texts: Sequence[str], limit: int
) -> list[Tensor]:
    """Full windows, of about `limit` tokens in all at most, drawn from all over the texts."""
    pieces = [
        text[start : start + _PIECE_CHARACTERS]
        for text in texts
        for start in range(0, len(text), _PIECE_CHARACTERS)
    ]
    if sum(map(len, pieces)) > limit:
        random.Random(0).shuffle(pieces)
    ids: list[int] = []
    for piece in pieces:
        ids += encode(tokenizer, piece)
        if len(ids) >= limit:
            break
    # A model that was trained with a start token goes astray without one.
    start = [
        each
        for each in encode(tokenizer, "a")[:1]
        if each == getattr(tokenizer, "bos_token_id", None)
    ]
    size, windows, at = window_size(model), [], 0
    while at < min(len(ids), limit):
        opening = [] if ids[at : at + 1] == start else start
        windows.append(torch.tensor(opening + ids[at : at + size - len(opening)], device="cpu"))
        at += size - len(opening)
    return windows


def as_batches(model: nn.Module, windows: Iterable[Tensor]) -> list[Any]:
    takes = inspect.signature(model.forward).parameters
    batches = []
    for window in windows:
        inputs = {"input_ids": window[None], "decoder_input_ids": window[None]}
        named = {name: value for name, value in inputs.items() if name in takes}
        batches.append(named if "input_ids" in named else window[None])
    return batches


def opening_batches(batches: Sequence[Any]) -> list[Openings]:
    """Short texts that start anywhere in these batches of one window each.

    A text's first token becomes the attention sink, on a path through the model that no other
    token takes. With only a few to learn from, a fit fails on the rest.
    """
    windows = [
        each["input_ids"][0]
        for each in batches
        if isinstance(each, dict) and each.keys() == {"input_ids"}
    ]
    windows = [each for each in windows if len(each) >= _OPENING * _OPENINGS_FOR_A_WINDOW]
    if len({int(each[0]) for each in windows}) < 2:  # a start token is always the sink
        return []
    pieces = [
        part[-_OPENING:] for each in windows for part in each.tensor_split(_OPENINGS_FOR_A_WINDOW)
    ]
    return [Openings(input_ids=some) for some in torch.stack(pieces).split(_WINDOW // _OPENING)]


def _resource(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text("utf-8"))


def _own_chat(tokenizer: Any, chat: Chat, is_open: bool = False) -> str:
    if getattr(tokenizer, "chat_template", None):
        with contextlib.suppress(TemplateError):  # the plain form serves nearly as well
            return str(
                tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=is_open)
            )
    return _plain_chat(chat) + "\n\nAssistant:" * is_open


def _plain_chat(chat: Chat) -> str:
    return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in chat)
