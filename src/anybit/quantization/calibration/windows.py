"""Turns calibration text into a model's inputs."""

import contextlib
import inspect
import math
import random
import tomllib
from collections.abc import Iterable, Sequence
from importlib import resources
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from anybit.data.examples import Chat, Example
from anybit.data.tokens import blamed_on, example_ids, in_windows
from anybit.engine.text.messages import message_text, normalize_messages
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError

_WINDOW = 512
_OPENING = 8  # tokens
_OPENINGS_FOR_A_WINDOW = 8
_PASSAGES = "mixed", "reference", "everyday", "code"
_PIECE_CHARACTERS = 2**12  # a long file is tokenized piece by piece, only as far as needed


class Openings(dict[str, Tensor]):
    """A batch of short texts. They are oversampled, so each counts for only a share."""

    share = 1 / _OPENINGS_FOR_A_WINDOW


def builtin_prose() -> str:
    return str(_resource("sample.toml")["prose"])


def builtin_texts(tokenizer: Any) -> list[str]:
    """About 1,000 tokens of prose, chat and code, with the chat in the model's own template."""
    sample = _resource("sample.toml")
    chat = _builtin_chat(_chat_tokenizer(tokenizer), sample["chat"])
    return [sample["prose"], chat + "\n" + sample["code"]]


def builtin_windows(model: nn.Module, tokenizer: Any, limit: int) -> list[Tensor]:
    """Full ones, of varied passages that have about 69,000 tokens."""
    mixed, *kinds = (_resource(f"passages/{name}.toml")["passages"] for name in _PASSAGES)
    ids = encode(tokenizer, "\n\n".join(mixed + interleaved(*kinds)))
    cut = _windows(model, tokenizer, ids, limit)
    return [each for each in cut if len(each) == len(cut[0])]


def builtin_prompts(tokenizer: Any) -> list[str]:
    """Prose, chat, code and other languages, mixed so that any run of them has some of each."""
    kinds, renderer = _resource("prompts.toml"), _chat_tokenizer(tokenizer)
    chats = [[{"role": "user", "content": each}] for each in kinds["chat"]]
    kinds["chat"] = [_builtin_chat(renderer, each, True) for each in chats]
    return interleaved(*kinds.values())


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


def encode(tokenizer: Any, text: str) -> list[int]:
    """With one start token, also where a chat template has written it."""
    start = getattr(tokenizer, "bos_token", None)
    has_start = isinstance(start, str) and text.startswith(start)
    return list(tokenizer(text, add_special_tokens=not has_start, verbose=False)["input_ids"])


def text_windows(model: nn.Module, tokenizer: Any, texts: Sequence[str]) -> list[Tensor]:
    """Each text starts a window of its own."""
    return [each for text in texts for each in _windows(model, tokenizer, encode(tokenizer, text))]


def packed_windows(
    model: nn.Module, tokenizer: Any, examples: Sequence[Example], limit: int
) -> list[Tensor]:
    """Full windows, of about `limit` tokens in all at most, drawn from all over the examples."""
    has_chats = not all(isinstance(each.content, str) for each in examples)
    renderer = _chat_tokenizer(tokenizer) if has_chats else None
    pieces = [piece for each in examples for piece in _pieces(each, renderer is not None)]
    if sum(size for _, size in pieces) > limit:
        random.Random(0).shuffle(pieces)
    ids: list[int] = []
    for piece, _ in pieces:
        if isinstance(piece, str):
            ids += encode(tokenizer, piece)
        elif renderer is not None:
            ids += example_ids(piece, renderer)
        if len(ids) >= limit:
            break
    return _windows(model, tokenizer, ids, limit)


def _pieces(example: Example, has_template: bool) -> list[tuple[str | Example, int]]:
    """Parts of a text, or a whole chat for its template, with their sizes in characters."""
    content = example.content
    with blamed_on(example):  # each chat is checked, whether or not it is drawn
        text = content if isinstance(content, str) else _plain_chat(content, has_template)
    if has_template and not isinstance(content, str):
        return [(example, len(text))]
    parts = (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
    return [(each, len(each)) for each in parts]


def _windows(
    model: nn.Module, tokenizer: Any, ids: list[int], limit: int | None = None
) -> list[Tensor]:
    openers = [getattr(tokenizer, name, None) for name in ("bos_token_id", "cls_token_id")]
    start = [each for each in (*encode(tokenizer, "a")[:1], *ids[:1]) if each in openers][:1]
    size = window_size(model)
    count = None if limit is None else math.ceil(limit / size)
    return [torch.tensor(w, device="cpu") for w in islice(in_windows(ids, start, size), count)]


def as_batches(model: nn.Module, windows: Iterable[Tensor]) -> list[Any]:
    takes = inspect.signature(model.forward).parameters
    batches = []
    for window in windows:
        inputs = {"input_ids": window[None], "decoder_input_ids": window[None]}
        named = {name: value for name, value in inputs.items() if name in takes}
        batches.append(named if "input_ids" in named else window[None])
    return batches


def interleaved(*lists: Sequence[Any]) -> list[Any]:
    """In an order whose every run has its share of each."""
    places = [((at + 0.5) / len(own), each) for own in lists for at, each in enumerate(own)]
    return [each for _, each in sorted(places, key=lambda pair: pair[0])]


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


def _chat_tokenizer(tokenizer: Any) -> Tokenizer | None:
    """What renders chats for the engine, if this Transformers tokenizer has a template."""
    if getattr(tokenizer, "chat_template", None):
        with contextlib.suppress(InputError):  # a tokenizer written in Python has no equal there
            return Tokenizer.from_transformers(tokenizer)
    return None


def _builtin_chat(renderer: Tokenizer | None, chat: Chat, is_open: bool = False) -> str:
    """`is_open` begins the assistant's next turn."""
    if renderer is not None:
        with contextlib.suppress(InputError):  # the plain form serves nearly as well
            return renderer.render_chat(chat, add_generation_prompt=is_open)
    return _plain_chat(chat) + "\n\nAssistant:" * is_open


def _plain_chat(chat: Chat, allows_any_role: bool = False) -> str:
    turns = normalize_messages(chat, lambda role: allows_any_role)
    return "\n\n".join(f"{turn['role'].title()}: {message_text(turn)}" for turn in turns)
