"""The errors that anybit raises."""

import difflib
from collections.abc import Iterable


class AnybitError(Exception):
    """The base of every error that anybit raises."""


class InputError(AnybitError, ValueError):
    """An argument, a setting or a tensor that cannot be used."""


class OptionError(InputError):
    """One that is the fault of a single option of a request."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class OutOfRangeError(AnybitError, IndexError):
    """A row index past an embedding's end; an IndexError, as torch's own is."""


class CheckpointError(AnybitError, OSError):
    """A model that cannot be found, read or written."""


class UnsupportedModelError(AnybitError):
    """A sound model that the engine cannot run."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_unicode(prompt: str) -> None:
    """Bytes that were not UTF-8 arrive as lone surrogates, which no tokenizer takes."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not UTF-8 text, at character {error.start}.") from error
