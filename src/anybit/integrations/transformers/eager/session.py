"""One sequence on the eager route: its cache, and where its prompt is cut into chunks."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.engine.images import EagerImages
from anybit.integrations.transformers.eager import caches
from anybit.integrations.transformers.eager.generation import Generation
from anybit.integrations.transformers.eager.prefixes import Match, Prefix, Prefixes, Snapshot
from anybit.integrations.transformers.eager.traits import Traits
from anybit.ir.step import PAGE_TOKENS

# A prompt's last tokens open the answer, and many templates write them otherwise in the next turn.
_OPENING_TOKENS = 16
_MOST_SNAPSHOTS = 8
# Going on a token at a time beats reading a prompt afresh only where little of it is new.
_FEW_TOKENS, _SLOWDOWN = 64, 8


class Session:
    def __init__(
        self,
        module: Any,
        traits: Traits,
        prompt: list[int],
        adapter: int,
        prefixes: Prefixes,
        images: EagerImages | None = None,
        unscored: int | None = None,
    ) -> None:
        """It reuses nothing past `unscored`, from where each position's logits are wanted."""
        self.adapter, self._traits, self._prompt_length = adapter, traits, len(prompt)
        self.places = images.places if images else ()
        self._is_long = len(prompt) > traits.short_context
        self._reads_whole = traits.reads_whole or bool(images and images.reads_whole)
        match = Match()
        if not self._reads_whole:  # the last token is always computed, for its logits
            match = prefixes.find((adapter, self._is_long), self._contents(prompt)[:-1][:unscored])
        least = traits.short_context + 1 if self._is_long else 0
        start = match.reach if match.reach >= max(PAGE_TOKENS, least) else 0
        if traits.continues_singly and len(prompt) - start > max(_FEW_TOKENS, start // _SLOWDOWN):
            start = 0
        inputs: dict[str, Any] | None = {}
        if images and (inputs := images.model_inputs(start)) is None:
            start, inputs = 0, images.model_inputs()
        ids, inputs = torch.tensor([prompt]), inputs or {}
        images_end = max((each.end for each in self.places), default=0)
        room = max(1, traits.context - len(prompt))
        self.generation = Generation(module, ids, torch.ones_like(ids), room, images_end, **inputs)
        self.computed = start
        self.snapshots: dict[int, Snapshot] = {}
        if match.prefix and start:
            self.generation.resume(match.prefix.cache_at(start), start)
            self.snapshots = {
                at: each for at, each in match.prefix.snapshots.items() if at <= start
            }
        # The first chunk holds all the images, and for LongRoPE passes the short context.
        self._first_cut = len(prompt) if self._reads_whole else max(least, images_end)
        if traits.continues_singly and not start and unscored is None:
            self._first_cut = max(self._first_cut, len(prompt) - _OPENING_TOKENS)
        self._next_cut = 0
        # Where later prompts may part from this one.
        self._forks = [len(prompt) - _OPENING_TOKENS] if traits.needs_snapshots else []
        if traits.needs_snapshots and match.shared >= start + PAGE_TOKENS:
            self._forks.append(match.shared)

    @property
    def is_decoding(self) -> bool:
        return self.computed >= self._prompt_length

    def chunk_length(self, step: int, most: int) -> int:
        """Of the prompt's next. The cuts are at multiples of `step`, whatever else a step holds,
        unless `most` is less."""
        start = max(self.computed, self._first_cut - 1)
        forks = (each for each in self._forks if each >= PAGE_TOKENS and each > start)
        self._next_cut = min(self._prompt_length, (start // step + 1) * step, *forks)
        return min(self._next_cut, max(self._first_cut, self.computed + most)) - self.computed

    def compute(self, ids: list[int], outputs: int) -> Tensor | None:
        """Returns [outputs, vocabulary] logits, of the last tokens."""
        if self.is_decoding:
            for token in ids[:-1]:  # after a preemption
                self.append(token).finish()
            return self.append(ids[-1]).finish()
        self.computed += len(ids)
        generation, last = self.generation, list[Tensor]()
        kept: list[Tensor] = []
        generation.kept_logits = kept if outputs > self.is_decoding else None
        if self.is_decoding:
            last.append(generation.finish())
        else:
            generation.compute(self.computed)
            if self._traits.needs_snapshots and self.computed == self._next_cut:
                self._take_snapshot()
        generation.kept_logits = None
        if not kept:
            return next(iter(last), None)
        scored = torch.cat(kept)[-outputs:][: outputs - len(last)]
        return torch.cat([scored.float(), *last])

    def append(self, token: int) -> Generation:
        """For a token that the caller will compute."""
        self.computed += 1
        self.generation.append([token])
        return self.generation

    def as_prefix(self, tokens: list[int]) -> Prefix | None:
        traits = self._traits
        if self._reads_whole or self.computed < PAGE_TOKENS:
            return None
        if self._is_long != (self.computed > traits.short_context):
            return None
        computed = self._contents(tokens)[: self.computed]
        kind = self.adapter, self._is_long
        return Prefix(kind, computed, self.generation.cache, self.snapshots)

    def _contents(self, tokens: list[int]) -> NDArray[np.int64]:
        """The ids, shifted below zero by each image's digest. A place may hold text too."""
        contents = np.array(tokens, np.int64)
        for each in self.places:
            contents[each.start : each.end] -= 2**32 + int.from_bytes(each.digest[:8]) // 4
        return contents

    def _take_snapshot(self) -> None:
        """Past the limit, the one that is nearest to its predecessor goes, but for the last two."""
        cache = caches.snapshot(self.generation.cache, self.computed)
        self.snapshots[self.computed] = Snapshot(cache, caches.cache_bytes(cache))
        if len(places := sorted(self.snapshots)) > _MOST_SNAPSHOTS:
            nearest = min(range(1, len(places) - 2), key=lambda at: places[at] - places[at - 1])
            del self.snapshots[places[nearest]]
