"""Holds calls to strict tools to their schemas, where the model may also answer with text."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from anybit.engine.decoding.sampler import Logits
from anybit.engine.params import checked_schema
from anybit.engine.scheduling.request import Constraint
from anybit.errors import AnybitError
from anybit.serve.bodies import Function
from anybit.serve.reader import END_THINK, THINK
from anybit.serve.tools import ToolFormat, call_schema


def strict_schema(functions: Iterable[Function]) -> dict[str, Any]:
    """Of one call. A function that is not strict takes any arguments."""
    anything = {"parameters": {"type": "object"}}
    held = [each if each.strict else each.model_copy(update=anything) for each in functions]
    return checked_schema(call_schema(held))


class LazyConstraint:
    """The model writes freely until it opens a call. Then `call` holds it to one valid call, which
    ends the answer. The opening is found where `AnswerReader` finds it."""

    def __init__(
        self,
        call: Constraint,
        tools: ToolFormat,
        spell: Callable[[int], bytes],
        encode: Callable[[bytes], list[int]],
        may_think: bool,
        is_thinking: bool,
    ) -> None:
        self._call, self._tools, self._spell, self._encode = call, tools, spell, encode
        self._may_think, self._is_thinking = may_think, is_thinking
        self._text = b""
        self._is_in_call = False

    @property
    def is_complete(self) -> bool:
        return self._is_in_call and self._call.is_complete

    def copy(self) -> Self:
        other = copy.copy(self)
        other._call = self._call.copy()
        return other

    def restrict(self, logits: Logits, stops: Iterable[int]) -> Logits:
        return self._call.restrict(logits, stops) if self._is_in_call else logits

    def advance(self, token: int) -> None:
        if self._is_in_call:
            return self._call.advance(token)
        self._text += self._spell(token)
        if (begun := self._call_so_far()) is None:
            return
        self._is_in_call = True
        # The token that opened the call may have begun it too. If it did so wrongly, the text
        # will be no call, and comes back as content.
        with suppress(AnybitError):
            call = self._call.copy()
            for each in self._encode(begun.lstrip()):
                call.advance(each)
            self._call = call

    def _call_so_far(self) -> bytes | None:
        content = self._text.lstrip()
        if self._is_thinking or (self._may_think and content.startswith(THINK.encode())):
            content = content.partition(END_THINK.encode())[2].lstrip()
        if self._tools.starts_bare and content.startswith(b"{"):
            return content
        for marker in self._tools.markers:
            if (at := content.find(marker.encode())) >= 0:
                return content[at + len(marker.encode()) :]
        return None
