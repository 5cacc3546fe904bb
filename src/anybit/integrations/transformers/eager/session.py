"""One sequence on the eager route: its cache, and where its prompt is cut into chunks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybit.integrations.transformers.eager import caches
from anybit.integrations.transformers.eager.generation import Generation
from anybit.integrations.transformers.eager.prefixes import Match, Prefix, Prefixes, Snapshot
from anybit.integrations.transformers.eager.traits import Traits
from anybit.ir.step import PAGE_TOKENS

# A prompt's last tokens open the answer, and many templates write them otherwise in the next turn.
_OPENING_TOKENS = 16
_MOST_SNAPSHOTS = 8


class Session:
    def __init__(
        self, module: Any, traits: Traits, prompt: list[int], adapter: int, prefixes: Prefixes
    ) -> None:
        self.adapter, self._traits, self._prompt_length = adapter, traits, len(prompt)
        self._is_long = len(prompt) > traits.short_context
        self._least = traits.short_context + 1 if self._is_long else 0  # of its first chunk
        match = Match()
        if not traits.reads_whole:  # the last token is always computed, for its logits
            match = prefixes.find((adapter, self._is_long), np.array(prompt[:-1], np.int64))
        ids = torch.tensor([prompt])
        room = max(1, traits.context - len(prompt))
        self.generation = Generation(module, ids, torch.ones_like(ids), room)
        self.computed = 0
        self.snapshots: dict[int, Snapshot] = {}
        if match.prefix and match.reach >= max(PAGE_TOKENS, self._least):
            self.computed = match.reach
            self.generation.resume(match.prefix.cache_at(match.reach), match.reach)
            self.snapshots = {
                at: each for at, each in match.prefix.snapshots.items() if at <= match.reach
            }
        # Where later prompts may part from this one.
        self._forks = [len(prompt) - _OPENING_TOKENS] if traits.needs_snapshots else []
        if traits.needs_snapshots and match.shared >= self.computed + PAGE_TOKENS:
            self._forks.append(match.shared)

    @property
    def is_decoding(self) -> bool:
        return self.computed >= self._prompt_length

    def chunk_length(self, most: int) -> int:
        """Of the prompt's next. The cuts ignore other requests, and so the rounding does."""
        if self._traits.reads_whole:
            return self._prompt_length
        start = max(self.computed, self._least - 1)
        forks = (each for each in self._forks if each >= PAGE_TOKENS and each > start)
        return min(self._prompt_length, (start // most + 1) * most, *forks) - self.computed

    def compute(self, ids: list[int]) -> Tensor | None:
        """Returns the last token's logits, unless the prompt goes on."""
        generation, was_decoding = self.generation, self.is_decoding
        self.computed += len(ids)
        if was_decoding:  # there are several after a preemption
            for token in ids:
                generation.append([token])
                logits = generation.finish()
            return logits[0]
        if self.is_decoding:
            return generation.finish()[0]
        generation.compute(self.computed)
        if self._traits.needs_snapshots:
            self._take_snapshot()
        return None

    def as_prefix(self, tokens: list[int]) -> Prefix | None:
        traits = self._traits
        if traits.reads_whole or self.computed < PAGE_TOKENS:
            return None
        if self._is_long != (self.computed > traits.short_context):
            return None
        computed = np.array(tokens[: self.computed], np.int64)
        kind = self.adapter, self._is_long
        return Prefix(kind, computed, self.generation.cache, self.snapshots)

    def _take_snapshot(self) -> None:
        """Past the limit, the one that is nearest to its predecessor goes, but for the last two."""
        cache = caches.snapshot(self.generation.cache, self.computed)
        self.snapshots[self.computed] = Snapshot(cache, caches.cache_bytes(cache))
        if len(places := sorted(self.snapshots)) > _MOST_SNAPSHOTS:
            nearest = min(range(1, len(places) - 2), key=lambda at: places[at] - places[at - 1])
            del self.snapshots[places[nearest]]
