"""A step's chunks as tensors, which reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.ir.step import PAGE_TOKENS, Chunk


@dataclass(frozen=True)
class Batch:
    """Every tensor is int64. A span is a run of one sequence's tokens."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # for each token, its place in the cache
    output_rows: Tensor
    span_starts: Tensor  # each span's first row, and then the end of the last
    span_pages: Tensor  # where in `pages` each span's sequence starts
    pages: Tensor
    longest_span: int


def flatten(
    chunks: Sequence[Chunk], token_spans: bool = False
) -> tuple[Tensor, tuple[int, ...], int]:
    """The values of all of a Batch's tensors on the CPU, their lengths, and the longest span.

    With `token_spans` each token is a span of its own, so that the number of tokens and outputs
    decides every length but the last.
    """
    fields: list[list[int]] = [[] for _ in range(7)]
    tokens, positions, slots, output_rows, span_starts, span_pages, pages = fields
    for ids, first, own_pages, outputs in chunks:
        row, end = len(tokens), first + len(ids)
        starts = range(row, row + len(ids)) if token_spans else [row]
        span_starts += starts
        span_pages += [len(pages)] * len(starts)
        pages += own_pages[: -(-end // PAGE_TOKENS)]
        tokens += ids
        positions += range(first, end)
        slots += [
            own_pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS
            for at in range(first, end)
        ]
        output_rows += range(len(tokens) - outputs, len(tokens))
    span_starts.append(len(tokens))
    values: list[int] = []
    for field in fields:
        values += field + [0] * (len(field) % 2)
    longest = 1 if token_spans else max(len(chunk[0]) for chunk in chunks)
    return torch.tensor(values, dtype=torch.int64, device="cpu"), tuple(map(len, fields)), longest


def batch_of(values: Tensor, lengths: Sequence[int], longest_span: int) -> Batch:
    """Views, each aligned to 16 bytes, since a compiled kernel assumes the alignment it saw."""
    views, start = [], 0
    for length in lengths[:-1]:
        views.append(values[start : start + length])
        start += length + length % 2
    tokens, positions, slots, output_rows, span_starts, span_pages = views
    return Batch(
        tokens, positions, slots, output_rows, span_starts, span_pages, values[start:], longest_span
    )
