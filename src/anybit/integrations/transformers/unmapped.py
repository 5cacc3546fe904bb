"""Keeps `from_pretrained` from mapping whole files while it loads a model for anybit.

It has no option for that, and the system refuses to map a file larger than its memory. Any other
load gets Transformers' own reader, as does ours if a later version opens its files elsewhere.
"""

import threading
import weakref
from functools import wraps
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from anybit.checkpoint.safetensors_file import SafetensorsFile

_loading = threading.local()


def start_reading_unmapped(quantizer: object) -> None:
    """In this thread, until it is stopped or a failed load has let go of its quantizer."""
    from transformers import modeling_utils

    _loading.quantizer = weakref.ref(quantizer)
    theirs = getattr(modeling_utils, "safe_open", None)
    if theirs is None or hasattr(theirs, "is_anybits"):
        return

    @wraps(theirs, updated=())
    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        owner = vars(_loading).get("quantizer")
        return _File(Path(filename)) if owner and owner() else theirs(filename, *args, **kwargs)

    vars(safe_open)["is_anybits"] = True
    vars(modeling_utils)["safe_open"] = safe_open


def stop_reading_unmapped() -> None:
    _loading.quantizer = None


class _File:
    """With the methods of `safetensors.safe_open`."""

    def __init__(self, path: Path) -> None:
        self._file = SafetensorsFile(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        pass

    def keys(self) -> list[str]:
        return list(self._file.slots)

    def metadata(self) -> dict[str, Any]:
        return self._file.metadata

    def get_tensor(self, key: str) -> Tensor:
        return self._file.tensor(key)

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._file, key)


class _Slice:
    def __init__(self, file: SafetensorsFile, key: str) -> None:
        self._file, self._key = file, key

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.tensor(self._key)[index]

    def get_shape(self) -> list[int]:
        return list(self._file.slots[self._key].shape)

    def get_dtype(self) -> str:
        return self._file.slots[self._key].dtype
