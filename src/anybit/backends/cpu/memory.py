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

_SLAB_BYTES = 2**26
_SMALLEST = 2**15
_ALIGNMENT = 64


class _Slabs(threading.local):
    """A slab is unmapped when the last tensor in it is freed."""

    slab: "weakref.ref[mmap.mmap] | None" = None
    used = 0

    def take(self, size: int) -> Tensor:
        slab = self.slab() if self.slab else None
        if slab is None or self.used + size > len(slab):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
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


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, unless it is asked to give them back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
