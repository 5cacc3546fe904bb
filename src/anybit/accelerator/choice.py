"""Chooses among the kinds of device."""

import os
from functools import cache

from anybit.accelerator.devices import Accelerator, accelerator_of
from anybit.accelerator.kinds import KINDS
from anybit.accelerator.probe import probe
from anybit.errors import InputError, suggestion

_VARIABLE = "ANYBIT_ACCELERATOR"


def get_accelerator() -> Accelerator:
    """The first kind of device that is present and computes, or the one in ANYBIT_ACCELERATOR."""
    return _choose(requested_accelerator())


def requested_accelerator() -> str | None:
    """The kind that ANYBIT_ACCELERATOR names, whether or not it is present."""
    asked = os.environ.get(_VARIABLE, "").strip()
    name = asked.lower()
    if name in ("", "auto"):
        return None
    if name in KINDS:
        return name
    hint = suggestion(name, KINDS)
    if name.partition(":")[0] in KINDS:
        hint = " It takes no index: choose a card with a mask such as CUDA_VISIBLE_DEVICES."
    raise InputError(f"{_VARIABLE} is {asked!r}, not one of {', '.join(KINDS)}.{hint} {_found()}")


@cache
def _choose(asked: str | None) -> Accelerator:
    if asked:
        if (finding := probe(asked)).state != "usable":
            raise InputError(
                f"{_VARIABLE} is {asked!r}, which cannot be used: {finding.detail}. {_found()}"
            )
        return accelerator_of(asked, f"{_VARIABLE} asks for {asked}.")
    # Later kinds are not probed, so that an unused vendor package is not even imported.
    passed_over = []
    for name in KINDS:
        if (finding := probe(name)).state == "usable":
            break
        if finding.state != "not installed":
            passed_over.append(str(finding))
    if name != "cpu":
        reason = f"{name} is the first kind that works, with {finding.detail}."
    elif passed_over:
        reason = "No other kind of device works."
    else:
        reason = "This installation of torch supports no other kind of device."
    if passed_over:
        reason += f" Passed over {'; '.join(passed_over)}."
    return accelerator_of(name, reason)


def _found() -> str:
    usable = [name for name in KINDS if probe(name).state == "usable"]
    return f"Found: {', '.join(usable)}. Name one of those, unset it, or run `anybit doctor`."
