"""Rounds one group of columns with error feedback, under each row's best of several scales."""

import torch
from torch import Tensor

from anybit.backends import registry

_MAX_ELEMENTS = 2**26  # of the torch version's errors, for all candidates at once


def even_levels(bits: int, rows: Tensor) -> Tensor:
    """The table of an evenly spaced format, for each of `rows`."""
    half = 2 ** (bits - 1)
    return torch.arange(-half, half, dtype=rows.dtype, device=rows.device).expand(len(rows), -1)


def search_group(
    values: Tensor,
    feedback: Tensor,
    importance: Tensor,
    bits: int,
    tables: Tensor | None,
    scales: Tensor,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns each row's best candidate, and its codes.

    values: [rows, cols]; feedback: [cols, cols]; importance: [cols]; tables: [rows, 2^bits],
    rising; scales and offsets: [rows, candidates]. Each column in turn aims at its value plus
    `feedback[col, :col] @ errors[:col]`, and its miss of that aim counts by its importance.
    """
    if values.is_cpu and not registry.load("cpu").problem:
        from anybit.backends.cpu import feedback as native

        return native.search_group(values, feedback, importance, bits, tables, scales, offsets)
    step, found = max(1, _MAX_ELEMENTS // values.shape[1] // scales.shape[1]), []
    for some in (slice(row, row + step) for row in range(0, len(values), step)):
        own_tables, own_offsets = (
            None if each is None else each[some] for each in (tables, offsets)
        )
        found.append(
            search_in_torch(
                values[some], feedback, importance, bits, own_tables, scales[some], own_offsets
            )
        )
    choices, codes = zip(*found, strict=True)
    return torch.cat(choices), torch.cat(codes)


def search_in_torch(
    values: Tensor,
    feedback: Tensor,
    importance: Tensor,
    bits: int,
    tables: Tensor | None,
    scales: Tensor,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, cols = values.shape
    tables = even_levels(bits, values) if tables is None else tables
    bounds = (tables[:, 1:] + tables[:, :-1]) / 2
    offsets = torch.zeros_like(scales) if offsets is None else offsets
    inverses, losses = torch.where(scales != 0, 1 / scales, 0), torch.zeros_like(scales)
    errors = scales.new_zeros(cols, *scales.shape)
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for col in range(cols):
        value = values[:, col, None]
        wanted = value + (feedback[col, :col] @ errors[:col].flatten(1)).view_as(scales)
        codes[col] = chosen = torch.searchsorted(bounds, (wanted - offsets) * inverses)
        rounded = tables.gather(1, chosen) * scales + offsets
        errors[col] = value - rounded
        losses += (wanted - rounded).square() * importance[col]
    choices = losses.argmin(1)
    return choices, codes[:, torch.arange(rows, device=values.device), choices].T
