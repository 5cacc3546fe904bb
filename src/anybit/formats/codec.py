"""What a family of formats provides: its bytes on disk, a decoder and a fit, in plain torch.

A new family is a module with these functions, and its lines in `FORMATS`. That is enough for
checkpoints, layers and the reference backend. Other backends take it once they list it.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from anybit.formats.spec import Layout, Parts, Spec


class Codec(Protocol):
    """It never sees a permutation of the columns, or a low-rank term."""

    def layout(self, spec: Spec) -> Layout:
        """The parts on disk. One is "codes"."""

    def shared_parts(self, spec: Spec) -> tuple[str, ...]:
        """Those that all rows share. The others have one entry for each row."""

    def value_range(self, spec: Spec, name: str) -> tuple[int, int] | None:
        """Of an integer part that may not hold every value of its dtype."""

    def decode(self, spec: Spec, parts: Parts) -> Tensor:
        """The parts of any rows, to [those rows, cols] in fp32."""

    def fit(self, spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
        """Fills the parts, to minimize the weighted squared error.

        weights: [rows, cols]; importance: [cols], positive. Both are contiguous fp32.
        """


@cache
def load_codec(module: str) -> Codec:
    return importlib.import_module(module)
