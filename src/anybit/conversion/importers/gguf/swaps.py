"""The rows and columns that llama.cpp keeps in another order than Transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anybit.conversion.importers.gguf.architectures import Architecture


@dataclass(frozen=True)
class Swap:
    """Past `first` places, the file has [outer, b, a, inner] of Transformers' `shape`."""

    shape: tuple[int, int, int, int]  # outer, a, b, inner
    first: int = 0

    @property
    def size(self) -> int:
        return self.first + math.prod(self.shape)

    def sources(self) -> Tensor:
        """Where the file has each of Transformers' places."""
        (outer, a, b, inner), places = self.shape, torch.arange(self.size)
        swapped = places[self.first :].view(outer, b, a, inner).transpose(1, 2)
        return torch.cat([places[: self.first], swapped.flatten()])


class Swaps:
    """By Transformers' keys."""

    def __init__(self, architecture: Architecture, config: Mapping[str, Any]) -> None:
        self._rows = _row_swaps(architecture, config)

    def of_rows(self, key: str) -> Swap | None:
        return next((swap for end, swap in self._rows.items() if key.endswith(end)), None)

    def of_columns(self, key: str) -> Swap | None:
        reads_value_heads = key.endswith("linear_attn.out_proj.weight")
        return self._rows.get("in_proj_z.weight") if reads_value_heads else None


def _row_swaps(architecture: Architecture, config: Mapping[str, Any]) -> dict[str, Swap]:
    if architecture.pairs_rotated_rows:
        heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
        return {
            f"{each}_proj.{kind}": Swap((count, 2, config["head_dim"] // 2, 1))
            for each, count in heads.items()
            for kind in ("weight", "bias")
        }
    if not architecture.tiles_value_heads:
        return {}
    groups = config["linear_num_key_heads"]
    sides = 1, groups, config["linear_num_value_heads"] // groups
    gates = Swap((*sides, config["linear_value_head_dim"]))
    values = replace(gates, first=2 * groups * config["linear_key_head_dim"])
    scalars = "in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"
    return {
        "in_proj_z.weight": gates,
        **dict.fromkeys(("in_proj_qkv.weight", "conv1d.weight"), values),
        **dict.fromkeys(scalars, Swap((*sides, 1))),
    }
