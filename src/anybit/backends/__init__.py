"""What computes on each device.

A backend keeps a matrix as one flat uint8 tensor, in a layout of its own. Anything that leaves
the process or the device goes through `unpack`, to the one layout that all share.
"""

from typing import Protocol

import torch
from torch import Tensor

from anybit.backends import cpu, reference
from anybit.formats.spec import Parts, Spec


class Backend(Protocol):
    def packed_bytes(self, spec: Spec) -> int: ...

    def pack(self, spec: Spec, parts: Parts) -> Tensor: ...

    def unpack(self, spec: Spec, packed: Tensor) -> dict[str, Tensor]: ...

    def dequantize(self, spec: Spec, packed: Tensor, rows: Tensor) -> Tensor:
        """rows: [n] int64, all in range. Returns [n, cols] fp32."""

    def linear(
        self, spec: Spec, packed: Tensor, x: Tensor, bias: Tensor | None, exact: bool
    ) -> Tensor:
        """x: [..., cols] and bias: [rows], both fp32. Unless `exact`, x may be rounded."""


def backend_for(device: torch.device) -> Backend:
    return cpu if device.type == "cpu" else reference
