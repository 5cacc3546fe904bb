"""Chooses the instruction set."""

import os
from functools import cache

from anybit.backends.cpu import _native
from anybit.errors import InputError


@cache
def instruction_set() -> _native.InstructionSet:
    """The fastest set that this CPU runs, unless ANYBIT_CPU_ISA names another."""
    built = {each.name: each for each in _native.instruction_sets()}
    usable = [name for name, each in built.items() if each.supported]
    asked = os.environ.get("ANYBIT_CPU_ISA", "").strip()
    name = asked.lower().replace("-", "_") or usable[-1]
    if name not in usable:
        reason = "this CPU lacks it" if name in built else "this build has no such kernels"
        raise InputError(
            f"ANYBIT_CPU_ISA is {asked!r}, but {reason}. "
            f"Unset it, or use one of {', '.join(usable)}."
        )
    return built[name]


def usable_set(name: str) -> _native.InstructionSet:
    for each in _native.instruction_sets():
        if each.name == name and each.supported:
            return each
    raise InputError(f"This CPU or this build lacks the instruction set {name!r}.")
