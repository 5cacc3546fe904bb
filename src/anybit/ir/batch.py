"""A step's chunks as tensors, which reach the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.ir.step import NO_SLOT, PAGE_TOKENS, Chunk, extras_of, state_slots

_FIELDS = 14


@dataclass(frozen=True)
class Batch:
    """Every tensor is int64. A run is some consecutive tokens of one chunk."""

    tokens: Tensor
    positions: Tensor
    axis_positions: Tensor  # [tokens, 3]
    reaches: Tensor  # the last position that each token sees, in layers that see spans
    slots: Tensor  # for each token, its place in a cache
    window_slots: Tensor  # the same, in one with a window
    output_rows: Tensor
    run_starts: Tensor  # each run's first row, and then the end of the last
    run_pages: Tensor  # where in `pages` each run's sequence starts
    run_window_pages: Tensor
    chunk_starts: Tensor  # each chunk's first row, and then the end of the last
    sources: Tensor  # for each chunk, the slot of its recurrent state, or NO_SLOT for zeros
    saves: Tensor  # for each token, the slot to write the state to after it, or NO_SLOT
    pages: Tensor
    longest_run: int


def most_values(tokens: int, positions: int) -> int:
    """That `flatten` gives for a step of so many tokens."""
    return (tokens + 2) * (_FIELDS + 1) + 2 * tokens * -(-positions // PAGE_TOKENS)


def flatten(
    chunks: Sequence[Chunk], token_runs: bool = False
) -> tuple[Tensor, tuple[int, ...], int]:
    """The values of all of a Batch's tensors on the CPU, their lengths, and the longest run.

    With `token_runs` each token is a run of its own, and empty chunks follow until there is one for
    each token. Then the number of tokens and outputs decides every length but the last.
    """
    fields: list[list[int]] = [[] for _ in range(_FIELDS)]
    tokens, positions, axes, reaches, slots, window_slots, output_rows = fields[:7]
    run_starts, run_pages, run_window_pages, chunk_starts, sources, saves, pages = fields[7:]
    for index, chunk in enumerate(chunks):
        (ids, first, own_pages, outputs), extras = chunk[:4], extras_of(chunk)
        row, count = len(tokens), len(ids)
        own = range(first, first + count)
        tokens += ids
        positions += own
        for each in zip(*extras.positions or (own, own, own), strict=True):
            axes += each
        reaches += own
        for start, end in extras.spans:
            reaches[row + start - first : row + end - first] = [end - 1] * (end - start)
        output_rows += range(row + count - outputs, row + count)

        starts = range(row, row + count) if token_runs else [row]
        run_starts += starts
        run_pages += [len(pages)] * len(starts)
        pages += own_pages[: -(-own.stop // PAGE_TOKENS)]
        slots += _slots(own_pages, own)
        if extras.window_pages:
            run_window_pages += [len(pages)] * len(starts)
            pages += extras.window_pages[: -(-own.stop // PAGE_TOKENS)]
            window_slots += _slots(extras.window_pages, own)
        else:
            run_window_pages += run_pages[-len(starts) :]
            window_slots += slots[row:]

        source, own_saves = state_slots(chunk, index)
        chunk_starts.append(row)
        sources.append(source)
        saves += [NO_SLOT] * count
        for after, slot in own_saves:
            saves[row + after - 1] = slot
    empty = len(tokens) - len(chunks) if token_runs else 0
    run_starts.append(len(tokens))
    chunk_starts += [len(tokens)] * (empty + 1)
    sources += [NO_SLOT] * empty
    values = array("q")
    for field in fields:
        values.fromlist([*field, 0] if len(field) % 2 else field)
    longest = 1 if token_runs else max(len(chunk[0]) for chunk in chunks)
    return torch.frombuffer(values, dtype=torch.int64), tuple(map(len, fields)), longest


def batch_of(values: Tensor, lengths: Sequence[int], longest_run: int) -> Batch:
    """Views, each aligned to 16 bytes, since a compiled kernel assumes the alignment it saw."""
    views, start = [], 0
    for length in lengths[:-1]:
        views.append(values[start : start + length])
        start += length + length % 2
    views[2] = views[2].view(-1, 3)
    return Batch(*views, values[start:], longest_run)  # type: ignore[arg-type, call-arg]


def _slots(pages: Sequence[int], positions: range) -> list[int]:
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
