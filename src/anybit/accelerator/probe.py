"""Finds out whether one kind of device is present, and whether it computes."""

import importlib
import os
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from anybit.accelerator.kinds import KINDS, Kind
from anybit.errors import first_line

State = Literal["usable", "not installed", "no device", "hidden", "failed"]


@dataclass(frozen=True)
class Finding:
    name: str
    state: State
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


@cache
def probe(name: str) -> Finding:
    """Never raises. A device that is found is started, since only using it shows that it works."""
    # Drivers explain an absent device in a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            state, detail = _examine(KINDS[name])
        except (Exception, SystemExit) as error:
            state, detail = "failed", f"{type(error).__name__}: {first_line(error)}"
    if caught and state != "usable":
        detail += f" ({first_line(Warning(caught[-1].message))})"
    return Finding(name, state, detail)


def _examine(kind: Kind) -> tuple[State, str]:
    if kind.name == "cpu":
        return "usable", "always present"
    if kind.package and not _import_if_installed(kind.package):
        return "not installed", f"{kind.package} is not installed"
    if not _built_for(kind):
        return "not installed", f"torch {torch.__version__} is not built for it"
    masks = _masks(kind)
    for variable, value in masks.items():
        # Checked here, because not every runtime takes an empty mask to mean no devices.
        if not value.strip() or value.strip().startswith("-"):
            return "hidden", f"hidden by {variable}={value!r}"
    under = "".join(f" under {variable}={value!r}" for variable, value in masks.items())
    module = getattr(torch, kind.device_type)
    count = module.device_count() if module.is_available() else 0
    if count < 1:
        return "no device", f"its driver is missing or sees no device{under}"
    numbers = torch.arange(4, dtype=torch.float32, device=kind.device_type)
    if (total := (numbers * numbers).sum().item()) != 14:
        return "failed", f"it computed {total} for a sum that is 14"
    model = f" ({module.get_device_name()})" if hasattr(module, "get_device_name") else ""
    return "usable", f"{count} device{'s' * (count > 1)}{model}{under}"


def _import_if_installed(package: str) -> bool:
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if not f"{package}.".startswith(f"{error.name}."):
            raise  # it is there, and something that it needs is not
        return False
    return True


def _built_for(kind: Kind) -> bool:
    if kind.name == "mps":
        return bool(torch.backends.mps.is_built())
    return kind.build is None or bool(getattr(torch.version, kind.build, None))


def _masks(kind: Kind) -> dict[str, str]:
    read = (next((name for name in mask if name in os.environ), None) for mask in kind.masks)
    return {name: os.environ[name] for name in read if name}
