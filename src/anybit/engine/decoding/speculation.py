"""Guesses the next tokens, so that one step can check several.

Each position is still sampled from the target's own logits, and a guess is kept only where it
equals that sample. So the output is exactly what it would be without speculation, seed for seed.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from anybit.engine.scheduling.scheduler import Work
from anybit.engine.scheduling.sequence import Sequence
from anybit.ir.step import PAGE_TOKENS, Runnable

_LONGEST_MATCH = 16
_CANDIDATES = 8  # the most recent places that are compared


def _moved(average: float, sample: float, rate: float = 0.1) -> float:
    return average + rate * (sample - average)


class _Costs:
    """What a step costs, in units of a step of one token. Measured, since CPUs differ."""

    def __init__(self) -> None:
        self.step_seconds = 0.0
        self.each_token = 0.3  # for each token past the first

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self.step_seconds = _moved(self.step_seconds or seconds, seconds)
        elif not self.step_seconds:
            self.step_seconds = seconds / (1 + self.each_token * (tokens - 1))
        elif tokens <= 32:
            # Bounded, or one slow step could end speculation, and with it these measurements.
            sample = min(0.6, max(0.02, (seconds / self.step_seconds - 1) / (tokens - 1)))
            self.each_token = _moved(self.each_token, sample)

    def worth_checking(self, chances: Iterable[float], batch: int, extra_cost: float = 0) -> int:
        """How many guesses raise the expected tokens a second, given each one's chance."""
        gain, cost, survival, count = float(batch), 1 + self.each_token * (batch - 1), 1.0, 0
        for chance in chances:
            survival *= chance
            if survival * cost <= (self.each_token + extra_cost) * gain:
                break
            gain, cost, count = gain + survival, cost + self.each_token + extra_cost, count + 1
        return count


@dataclass
class _Lookup:
    """Finds where a sequence's last tokens occurred before."""

    ends: dict[tuple[int, int], list[int]] = field(default_factory=dict)  # by the pair before them
    indexed: int = 2
    guess: tuple[int, int, list[int]] | None = None  # its position, the match's length, the tokens

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """Its length, and the position that follows it."""
        for end in range(self.indexed, len(tokens)):
            self.ends.setdefault((tokens[end - 2], tokens[end - 1]), []).append(end)
        self.indexed = max(2, len(tokens))
        best = 0, 0
        for end in (
            self.ends.get((tokens[-2], tokens[-1]), [])[-_CANDIDATES:] if len(tokens) > 2 else ()
        ):
            length = 2
            while (
                length < min(end, _LONGEST_MATCH)
                and tokens[end - length - 1] == tokens[-length - 1]
            ):
                length += 1
            best = max(best, (length, end))
        return best


class _NGrams:
    """Guesses that text goes on as it did before.

    Every guess is scored against what followed, whether or not a step checked it, so the chances
    stay current at no cost.
    """

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()
        # That the next token follows a match of this length too.
        self._chances = [
            min(0.95, length / (length + 3) + 0.007 * length)
            for length in range(_LONGEST_MATCH + 1)
        ]

    def guess(self, sequence: Sequence, most: int) -> tuple[list[int], list[float]]:
        lookup, tokens = self._lookups.setdefault(sequence, _Lookup()), sequence.tokens
        if lookup.guess:
            self._score(tokens, *lookup.guess)
        length, end = lookup.longest_match(tokens)
        # A match may run into the tokens being guessed, as when a line repeats.
        guesses = [tokens[end + i % (len(tokens) - end)] for i in range(most)] if length else []
        for span in sequence.spans_in(end, end + most):  # whose placeholders may be no token's id
            del guesses[max(0, span.start - end) :]
        lookup.guess = len(tokens), length, guesses
        return guesses, [
            self._chances[min(length + i, _LONGEST_MATCH)] for i in range(len(guesses))
        ]

    def _score(self, tokens: list[int], position: int, length: int, guesses: list[int]) -> None:
        for offset, (guess, actual) in enumerate(zip(guesses, tokens[position:], strict=False)):
            index = min(length + offset, _LONGEST_MATCH)
            self._chances[index] = _moved(self._chances[index], guess == actual, 0.05)
            if guess != actual:
                return


