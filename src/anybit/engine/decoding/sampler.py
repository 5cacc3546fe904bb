"""Chooses one request's tokens from logits, with the filters in Transformers' order."""

import math
import random
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from anybit.engine.params import SamplingParams
from anybit.errors import AnybitError

Logits = NDArray[np.float32]
# Sets the scores of some tokens to -inf.
Filter = Callable[[NDArray[np.float64]], NDArray[np.float64]]


class Sampler:
    """It draws one random number a token, so a seed gives the same text in any batch."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        index: int,
        last_filter: Filter | None = None,
    ) -> None:
        self._params, self._last_filter = params, last_filter
        self._random = random.Random(None if params.seed is None else f"{params.seed} {index}")
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts: dict[int, int] = {}

    def choose(self, logits: Logits) -> int:
        scores = self._adjusted(logits)
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            raise AnybitError("logit_bias bans every token that may follow.")
        if self._params.temperature:
            token = self._draw(
                (scores - scores[token]).astype(np.float64) / max(self._params.temperature, 1e-30)
            )
        if self._seen is not None:
            self._seen.add(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        return token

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

    def _draw(self, scores: NDArray[np.float64]) -> int:
        """The best score is 0."""
        p, tokens = self._params, None
        if p.top_k and p.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -p.top_k)[-p.top_k])
            scores = scores[tokens]
        weights = np.exp(scores)
        floor = p.min_p or 0
        if p.top_p is not None and p.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, p.top_p))
        if self._last_filter:
            weights = np.exp(self._last_filter(np.where(weights >= floor, scores, -np.inf)))
        kept = np.flatnonzero(weights >= floor) if floor else None
        totals = np.cumsum(weights if kept is None else weights[kept])
        index = int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        index = index if kept is None else int(kept[index])
        return index if tokens is None else int(tokens[index])


def _nucleus_floor(weights: NDArray[np.float64], share: float) -> float:
    """The least weight among the fewest tokens that hold this share of the total."""
    total = weights.sum()
    # All tokens below this bound together hold less than the share left out, so need no sorting.
    falling = np.sort(weights[weights >= min(1, (1 - share) * total / len(weights))])[::-1]
    return float(
        falling[min(int(np.searchsorted(np.cumsum(falling), share * total)), len(falling) - 1)]
    )


def top_logprobs(logits: Logits, token: int, count: int) -> dict[int, float]:
    """Of the model's own distribution, before any penalty or filter."""
    shifted = logits - logits.max()
    count = min(count, len(logits))
    likeliest = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    return {
        each: float(shifted[each]) - total
        for each in sorted({token, *likeliest}, key=lambda each: -shifted[each])
    }
