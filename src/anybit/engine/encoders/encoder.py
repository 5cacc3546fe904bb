"""Runs an embedding model or a reranker over many texts."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from anybit.backends.placement import Placement
from anybit.engine.config import EngineConfig
from anybit.engine.core import CLOSED
from anybit.engine.encoders.inputs import EncoderInputs, Tokens, as_list, is_token_id
from anybit.engine.encoders.modules import STAGES, Stage
from anybit.engine.encoders.recipe import Recipe
from anybit.engine.text.tokenizer import Tokenizer
from anybit.engine.values import flag, number
from anybit.errors import AnybitError, InputError, UnsupportedModelError

Texts = str | Sequence[int] | Iterable[str | Sequence[int]]


class Backbone(Protocol):
    """The transformer, with its classifier if the recipe's task has one."""

    placement: Placement
    vocabulary: int
    positions: int | None
    width: int  # of a token's state, or of a text's scores
    pads: bool  # each text of a batch costs as much as the longest

    def run(self, batch: Sequence[Tokens]) -> Sequence[Tensor]:
        """Each text's [tokens, width] states or [width] scores, until the next run."""


@dataclass(frozen=True)
class RankedDocument:
    index: int  # in the documents that were given
    score: float
    text: str


class Encoder:
    """Threads that share one take turns, a batch at a time.

    `embed` and `rerank` are `inputs`, which tokenizes, and then `vectors` or `scores`.
    """

    lockstep = None  # it is never split

    def __init__(
        self,
        folder: Path,
        config: EngineConfig,
        recipe: Recipe,
        tokenizer: Tokenizer,
        backbone: Backbone,
        name: Literal["native", "eager"],
        reason: str,
    ) -> None:
        self.name, self.reason = name, reason
        self.device, self.device_reason = backbone.placement.device, str(backbone.placement)
        self.ranks, self.prompts = recipe.ranks, dict(recipe.prompts)
        asked = config.max_input_len or config.max_seq_len
        self.inputs = EncoderInputs(
            folder, tokenizer, recipe, backbone.vocabulary, backbone.positions, asked
        )
        window = self.inputs.window
        self.config = replace(config, max_input_len=window, max_seq_len=window)
        self._recipe, self._lock = recipe, threading.Lock()
        self._backbone: Backbone | None = backbone
        width = backbone.width * (len(recipe.pooling.modes) if recipe.pooling else 1)
        self._stages: list[Stage] = []
        for kind, place in recipe.stages:
            self._stages.append(STAGES[kind](place, width))
            width = self._stages[-1].width
        if recipe.ranks and width != 1:
            raise UnsupportedModelError(
                f"This cross-encoder gives {width} scores for a pair, and ranking needs one."
            )
        self._width, self.dimensions = width, min(recipe.dimensions or width, width)

    def close(self) -> None:
        with self._lock:
            self._backbone = None

    def refusal(self, verb: str) -> InputError:
        own = "is a reranker" if self.ranks else "is an embedding model"
        call = "rerank(query, documents)" if self.ranks else "embed(texts)"
        return InputError(f"This model {own}, and does not {verb}. Use Engine.{call}.")

    def embed(
        self,
        texts: Texts,
        prompt: str | None,
        prompt_name: str | None,
        truncate: bool,
        dimensions: int | None,
        normalize: bool,
    ) -> NDArray[np.float32]:
        if self.ranks:
            raise self.refusal("embed texts")
        items: list[Any] = [texts] if isinstance(texts, str) else as_list(texts, "texts")
        are_ids = bool(items) and all(map(is_token_id, items))
        inputs = self.inputs.texts(
            [items] if are_ids else items, prompt, prompt_name, flag("truncate", truncate)
        )
        vectors = self.vectors(inputs, dimensions, normalize)
        return vectors[0] if are_ids or isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None,
        prompt: str | None,
        prompt_name: str | None,
        truncate: bool,
    ) -> list[RankedDocument]:
        if not self.ranks:
            raise self.refusal("rerank")
        count = None if top_k is None else number("top_k", top_k, 1, whole=True)
        texts = as_list(documents, "documents")
        pairs = self.inputs.pairs(query, texts, prompt, prompt_name, flag("truncate", truncate))
        scores = self.scores(pairs).tolist()
        order = sorted(range(len(texts)), key=lambda index: -scores[index])
        return [RankedDocument(index, scores[index], texts[index]) for index in order[:count]]

    def vectors(
        self, inputs: Sequence[Tokens], dimensions: int | None = None, normalize: bool = False
    ) -> NDArray[np.float32]:
        """[inputs, dimensions]. Vectors that had unit length have it again once they are cut."""
        normalize = flag("normalize", normalize)
        if dimensions is not None:
            dimensions = number("dimensions", dimensions, 1, self._width, whole=True)
            normalize |= any(kind == "Normalize" for kind, _ in self._recipe.stages[-1:])
        vectors = self._run(inputs)[:, : dimensions or self.dimensions]
        return (functional.normalize(vectors) if normalize else vectors).contiguous().numpy()

    def scores(self, inputs: Sequence[Tokens]) -> NDArray[np.float32]:
        scores, activate = self._run(inputs)[:, 0], self._recipe.activation
        return (activate(scores) if activate else scores).numpy()

    @torch.no_grad()
    def _run(self, inputs: Sequence[Tokens]) -> Tensor:
        results = torch.empty(len(inputs), self._width, dtype=torch.float32, device="cpu")
        pool = self._recipe.pooling
        for indices in self._batches(inputs, self._open().pads):
            batch = [inputs[index] for index in indices]
            with self._lock:
                found = self._open().run(batch)
                if pool:
                    pairs = zip(found, batch, strict=True)
                    found = [pool(states.float(), each.prompt_tokens) for states, each in pairs]
                rows = torch.stack(list(found)).to(results)
            for stage in self._stages:
                rows = stage.apply(rows)
            if not rows.isfinite().all():
                raise AnybitError("The model gave NaN or infinity. Its weights may be damaged.")
            results[indices] = rows
        return results

    def _batches(self, inputs: Sequence[Tokens], pads: bool) -> Iterator[list[int]]:
        """Longest first, so that padding is small. A text past `max_num_tokens` runs alone."""
        batch: list[int] = []
        tokens = 0
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids)):
            cost = len(inputs[batch[0] if batch and pads else index].ids)
            is_full = len(batch) == self.config.max_batch_size
            if batch and (is_full or tokens + cost > self.config.max_num_tokens):
                yield batch
                batch, tokens, cost = [], 0, len(inputs[index].ids)
            batch.append(index)
            tokens += cost
        if batch:
            yield batch

    def _open(self) -> Backbone:
        if self._backbone is None:
            raise AnybitError(CLOSED)
        return self._backbone
