"""Memory for packed weights.

They are cut from large mappings of their own, for two reasons. Huge pages need a large aligned
range, and save a page walk every 4 KB of a read. And in malloc's heap, long-lived weights would
pin the gaps that each float weight leaves behind, which doubles the peak of quantizing.
"""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref

import torch
from torch import Tensor

from anybit.errors import InputError

_SLAB_BYTES = 2**26
_SMALLEST = 2**15
_ALIGNMENT = 64


def _mapping(size: int) -> mmap.mmap:
    try:
        if sys.platform != "linux":
            return mmap.mmap(-1, size)
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot reserve {size:,} bytes of memory. Choose a smaller model or cache."
        ) from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class _Slabs(threading.local):
    """A slab is unmapped when the last tensor in it is freed."""

    slab: "weakref.ref[mmap.mmap] | None" = None
    used = 0

    def take(self, size: int) -> Tensor:
        slab = self.slab() if self.slab else None
        if slab is None or self.used + size > len(slab):
            slab = _mapping(max(size, _SLAB_BYTES))
            self.slab, self.used = weakref.ref(slab), 0
        start = self.used
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return torch.frombuffer(slab, dtype=torch.uint8, count=size, offset=start)


_slabs = _Slabs()


def allocate(size: int) -> Tensor:
    """Uninitialized bytes, aligned to a cache line."""
    if sys.platform == "linux" and size >= _SMALLEST:
        return _slabs.take(size)
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def reserve(size: int) -> Tensor:
    """Zeros that take no memory until they are written."""
    return torch.frombuffer(_mapping(size), dtype=torch.uint8)


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, unless it is asked to give them back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
