"""How many threads the kernels use, and their link to torch's pool."""

import ctypes
import math
import os
import sys
import warnings
from functools import cache
from pathlib import Path

import torch

from anybit.backends import registry
from anybit.errors import InputError

MAX_THREADS = 1024

_forked = False


def thread_count() -> int:
    # OpenMP's pool does not survive a fork, and a child that enters it hangs.
    return 1 if _forked else min(_thread_limit(), torch.get_num_threads())


def limit_torch_threads() -> None:
    """For programs of our own: torch does not look at quotas, and its idle threads spend them."""
    torch.set_num_threads(thread_count())


@cache
def _thread_limit() -> int:
    if registry.load("cpu").kernels and not _share_torch_pool():
        return 1
    if asked := os.environ.get("ANYBIT_NUM_THREADS", "").strip():
        if not (asked.isdecimal() and 1 <= int(asked) <= MAX_THREADS):
            raise InputError(f"ANYBIT_NUM_THREADS must be 1 to {MAX_THREADS}, not {asked!r}.")
        if int(asked) > torch.get_num_threads():
            torch.set_num_threads(int(asked))
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min(cores or 1, cgroup_quota())))


def _share_torch_pool() -> bool:
    from anybit.backends.cpu import _native

    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    try:
        function = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    except (OSError, AttributeError) as error:
        warnings.warn(
            f"anybit runs on one thread, because it cannot reach torch's pool ({error}). "
            "Install torch 2.10 or newer.",
            stacklevel=2,
        )
        return False
    _native.set_parallel_for(ctypes.cast(function, ctypes.c_void_p).value or 0)
    return True


def cgroup_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that this process's cgroup and its ancestors allow, in v1 or v2."""
    quota = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            numbers = " ".join(_read(mount / folder / name) for name in files).split()
            if len(numbers) == 2 and all(each.isdecimal() and int(each) for each in numbers):
                quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
