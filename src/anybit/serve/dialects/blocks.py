"""Cuts a reply into blocks of reasoning, text and calls, for dialects that open and close each."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from anybit.engine.replies.events import Arguments, CallStart, Event, Reasoning
from anybit.serve.generation import End, Update, Usage, Writer


@dataclass
class Block:
    call: CallStart | None = None
    is_reasoning: bool = False
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @cached_property
    def arguments(self) -> dict[str, Any] | None:
        """Of a call that is over. None if the model broke it off."""
        try:
            return dict(json.loads(self.text))
        except (ValueError, RecursionError):
            return None

    @property
    def is_broken(self) -> bool:
        return self.call is not None and self.arguments is None


class BlockWriter(Writer):
    """For one choice. A subclass writes each block's events."""

    def __init__(self, shows_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self.end: End | None = None
        self._shows_reasoning = shows_reasoning

    def opened(self, block: Block) -> Iterable[bytes]:
        raise NotImplementedError

    def grown(self, block: Block, piece: str) -> Iterable[bytes]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterable[bytes]:
        """`end` is set only for the last."""
        raise NotImplementedError

    def update(self, update: Update, usage: Usage) -> Iterator[bytes]:
        for event in self._shown(update):
            if block := self._begun_by(event):
                yield from self.closed(self.blocks[-1]) if self.blocks else ()
                self.blocks.append(block)
                yield from self.opened(block)
            if not isinstance(event, CallStart):
                self.blocks[-1].pieces.append(event.text)
                yield from self.grown(self.blocks[-1], event.text)
        self.end = update.end
        if self.end and self.blocks:
            yield from self.closed(self.blocks[-1])

    def read_whole(self, updates: Sequence[Update]) -> None:
        """It leaves out a broken call, whose text follows it anyway."""
        (update,) = updates
        for event in self._shown(update):
            if block := self._begun_by(event):
                self.blocks.append(block)
            if not isinstance(event, CallStart):
                self.blocks[-1].pieces.append(event.text)
        self.blocks, self.end = [each for each in self.blocks if not each.is_broken], update.end

    def _shown(self, update: Update) -> list[Event]:
        shows_all = self._shows_reasoning
        return [each for each in update.events if shows_all or not isinstance(each, Reasoning)]

    def _begun_by(self, event: Event) -> Block | None:
        if isinstance(event, CallStart):
            return Block(event)
        is_reasoning, last = isinstance(event, Reasoning), self.blocks[-1] if self.blocks else None
        goes_on = last and not last.call and last.is_reasoning == is_reasoning
        return None if goes_on or isinstance(event, Arguments) else Block(None, is_reasoning)
