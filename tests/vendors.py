"""Stand-ins for vendors' torch modules. They change torch for good, so use them in a subprocess.

A device's `behaviour` is "works", "empty" (no device), "throws", "warns" (an old driver),
"no kernels" (present, but unknown to the build), "wrong" (it miscomputes) or "crashes".
"""

import os
import signal
import types
import warnings

import torch
from torch.overrides import TorchFunctionMode

PACKAGES = {"npu": "torch_npu", "hpu": "habana_frameworks/torch", "mlu": "torch_mlu"}
calls = []


def write_package(folder, name, source):
    """A vendor's package that runs `source` when it is imported."""
    package = folder / PACKAGES[name]
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(source)


class _OnTheCpu(TorchFunctionMode):
    def __init__(self, device_type, behaviour):
        super().__init__()
        self.device_type, self.behaviour = device_type, behaviour

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not str(kwargs.get("device")).startswith(self.device_type):
            return function(*args, **kwargs)
        if self.behaviour == "no kernels":
            raise RuntimeError("no kernel image is available for execution on the device")
        if self.behaviour == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.device_type == "mps" and kwargs.get("dtype") is torch.bfloat16:
            raise TypeError("BFloat16 is not supported on MPS")
        return function(*args, **kwargs | {"device": "cpu"}) * (self.behaviour != "wrong")


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        calls.append("record")
        self.at = len(calls)

    def elapsed_time(self, end):
        return 250.0 * (end.at - self.at)


def install(name, behaviour="works", count=1):
    device_type = "cuda" if name == "rocm" else name

    def is_available():
        calls.append(f"probe {name}")
        if behaviour == "throws":
            raise OSError("libdriver.so.1: cannot open shared object file")
        if behaviour == "warns":
            warnings.warn("The driver on your system is too old", stacklevel=1)
        return behaviour not in ("empty", "warns")

    functions = {
        "is_available": is_available,
        "device_count": lambda: count,
        "synchronize": lambda: calls.append("synchronize"),
        "Event": _Event,
    }
    if name == "mps":
        functions |= {
            "recommended_max_memory": lambda: 1000,
            "driver_allocated_memory": lambda: 400,
            "current_allocated_memory": lambda: 300,
            "manual_seed": lambda seed: calls.append(f"seed {seed}"),
        }
        torch.backends.mps.is_built = lambda: True
    else:
        functions |= {
            "current_device": lambda: count - 1,
            "get_device_name": lambda: f"Stand-in {name}",
            "is_bf16_supported": lambda including_emulation=True: including_emulation,
            "mem_get_info": lambda: (600, 1000),
            "memory_allocated": lambda: 300,
            "max_memory_allocated": lambda: 300 if "reset" in calls else 350,
            "reset_peak_memory_stats": lambda: calls.append("reset"),
            "manual_seed_all": lambda seed: calls.append(f"seed {seed}"),
        }
    if name in ("npu", "mlu"):
        torch.utils.rename_privateuse1_backend(name)
    if name in PACKAGES:
        setattr(torch, name, types.ModuleType(name))
    elif name != "mps":
        setattr(torch.version, "hip" if name == "rocm" else name, "9.9")
    if device_type == "cuda":
        torch.distributed.is_nccl_available = lambda: True
    vars(getattr(torch, device_type)).update(functions)
    _OnTheCpu(device_type, behaviour).__enter__()


def remove_real_devices():
    """So that the tests mean the same on a machine with a GPU."""
    torch.version.cuda = torch.version.hip = torch.version.xpu = None
    torch.backends.mps.is_built = lambda: False
