"""One interface over torch's modules for each device."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from anybit.accelerator import host
from anybit.accelerator.kinds import KINDS
from anybit.errors import InputError

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Memory:
    """In bytes. `used` and `peak` are this process's; `peak` is None where none is kept."""

    total: int
    free: int
    used: int
    peak: int | None


@dataclass(frozen=True, repr=False)
class Accelerator:
    """What `anybit.get_accelerator()` returns. It acts on torch's current device of its kind."""

    name: str
    reason: str

    def __repr__(self) -> str:
        return f"Accelerator(name={self.name!r}, reason={self.reason!r})"

    @property
    def device(self) -> torch.device:
        return torch.device(KINDS[self.name].device_type, self._module.current_device())

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Those of float32, float16 and bfloat16 that it computes in."""
        return tuple(dtype for dtype in _DTYPES if self._computes_in(dtype))

    @property
    def distributed_backend(self) -> str:
        """The name to give `torch.distributed.init_process_group`."""
        name, distributed = KINDS[self.name].distributed_backend, torch.distributed
        if name == "nccl" and not (distributed.is_available() and distributed.is_nccl_available()):
            return "gloo"  # as on Windows
        return name

    def synchronize(self) -> None:
        """Waits for all queued work."""
        self._module.synchronize()

    def time(self, function: Callable[[], object]) -> float:
        """Calls `function` once, and returns the seconds that it took by the device's clock."""
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        self.synchronize()
        start.record()
        function()
        end.record()
        self.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def memory(self) -> Memory:
        module = self._module
        free, total = module.mem_get_info()
        return Memory(total, free, module.memory_allocated(), module.max_memory_allocated())

    def reset_peak_memory(self) -> None:
        self._module.reset_peak_memory_stats()

    def manual_seed(self, seed: int) -> None:
        """Seeds the CPU and every device of this kind."""
        if type(seed) is not int or not 0 <= seed < 2**64:
            raise InputError(f"A seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
        torch.manual_seed(seed)
        if KINDS[self.name].package:  # torch seeds only the kinds that it knows
            self._module.manual_seed_all(seed)

    @property
    def _module(self) -> Any:
        return getattr(torch, KINDS[self.name].device_type)

    def _computes_in(self, dtype: torch.dtype) -> bool:
        if dtype is torch.bfloat16 and KINDS[self.name].device_type in ("cuda", "xpu"):
            return bool(self._module.is_bf16_supported(including_emulation=False))
        with contextlib.suppress(RuntimeError, TypeError):
            ones = torch.ones(2, 2, dtype=dtype, device=self.device)
            return (ones @ ones).sum().item() == 8
        return False


class _Mps(Accelerator):
    @property
    def device(self) -> torch.device:
        return torch.device("mps", 0)

    def memory(self) -> Memory:
        total = torch.mps.recommended_max_memory()
        free = max(0, total - torch.mps.driver_allocated_memory())
        return Memory(total, free, torch.mps.current_allocated_memory(), None)

    def reset_peak_memory(self) -> None:
        """torch.mps keeps no peak."""


class _Cpu(Accelerator):
    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def time(self, function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    def memory(self) -> Memory:
        return Memory(host.memory_limit(), host.free_memory(), host.resident(), host.peak())

    def reset_peak_memory(self) -> None:
        host.reset_peak()


def accelerator_of(name: str, reason: str) -> Accelerator:
    return {"cpu": _Cpu, "mps": _Mps}.get(name, Accelerator)(name, reason)
