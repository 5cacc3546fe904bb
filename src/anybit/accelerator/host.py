"""The CPU's memory, in bytes."""

import contextlib
import re
from pathlib import Path

import psutil


def memory_limit() -> int:
    """The machine's memory, or the container's where that is less."""
    limits = [int(psutil.virtual_memory().total)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def free_memory() -> int:
    return max(0, min(int(psutil.virtual_memory().available), memory_limit() - resident()))


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def peak() -> int | None:
    """Only Linux keeps a peak that can be reset."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return None


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
