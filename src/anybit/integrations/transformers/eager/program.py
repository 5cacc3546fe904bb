"""Runs the core's steps on Transformers' module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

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

    def start(self, prompt: list[int], adapter: int) -> Session:
        with running():
            return Session(self.modules[adapter], self.traits, prompt, adapter, self.prefixes)

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        planned, self.sessions = self.sessions, {}
        rows = []
        with running():
            for (ids, _, pages, outputs, *_), adapter in zip(
                chunks, adapters or [0] * len(chunks), strict=True
            ):
                logits = (planned.get(pages[0]) or self.start(ids, adapter)).compute(ids)
                rows += [logits] * outputs
        # A model may have more embeddings than logits, and an adapter more of both.
        result = np.full((len(rows), self._vocabulary), -np.inf, np.float32)
        for row, logits in zip(result, rows, strict=True):
            row[: len(logits)] = logits.cpu().numpy()
        return result

    def search(self, prompt: list[int], **options: Any) -> list[list[int]]:
        """The new tokens of whole sequences, for what cannot go step by step, such as beams."""
        module = self.modules[0]
        ids = torch.tensor([prompt], device=module.device)
        with running():
            found = module.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return list(getattr(found, "sequences", found)[:, len(prompt) :].tolist())
