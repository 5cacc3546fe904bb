"""What a GGUF file will hold, and where each of the model's tensors goes in it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from torch import Tensor

ALIGNMENT = 32

Value = tuple[Any, int]  # with the number of its type, which for a list is that of its items
Types = Mapping[str, str]  # the name of a type, by the name of a tensor in the file


def typed(values: Mapping[str, Any]) -> dict[str, Value]:
    """As llama.cpp's converter types them. None is left out."""

    def kind(value: Any) -> int:
        if isinstance(value, list):
            return GGUFValueType.get_type(value[0])
        return GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)

    return {key: (value, kind(value)) for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class Slot:
    """A tensor of the file."""

    shape: tuple[int, ...]  # in torch's order
    type: str | None = None  # if it must have this one
    read: Callable[[], Tensor] | None = None  # its floats, if they are not the model's

    def row_bytes(self, type: str) -> int:
        block, size = GGML_QUANT_SIZES[GGMLQuantizationType[type]]
        return self.shape[-1] // block * size

    def bytes(self, type: str) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes(type)

    def padded_bytes(self, type: str) -> int:
        return -(-self.bytes(type) // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Move:
    """These `rows` of a matrix follow each other in a slot, from its row `first`."""

    slot: str
    first: int = 0
    rows: slice | Tensor = field(default_factory=lambda: slice(None))


@dataclass
class Layout:
    values: dict[str, Value]
    slots: dict[str, Slot] = field(default_factory=dict)
    # By the keys of the model's matrices. Those of a slot that has its own `read` are absent.
    moves: dict[str, list[Move]] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)  # in the file's order, if it differs

    def setting(self, name: str, default: Any = None) -> Any:
        key = f"{self.values['general.architecture'][0]}.{name}"
        return self.values[key][0] if key in self.values else default

    def slots_of(self, key: str) -> list[str]:
        return list(dict.fromkeys(move.slot for move in self.moves.get(key, ())))

    def groups(self) -> dict[str, list[str]]:
        """For each key, all the slots that must have its type."""
        joined: dict[str, list[str]] = {}
        for key in self.moves:
            own = self.slots_of(key)
            group = sorted({each for slot in own for each in joined.get(slot, [slot])})
            joined |= dict.fromkeys(group, group)
        return {key: joined[moves[0].slot] for key, moves in self.moves.items()}

    def add_floats(self, name: str, values: Tensor) -> None:
        self.slots[name] = Slot(tuple(values.shape), "F32", lambda: values)

    def set_columns(self, key: str, order: Tensor) -> None:
        if not order.equal(torch.arange(len(order))):
            self.columns[key] = order
