"""Holds a reply to its grammars, each from the place where it begins to apply."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from anybit.engine.decoding.grammar import Constraint, restrict_to_any
from anybit.engine.decoding.sampler import Logits
from anybit.engine.replies.events import CallStart
from anybit.engine.replies.reader import Expected, ReplyReader
from anybit.engine.text.detokenizer import Detokenizer
from anybit.errors import AnybitError


@dataclass(frozen=True, kw_only=True)
class Rules:
    expected: Expected
    detokenizer: Callable[[], Detokenizer]
    answers: Sequence[Constraint] = ()  # one of which holds from the end of the reasoning
    opening: Constraint | None = None  # of the reasoning, which may come before them
    calls: Constraint | None = None  # holds from where the model opens a call by itself
    is_strict: bool = False  # no call may escape that
    budget: int | None = None  # tokens of reasoning
    cut: Sequence[int] = ()  # the tokens that end it
    reopening: Sequence[int] = ()  # two that would begin it again


class Guide:
    """It finds those places with a reader of its own, so it agrees with the caller's."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._reader, self._detokenizer = ReplyReader(rules.expected), rules.detokenizer()
        self._live: list[Constraint] = []  # the grammars that the text still fits
        self._cut: list[int] = []
        self._reasoned, self._last, self._tail = 0, -1, ""
        self._has_tried_call = False
        if self._reader.is_reasoning:
            self._check_budget()
        else:
            self._live = [each.copy() for each in (*rules.answers, rules.opening) if each]

    def copy(self) -> "Guide":
        """For another completion, before either has begun."""
        return Guide(self._rules)

    @property
    def is_complete(self) -> bool:
        is_over = bool(self._live) and all(each.is_complete for each in self._live)
        return is_over or self._reader.is_full

    def restrict(self, logits: Logits, stops: Iterable[int]) -> Logits:
        rules = self._rules
        if self._cut:
            logits = np.full_like(logits, -np.inf)
            logits[self._cut[0]] = 0
        elif self._live:
            return restrict_to_any(self._live, logits, stops)
        elif rules.answers:  # it is reasoning, and must go on to the answer
            logits = logits.copy()
            logits[[each for each in stops if each < len(logits)]] = -np.inf
        elif self._is_spent and rules.reopening and self._last == rules.reopening[0]:
            logits = logits.copy()
            logits[rules.reopening[1]] = -np.inf
        return logits

    def advance(self, token: int) -> None:
        reader, was_reasoning = self._reader, self._reader.is_reasoning
        if len(self._live) > 1:
            self._live = [each for each in self._live if each.allows(token)]
        for each in self._live:
            each.advance(token)
        piece = self._detokenizer.push(token, last=False)
        events = reader.read(piece, is_last=False)
        self._last, self._tail = token, self._tail[-64:] + piece
        self._reasoned += was_reasoning
        del self._cut[:1]
        if reader.is_reasoning:
            self._live = []
            self._check_budget()
        elif was_reasoning:
            self._begin_answer()
        if self._rules.calls and not self._live:
            self._watch_for_call(self._rules.calls)
            if self._rules.is_strict and any(isinstance(each, CallStart) for each in events):
                raise AnybitError("The model began a call in a way that cannot be held. Try again.")

    @property
    def _is_spent(self) -> bool:
        return self._rules.budget is not None and self._reasoned >= self._rules.budget

    def _check_budget(self) -> None:
        if self._is_spent and not self._cut:
            self._cut = list(self._rules.cut)

    def _begin_answer(self) -> None:
        """The token that ended the reasoning may have begun the answer too."""
        thinking = self._rules.expected.thinking
        begun = self._tail.rpartition(thinking.closing)[2] if thinking else ""
        begun, self._cut = self._reader.open_call or begun, []
        self._live = [found for each in self._rules.answers if (found := each.after(begun))]
        if self._rules.answers and not self._live:
            raise AnybitError("The model began its answer in a way that cannot be held. Try again.")

    def _watch_for_call(self, calls: Constraint) -> None:
        if (begun := self._reader.open_call) is not None and not self._has_tried_call:
            self._live = [found] if (found := calls.after(begun)) else []
        self._has_tried_call = begun is not None
