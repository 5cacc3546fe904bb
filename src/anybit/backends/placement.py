"""Chooses the device that a model runs on, and the program that runs it there."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache

import torch

from anybit.accelerator.choice import get_accelerator, requested_accelerator
from anybit.accelerator.devices import accelerator_of
from anybit.accelerator.host import memory_limit
from anybit.accelerator.kinds import KINDS
from anybit.accelerator.probe import probe
from anybit.backends.dispatch import asked_backend, backend_for
from anybit.errors import InputError, suggestion
from anybit.formats import VERSION_1_FORMATS
from anybit.ir.attention import Cache
from anybit.ir.graph import Graph
from anybit.ir.step import Capacity, Program

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Precision:
    """What a model's programs may round."""

    kv_cache_dtype: str  # as the config has it
    exact: bool  # products take floats
    bears_integer_cache: bool = False  # which only a model does whose layers round their inputs too

    def cache_dtype(self, program: type[Program]) -> str:
        if self.kv_cache_dtype != "auto":
            return self.kv_cache_dtype
        return program.fast_cache_dtype if self.bears_integer_cache else "float16"


@dataclass(frozen=True)
class Placement:
    device: torch.device
    reason: str
    formats: Callable[[], Collection[str]] = field(default=tuple, repr=False, compare=False)

    @property
    def backends(self) -> list[str]:
        """Of the model's formats. More than one only where no backend takes them all."""
        names = backend_for(self.device).names
        if len(found := set(names.values())) > 1:
            found = {names[each] for each in self.formats() or VERSION_1_FORMATS}
        return sorted(found)

    @property
    def kernels(self) -> str:
        """The backends' names, with the instruction set in place of the CPU's."""
        from anybit.backends.cpu.isa import instruction_set

        return "+".join(instruction_set().name if each == "cpu" else each for each in self.backends)

    @property
    def program(self) -> type[Program]:
        if self.backends == ["cpu"]:
            from anybit.backends.cpu.program import NativeProgram

            return NativeProgram
        if self.backends == ["triton"]:
            from anybit.backends.triton.program import TritonProgram

            return TritonProgram
        from anybit.backends.torch.program import TorchProgram

        return TorchProgram

    def capture(
        self,
        graph: Graph,
        capacity: Capacity,
        precision: Precision,
        caches_of: Program | None = None,
    ) -> Program:
        dtype = precision.cache_dtype(program := self.program)
        return program(graph, capacity, dtype, precision.exact, self.device, caches_of)

    def page_bytes(self, cache: Cache, precision: Precision) -> int:
        return self.program.page_bytes(cache, precision.cache_dtype(self.program))

    @property
    def is_cpu(self) -> bool:
        return self.device == _CPU

    @property
    def has_own_memory(self) -> bool:
        """Whether keeping weights on the CPU would leave the device more."""
        if self.device.type in ("cpu", "mps"):
            return False
        properties = getattr(torch.get_device_module(self.device), "get_device_properties", None)
        return not (properties and getattr(properties(self.device), "is_integrated", False))

    def spare_memory(self, weight_bytes: int) -> int:
        """What is left once weights of that size are loaded, which they must already be."""
        if self.device.type == "cpu":
            return max(memory_limit() - weight_bytes, memory_limit() // 8)
        if self.device.type == "mps":
            return accelerator_of("mps", self.reason).memory().free
        module = torch.get_device_module(self.device)
        if hasattr(module, "empty_cache"):
            module.empty_cache()  # of what packing the weights left behind
        return int(module.mem_get_info(self.device)[0])

    def __str__(self) -> str:
        return f"Running on {self.device} with the {self.kernels} kernels. {self.reason}"


def place(
    device: str | None = None, formats: Callable[[], Collection[str]] = lambda: VERSION_1_FORMATS
) -> Placement:
    """A device that was asked for wins. Otherwise it is the accelerator, unless only the CPU has
    tuned kernels. `formats` gives the model's, and is called only if they matter."""
    asked = asked_backend()
    backend = asked.backend if asked else None
    if device is not None:
        chosen = Placement(_named_device(device), f"The config asks for {device}.")
    else:
        accelerator = get_accelerator()
        chosen = Placement(accelerator.device, accelerator.reason)
        if accelerator.name == "cpu":
            chosen = Placement(_CPU, accelerator.reason)
        elif requested_accelerator() is None:
            name, kind = accelerator.name, chosen.device.type
            if asked and backend and not backend._runs_on(kind):
                chosen = Placement(_CPU, f"ANYBIT_BACKEND is {asked.name}, which lacks {name}.")
            elif (
                not asked
                and not _tuned(chosen.device, needed := formats())
                and _tuned(_CPU, needed)
            ):
                reason = f"The CPU has tuned kernels for this model and {name} has none"
                chosen = Placement(_CPU, f"{reason}; ANYBIT_ACCELERATOR={name} uses it anyway.")
    if asked and backend and not backend._runs_on(chosen.device.type):
        declared = " or ".join(sorted(backend.devices))
        raise InputError(
            f"ANYBIT_BACKEND is {asked.name!r}, which runs on {declared}, but the device is "
            f"{chosen.device}. Unset it, or run `anybit doctor`."
        )
    return replace(chosen, formats=cache(formats))


def _tuned(device: torch.device, formats: Collection[str]) -> bool:
    tuned = backend_for(device).tuned
    return bool(tuned) and tuned.issuperset(formats)


def _named_device(text: str) -> torch.device:
    name, colon, index = text.partition(":")
    if name not in KINDS or (colon and not index.isdecimal()):
        raise InputError(
            f"device must be one of {', '.join(KINDS)}, with or without an index such as :0, not "
            f"{text!r}.{'' if name in KINDS else suggestion(name, KINDS)}"
        )
    if name == "cpu":
        return _CPU
    if name == "cuda" and torch.version.hip:  # which is what torch calls ROCm's devices
        name = "rocm"
    if colon and name in ("cuda", "rocm", "xpu"):
        card = torch.device(KINDS[name].device_type)
        if int(index) < torch.get_device_module(card).device_count():
            # Both checks run on the current card, and card 0 may be busy, or of another kind.
            with torch.accelerator.device_index(int(index)):
                if probe(name).state == "usable":
                    backend_for(card)
                    return torch.device(card.type, int(index))
    if (finding := probe(name)).state != "usable":
        raise InputError(
            f"device is {text!r}, which cannot be used: {finding.detail}. Leave it out, or run "
            "`anybit doctor`."
        )
    current = accelerator_of(name, "").device
    if colon and int(index) >= (count := torch.get_device_module(current).device_count()):
        raise InputError(f"device is {text!r}, but its index must be below {count}.")
    return torch.device(current.type, int(index)) if colon else current
