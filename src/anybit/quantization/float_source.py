"""Remembers what a layer was fitted from, so that an update can be fitted with it.

To round a quantized weight plus an update adds a second error to the first. To round the float
weight plus the update only exchanges one error for another of the same size.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from anybit.checkpoint.tensors import TensorFiles
from anybit.quantization.workspace import Fingerprint
from anybit.tensor import QuantizedTensor
from anybit.tensor.quantized import quantize_as


class StoredFloat:
    """A matrix in a checkpoint. It holds neither the file open nor the model alive."""

    def __init__(self, path: Path, key: str, dtype: torch.dtype) -> None:
        self.path, self._key, self._dtype = path.resolve(), key, dtype
        self._first_stamp = self._stamp()

    def read(self) -> Tensor | None:
        """None if the file is gone or has changed."""
        if (stamp := self._stamp()) is None or stamp != self._first_stamp:
            return None
        return TensorFiles([self.path])[self._key].to(self._dtype)

    def _stamp(self) -> tuple[int, int] | None:
        try:
            found = self.path.stat()
        except OSError:
            return None
        return found.st_size, found.st_mtime_ns


@dataclass(frozen=True)
class Origin:
    stored: StoredFloat
    transposed: bool
    importance: Tensor | None
    fitted: str  # the fingerprint of the result


# Not an attribute, which a pickled model would carry to other machines.
_origins: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()


def remember(layer: nn.Module, origin: Origin) -> None:
    _origins[layer] = origin


def fingerprint(weight: QuantizedTensor) -> str:
    """The same on every device."""
    return str(Fingerprint(dict(weight._parts())))


def write_update(layer: nn.Module, weight: QuantizedTensor, old: Tensor, new: Tensor) -> None:
    """Takes the layer's `weight` from its fp32 values `old` to `new`."""
    origin = _origins.get(layer)
    if origin and origin.fitted == fingerprint(weight):
        if (stored := origin.stored.read()) is not None:
            aim = (stored.T if origin.transposed else stored).to(new) + (new - old)
            fitted = quantize_as(aim, weight._spec, origin.importance, "The merged weight")
            weight._packed.copy_(fitted._packed)
            return
        warnings.warn(
            f"{origin.stored.path} has changed or gone since this model was quantized from it, so "
            "the merge keeps less of the adapter. Load the float model again, and merge into that.",
            stacklevel=2,
        )
    weight._refit(new)
