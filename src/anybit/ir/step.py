"""What the engine asks of a program, whichever backend runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anybit.ir.graph import Graph, Matrix, Update

# The C++ engine is compiled with the same two numbers.
PAGE_TOKENS = 16
MAX_HEAD_DIM = 512

# Token ids, the first one's position, the sequence's pages, and how many last tokens need logits.
Chunk = tuple[list[int], int, list[int], int]


@dataclass(frozen=True)
class Capacity:
    tokens: int  # in one step
    outputs: int
    positions: int
    pages: int


class Runnable(Protocol):
    section_seconds: dict[str, float] | None  # set it to {} to time each section

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        """Returns [outputs, vocabulary] logits, which the next run may overwrite.

        `adapters` has each chunk's, counted from 1, with 0 for none. It may be left empty.
        """


class Program(Runnable, Protocol):
    """A graph, with a KV cache of its own. The graph's last value is its logits."""

    def __init__(
        self,
        graph: Graph,
        capacity: Capacity,
        kv_cache_dtype: str,
        exact: bool,
        device: torch.device,
    ) -> None: ...

    @staticmethod
    def dense_matrix(weight: Tensor, device: torch.device) -> Matrix:
        """A float weight, in the layout that this program reads."""

    @staticmethod
    def pack_updates(updates: Sequence[Update | None], device: torch.device) -> Any:
        """Each adapter's update to one matrix, in the layout that this program reads."""

    @staticmethod
    def head_page_bytes(head_dim: int, kv_cache_dtype: str) -> int:
        """Of one head's keys and values."""


def page_bytes(program: type[Program], graph: Graph, kv_cache_dtype: str) -> int:
    """Over all layers."""
    total = 0
    for node in graph.nodes:
        if node.operation == "attention":
            head_dim = node.settings["head_dim"]
            heads = node.inputs[1].width // head_dim
            total += heads * program.head_page_bytes(head_dim, kv_cache_dtype)
    return total


def table_limits(graph: Graph, capacity: Capacity) -> tuple[int, int]:
    """How many token ids and positions the graph's embeddings have rows for."""
    limits: dict[bool, list[int]] = {False: [2**31], True: [capacity.positions]}
    for node in graph.nodes:
        if table := node.settings.get("table"):
            limits[node.settings.get("by_position", False)].append(table.whole_rows)
    return min(limits[False]), min(limits[True])
