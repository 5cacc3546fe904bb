"""Runs the core's steps on Transformers' module."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.integrations.transformers.eager.batching import BatchedDecoder, batched_decoder
from anybit.integrations.transformers.eager.generation import running
from anybit.integrations.transformers.eager.prefixes import Prefixes
from anybit.integrations.transformers.eager.session import Session
from anybit.integrations.transformers.eager.traits import Traits
from anybit.ir.step import Chunk


class EagerProgram:
    """Each sequence has a cache of Transformers' to itself. So a page holds nothing: it accounts
    for memory, and a sequence's first page serves as its name."""

    section_seconds: dict[str, float] | None = None

    def __init__(self, modules: Sequence[Any], traits: Traits, vocabulary: int) -> None:
        self.modules = modules  # by the adapters' numbers
        self.traits = traits
        self.prefixes = Prefixes()
        self.sessions: dict[int, Session] = {}  # the next step's, which the scheduler sets
        self._vocabulary = vocabulary

    def start(
        self, prompt: list[int], adapter: int, images: Any = None, unscored: int | None = None
    ) -> Session:
        with running():
            module = self.modules[adapter]
            return Session(module, self.traits, prompt, adapter, self.prefixes, images, unscored)

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        planned, self.sessions = self.sessions, {}
        step = {
            planned.get(chunk[2][0]) or self.start(chunk[0], adapter): chunk[0]
            for chunk, adapter in zip(chunks, adapters or [0] * len(chunks), strict=True)
        }
        with running():
            found = self._decode_together(step)
            logits = [
                found[each] if each in found else each.compute(step[each], chunk[3])
                for each, chunk in zip(step, chunks, strict=True)
            ]
        rows = [
            row
            for own, chunk in zip(logits, chunks, strict=True)
            if own is not None and chunk[3]
            for row in own.cpu().numpy()
        ]
        # A model may have more embeddings than logits, and an adapter more of both.
        result = np.full((len(rows), self._vocabulary), -np.inf, np.float32)
        for padded, row in zip(result, rows, strict=True):
            padded[: len(row)] = row
        return result

    @cached_property
    def decoder(self) -> BatchedDecoder | None:
        return batched_decoder(self.modules[0], self.traits)

    def _decode_together(self, step: dict[Session, list[int]]) -> dict[Session, Tensor]:
        plain = [
            each
            for each, ids in step.items()
            if each.is_decoding and len(ids) == 1 and not each.adapter and not each.places
        ]
        if len(plain) < 2 or not self.decoder:
            return {}
        logits = self.decoder.decode([each.append(*step[each]) for each in plain])
        return dict(zip(plain, logits, strict=True))

    def search(self, prompt: list[int], **options: Any) -> list[list[int]]:
        """The new tokens of whole sequences, for what cannot go step by step, such as beams."""
        module = self.modules[0]
        ids = torch.tensor([prompt], device=module.device)
        with running():
            found = module.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return list(getattr(found, "sequences", found)[:, len(prompt) :].tolist())
