"""What the engine asks of a program, whichever backend runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.ir import ops
from anybit.ir.attention import MAX_HEAD_DIM as MAX_HEAD_DIM
from anybit.ir.attention import Cache
from anybit.ir.graph import Graph
from anybit.ir.values import Matrix, Update

# The C++ engine is compiled with the same numbers.
PAGE_TOKENS = 16
EMBEDDED = -1  # in place of a token id: the step gives this position's embedding
NO_SLOT = -1


class Extras(NamedTuple):
    """What only some models and prompts need to know of a chunk."""

    window_pages: Sequence[int] = ()  # for layers with a window, which otherwise use its pages
    # The slot that holds the recurrent state before the chunk, or NO_SLOT to start from zeros.
    # With None, the step's nth chunk keeps its state in slot n.
    source: int | None = None
    # After how many of its tokens to write the state, and to which slot. Only the last token's
    # may be the source.
    saves: Sequence[tuple[int, int]] = ()
    positions: Sequence[Sequence[int]] = ()  # its tokens', along each of three axes
    spans: Sequence[tuple[int, int]] = ()  # ranges of positions whose tokens see each other


# Token ids, the first one's position, the sequence's pages, and how many last tokens need logits.
Chunk = tuple[list[int], int, list[int], int] | tuple[list[int], int, list[int], int, Extras]

_NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Capacity:
    tokens: int  # in one step
    outputs: int
    positions: int
    pages: int
    window_pages: int | None = None  # by default, as many as `pages`
    states: int = 1  # slots


class Runnable(Protocol):
    section_seconds: dict[str, float] | None  # set it to {} to time each section

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        """Returns [outputs, vocabulary] logits, which the next run may overwrite.

        `adapters` has each chunk's, counted from 1, with 0 for none. It may be left empty.
        """


class GraphRunnable(Runnable, Protocol):
    def run(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[int] = (),
        embeddings: Tensor | None = None,
        hidden_states: bool = False,
    ) -> NDArray[np.float32]:
        """`embeddings` has a row for each EMBEDDED token, in order, like Transformers'
        `inputs_embeds`. With `hidden_states`, the step ends before the head and returns those.
        """


class Program(GraphRunnable, Protocol):
    """A graph, with the memory of its caches."""

    # Its fastest `kv_cache_dtype` that is safe for any model whose layers round their inputs.
    fast_cache_dtype: ClassVar[str]

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
        caches_of: Self | None = None,
    ) -> None:
        """With `caches_of`, a program whose graph has the same caches, the two share them."""

    @staticmethod
    def dense_matrix(weight: Tensor, device: torch.device) -> Matrix:
        """A float weight, in the layout that this program reads."""

    @staticmethod
    def pack_updates(updates: Sequence[Update | None], device: torch.device) -> Any:
        """Each adapter's update to one matrix, in the layout that this program reads."""

    @staticmethod
    def page_bytes(cache: Cache, kv_cache_dtype: str) -> int:
        """One cache's share of a page."""


def extras_of(chunk: Chunk) -> Extras:
    return chunk[4] if len(chunk) == 5 else _NO_EXTRAS


def state_slots(chunk: Chunk, index: int) -> tuple[int, Sequence[tuple[int, int]]]:
    """The source and the saves of a step's nth chunk."""
    if (extras := extras_of(chunk)).source is None:
        return index if chunk[1] else NO_SLOT, [(len(chunk[0]), index)]
    return extras.source, extras.saves


def table_limits(graph: Graph, capacity: Capacity) -> tuple[int, int]:
    """How many token ids and positions the graph's embeddings have rows for."""
    limits: dict[bool, list[int]] = {False: [2**31], True: [capacity.positions]}
    for node in graph.nodes:
        if isinstance(node.op, ops.Embed):
            limits[node.op.by_position].append(node.op.table.whole_rows)
    return min(limits[False]), min(limits[True])


def embedded_rows(graph: Graph, chunks: Sequence[Chunk], embeddings: Tensor) -> list[int]:
    """The step's rows that `embeddings` are for."""
    tokens = (token for ids, *_ in chunks for token in ids)
    rows = [row for row, token in enumerate(tokens) if token == EMBEDDED]
    widths = [node.outputs[0].width for node in graph.nodes if isinstance(node.op, ops.Substitute)]
    if any(embeddings.shape != (len(rows), width) for width in widths):
        raise ValueError("the embeddings do not fit the step's EMBEDDED tokens")
    return rows
