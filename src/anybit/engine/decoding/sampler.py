"""Chooses one request's tokens from logits, with the filters in Transformers' order."""

import math
import random
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from anybit.engine.params import SamplingParams
from anybit.errors import AnybitError

Logits = NDArray[np.float32]
# Sets the scores of some tokens to -inf.
Filter = Callable[[NDArray[np.float64]], NDArray[np.float64]]

_BLOCK = 1024  # tokens that a search of the vocabulary treats as one


class Sampler:
    """It draws one random number a token, so a seed gives the same text in any batch."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        index: int,
        last_filter: Filter | None = None,
        bad_words: Iterable[list[int]] = (),
    ) -> None:
        self._params, self._last_filter = params, last_filter
        self._random = random.Random(None if params.seed is None else f"{params.seed} {index}")
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts: dict[int, int] = {}
        self._written: list[int] = []
        self._bad_words = list(bad_words)
        allowed = params.allowed_token_ids
        self._allowed = None if allowed is None else np.array(allowed)

    def choose(self, logits: Logits) -> int:
        scores = self._without_banned(self._adjusted(logits))
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            bans = ("logit_bias", "allowed_token_ids", "bad_words", "min_tokens")
            names = " with ".join(each for each in bans if getattr(self._params, each))
            raise AnybitError(f"{names or 'The model'} bans every token that may follow.")
        if self._params.temperature:
            token = self._draw(scores, scores[token])
        if self._seen is not None:
            self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        self._written.append(token)
        return token

    def _without_banned(self, scores: Logits) -> Logits:
        written = self._written
        banned = [
            word[-1]
            for word in self._bad_words
            if len(word) == 1 or word[:-1] == written[1 - len(word) :]
        ]
        if len(written) < self._params.min_tokens:
            banned += self._params.stop_token_ids
        if self._allowed is not None:
            scores, every = np.full_like(scores, -np.inf), scores
            scores[self._allowed] = every[self._allowed]
        if banned:
            scores = scores.copy()
            scores[[each for each in banned if each < len(scores)]] = -np.inf
        return scores

    def _adjusted(self, logits: Logits) -> Logits:
        p = self._params
        if not (p.logit_bias or self._seen or p.presence_penalty or p.frequency_penalty):
            return logits
        scores = logits.copy()
        scores[list(p.logit_bias)] += list(p.logit_bias.values())
        if self._seen and p.repetition_penalty:
            seen = np.fromiter(self._seen, np.int64)
            values = scores[seen]
            scores[seen] = np.where(
                values < 0, values * p.repetition_penalty, values / p.repetition_penalty
            )
        if p.presence_penalty or p.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= p.presence_penalty + p.frequency_penalty * counts
        return scores

    def _draw(self, logits: Logits, best: np.float32) -> int:
        """A vocabulary of 250,000 takes only a few passes, in float32 and in place. Sorts and
        running sums of it all would cost half as much as a small model's step."""
        p, tokens = self._params, None
        if p.top_k and p.top_k < len(logits):
            tokens = _likeliest(logits, p.top_k)
            logits = logits[tokens]
        temperature = min(max(p.temperature or 0, 1e-30), 1e30)
        with np.errstate(over="ignore"):
            weights = logits - best
            weights /= temperature
        np.exp(weights, out=weights)
        floor = p.min_p or 0
        if p.top_p is not None and p.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, p.top_p))
        if floor:
            kept = np.flatnonzero(weights >= floor)
            logits, weights = logits[kept], weights[kept]
            tokens = kept if tokens is None else tokens[kept]
        if self._last_filter:
            scores = self._last_filter((logits - best).astype(np.float64) / temperature)
            weights = np.exp(scores - scores.max()).astype(np.float32)
        index = _pick(weights, self._random.random())
        return index if tokens is None else int(tokens[index])


def _likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """That many tokens, and any that tie with the last, in order of id."""
    bound = -np.inf
    if count <= _BLOCK < len(logits):
        # Each column's largest is a different token's, so at least `count` reach the bound.
        largest = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(0)
        bound = np.partition(largest, -count)[-count]
    tokens = np.flatnonzero(logits >= bound)
    scores = logits[tokens]
    return tokens.compress(scores >= np.partition(scores, -count)[-count])


def _pick(weights: Logits, fraction: float) -> int:
    """Where the running sum passes this fraction of the total. It finds the block first."""
    start = 0
    if len(weights) > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        ends = np.cumsum(sums, dtype=np.float64)
        block = int(np.searchsorted(ends, fraction * ends[-1], side="right"))
        past = fraction * ends[-1] - (ends[block - 1] if block else 0)
        start, fraction = block * _BLOCK, min(past / sums[block], 1 - 1e-12)
    totals = np.cumsum(weights[start : start + _BLOCK], dtype=np.float64)
    return start + int(np.searchsorted(totals, fraction * totals[-1], side="right"))


def _nucleus_floor(weights: Logits, share: float) -> float:
    """The least weight among the fewest tokens that hold this share of the total."""
    total = float(weights.sum())
    # All tokens below this bound together hold less than the share left out, so need no sorting.
    falling = np.sort(weights[weights >= min(1, (1 - share) * total / len(weights))])[::-1]
    totals = np.cumsum(falling, dtype=np.float64)
    return float(falling[min(int(np.searchsorted(totals, share * total)), len(falling) - 1)])


def top_logprobs(logits: Logits, token: int, count: int) -> dict[int, float]:
    """Of the model's own distribution, before any penalty or filter."""
    shifted = logits - logits.max()
    best = _likeliest(logits, min(count, len(logits))) if count else np.arange(0)
    likeliest = best[np.argsort(-logits[best], kind="stable")[:count]].tolist()
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    return {
        each: float(shifted[each]) - total
        for each in sorted({token, *likeliest}, key=lambda each: -shifted[each])
    }
