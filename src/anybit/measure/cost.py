"""What a call costs in time and memory, and a model in bytes."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from anybit.accelerator import get_accelerator
from anybit.backends.cpu.memory import release_freed_memory
from anybit.engine.values import number
from anybit.errors import AnybitError, InputError

_FLUSH_BYTES = 2**28  # more than the last-level cache that one core or GPU can use


@dataclass(frozen=True)
class Timing:
    """Medians, in seconds. On a CPU the device's clock is the wall's."""

    wall_seconds: float
    device_seconds: float


def time_call(
    function: Callable[[], object], *, repeats: int = 10, warmup: int = 2, flush_cache: bool = True
) -> Timing:
    """Times `function()` on the accelerator. With `flush_cache`, each call finds caches cold."""
    repeats = number("repeats", repeats, 1, whole=True)
    warmup = number("warmup", warmup, 0, whole=True)
    accelerator = get_accelerator()
    size = _FLUSH_BYTES // 4 if flush_cache else 0
    filler = torch.zeros(size, dtype=torch.int32, device=accelerator.device)
    for _ in range(warmup):
        function()
    walls, devices = [], []
    for _ in range(repeats):
        filler.add_(1)  # reads too: a plain fill may go around the caches
        accelerator.synchronize()
        start = time.perf_counter()
        devices.append(accelerator.time(function))
        walls.append(time.perf_counter() - start)
    return Timing(statistics.median(walls), statistics.median(devices))


def peak_memory(function: Callable[[], object]) -> int:
    """The most bytes that `function()` held on the accelerator, beyond those held before it."""
    accelerator = get_accelerator()
    gc.collect()
    release_freed_memory()  # or the call would reuse it unseen
    accelerator.synchronize()
    accelerator.reset_peak_memory()
    before = accelerator.memory()
    function()
    accelerator.synchronize()
    peak = accelerator.memory().peak
    if peak is None:
        raise AnybitError(
            f"This system keeps no peak of memory for {accelerator.name}. Sample "
            "get_accelerator().memory().used instead."
        )
    return max(0, peak - before.used)


def model_size(model: nn.Module) -> int:
    """Bytes of parameters and buffers, with tied ones once and quantized ones as stored."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model_size takes an nn.Module, not {type(model).__name__}. For a folder, use "
            "`anybit inspect`."
        )
    tensors = chain(model.parameters(), model.buffers())
    return sum(each.nbytes for each in tensors if not nn.parameter.is_lazy(each))
