"""Carries special tokens that a user typed through a chat template, so that they stay text."""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from anybit.errors import InputError

_MAX_DEPTH = 64


class Disguise:
    """Each one is replaced by a word that nobody can guess and that no template changes."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._tokens = special_tokens
        self._pattern = _any_of(tuple(special_tokens))
        self._word = secrets.token_hex(8)
        self._hidden: dict[str, int] = {}

    @property
    def was_needed(self) -> bool:
        return bool(self._hidden)

    def hide(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise InputError(f"The messages or tools are nested more than {_MAX_DEPTH} deep.")
        if isinstance(value, str):
            return self._pattern.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(each, depth + 1) for each in value]
        return value

    def encode(self, rendered: str, encode_literally: Callable[[str], list[int]]) -> list[int]:
        typed, ids = list(self._hidden), []
        for index, piece in enumerate(self._pattern.split(rendered)):
            if index % 2:
                ids.append(self._tokens[piece])
            elif piece:
                ids += encode_literally(
                    re.sub(rf"{self._word}(\d+)x", lambda found: typed[int(found[1])], piece)
                )
        return ids

    def _stand_in(self, found: re.Match[str]) -> str:
        return f"{self._word}{self._hidden.setdefault(found[0], len(self._hidden))}x"


@lru_cache(maxsize=8)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