class _Draft:
    """A smaller model's greedy tokens. Its cache uses the same block numbers as the target's."""

    def __init__(
        self, program: Runnable, max_num_tokens: int, vocabulary: int, context: int
    ) -> None:
        self._program = program
        self._max_num_tokens = max_num_tokens
        self._vocabulary = vocabulary
        self._context = context
        # For each sequence, the blocks that it had, and how many tokens they hold for this model.
        self._progress: WeakKeyDictionary[Sequence, tuple[list[int], int]] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # digests of the full blocks that it has written
        self.step_seconds = 0.0
        self.chance = 0.7

    def guess(self, sequence: Sequence, most: int, least_confidence: float) -> list[int]:
        if max(sequence.tokens) >= self._vocabulary or len(sequence.tokens) + most > self._context:
            return []
        position, guesses = self._cached(sequence), list[int]()
        pending = sequence.tokens[position:]
        while len(guesses) < most:
            now, pending = pending[: self._max_num_tokens], pending[self._max_num_tokens :]
            start = time.perf_counter()
            logits = self._program.run([(now, position, sequence.blocks, 1)])[0, : self._vocabulary]
            if len(now) <= 2:
                seconds = time.perf_counter() - start
                self.step_seconds = _moved(self.step_seconds or seconds, seconds)
            position += len(now)
            if not pending:
                pending = [int(logits.argmax())]
                if not np.exp(logits - logits[pending[0]]).sum() * least_confidence < 1:
                    break
                guesses += pending
        self._progress[sequence] = sequence.blocks, len(sequence.tokens)
        self._contents.update(zip(sequence.blocks, sequence.digests, strict=False))
        return guesses

    def _cached(self, sequence: Sequence) -> int:
        blocks, position = self._progress.get(sequence, (None, 0))
        if blocks is not sequence.blocks:  # it is new, or was preempted
            position = 0
            for block, digest in zip(sequence.blocks, sequence.digests, strict=False):
                if self._contents.get(block) != digest:
                    break
                position += PAGE_TOKENS
        return min(position, len(sequence.tokens) - 1)


class Speculator:
    """Uses n-grams where they promise more than they cost, and else the draft model, if any."""

    def __init__(self, max_tokens: int, draft: tuple[Runnable, int, int, int] | None) -> None:
        self._max_tokens = max_tokens
        self._costs = _Costs()
        self._ngrams = _NGrams()
        self._draft = _Draft(*draft) if draft else None
        self._planned: dict[Sequence, list[int]] = {}  # by n-grams, for the coming step
        self._drafted: set[Sequence] = set()

    def wanted(self, sequence: Sequence, batch: int) -> int:
        guesses, chances = self._ngrams.guess(sequence, self._max_tokens)
        if count := self._costs.worth_checking(chances, batch):
            self._planned[sequence] = guesses
            return count
        if self._draft is None or not self._costs.step_seconds:
            return 0
        cost = self._draft.step_seconds / self._costs.step_seconds
        count = self._costs.worth_checking([self._draft.chance] * self._max_tokens, batch, cost)
        if not count:  # hope returns slowly, so that it tries again now and then
            self._draft.chance = _moved(self._draft.chance, 0.9, 0.005)
        return count

    def guess(self, work: Work) -> list[int]:
        planned = self._planned.pop(work.sequence, None)
        if planned is not None or not work.spare or self._draft is None:
            return (planned or [])[: work.spare]
        self._drafted.add(work.sequence)
        guesses = self._draft.guess(work.sequence, work.spare, self._costs.each_token)
        if not guesses:
            self._draft.chance = _moved(self._draft.chance, 0.3, 0.03)
        return guesses

    def observe_guesses(self, sequence: Sequence, made: int, kept: int) -> None:
        if self._draft and sequence in self._drafted:
            for index in range(min(made, kept + 1)):
                self._draft.chance = _moved(self._draft.chance, index < kept, 0.05)

    def observe_step(self, tokens: int, seconds: float, decodes_only: bool) -> None:
        self._drafted.clear()
        if decodes_only:
            self._costs.observe(tokens, seconds)
