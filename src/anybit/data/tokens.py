"""Turns examples into a model's tokens, and only as many as are asked for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, Protocol

from anybit.data.examples import Example
from anybit.errors import InputError

_PIECE_CHARACTERS = 2**14  # a tokenizer takes over 100 bytes for each that it is given at once
# Where tokenizers part their words: before a single space, or after a single newline.
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")


class Encoder(Protocol):
    """The part of the engine's `Tokenizer` that reading data needs."""

    @property
    def backend(self) -> Any: ...

    @property
    def start_ids(self) -> list[int]: ...

    @property
    def bos_id(self) -> int | None: ...

    @property
    def chat_templates(self) -> dict[str, str]: ...

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def encode_transcript(self, messages: Any, tools: Any = None) -> list[int]: ...


@contextmanager
def blamed_on(example: Example) -> Iterator[None]:
    """Puts its place in the file before an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{example.place}: {error}") from error


def check_tokenizer(model: object, tokenizer: Encoder) -> None:
    if tokenizer.backend is None:
        raise InputError(f"{model} has no tokenizer. Save the model's tokenizer into it.")


def check_template(chat: Example, tokenizer: Encoder) -> None:
    if not tokenizer.chat_templates:
        raise InputError(
            f"{chat.place} is a chat, but the model has no chat template. Use an instruct model, "
            "or read instructions as plain prompts with --prompt-column."
        )


def text_ids(text: str, tokenizer: Encoder) -> Iterator[int]:
    """Without the tokens that the tokenizer puts around a text."""
    start = 0
    while start < len(text):
        end = start + 2 * _PIECE_CHARACTERS
        if end < len(text) and (seam := _SEAM.search(text, start + _PIECE_CHARACTERS, end)):
            end = seam.start()
        # SentencePiece marks the start of what it is given, so a piece follows a little context.
        context = text[max(0, start - 1) : start]
        known = tokenizer.encode(context, add_special_tokens=False)
        ids = tokenizer.encode(context + text[start:end], add_special_tokens=False)
        if ids[: len(known)] != known:
            ids, known = tokenizer.encode(text[start:end], add_special_tokens=False), []
        yield from ids[len(known) :]
        start = end


def example_ids(example: Example, tokenizer: Encoder) -> Iterable[int]:
    if isinstance(example.content, str):
        return text_ids(example.content, tokenizer)
    check_template(example, tokenizer)
    with blamed_on(example):
        return tokenizer.encode_transcript(example.content, example.tools)


def as_windows(ids: Iterable[int], tokenizer: Encoder, size: int) -> Iterator[list[int]]:
    """Each begins with the model's start token, if it has one."""
    rest = iter(ids)
    first = list(islice(rest, 1))
    # Some models get theirs only from the chat template.
    start = tokenizer.start_ids or [each for each in first if each == tokenizer.bos_id]
    return in_windows(chain(first, rest), start, size)


def in_windows(ids: Iterable[int], start: list[int], size: int) -> Iterator[list[int]]:
    """Each begins with `start`: a model that was trained with such a token goes astray without."""
    rest = iter(ids)
    while ahead := list(islice(rest, 1)):
        opening = ahead if ahead == start[:1] else [*start, *ahead]
        yield [*opening, *islice(rest, max(0, size - len(opening)))]
