"""Puts the checks in order, and decides which of their answers are problems."""

import contextlib
import importlib.metadata
import math
import os
import platform
from pathlib import Path

from anybit.doctor import fixes, hardware
from anybit.doctor.backends import examine_backends
from anybit.doctor.hardware import Card
from anybit.doctor.report import Choice, Device, Report, Resources
from anybit.doctor.worker import CheckError, Worker

_PACKAGES = ("torch", "transformers", "numpy", "safetensors", "tokenizers")
_TRITONS = ("triton-rocm", "triton-xpu", "pytorch-triton-rocm", "pytorch-triton-xpu", "triton")
_VARIABLES = (
    *("ANYBIT_ACCELERATOR", "ANYBIT_BACKEND", "ANYBIT_CPU_ISA", "ANYBIT_NUM_THREADS"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TRITON_INTERPRET", "ANYBIT_AUTOTUNE"),
)


def diagnose(root: Path = Path("/")) -> Report:
    """`root` is where /sys and /proc are found."""
    cards = hardware.cards(root)
    report = Report(
        versions=_versions(),
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        cards=[card.name for card in cards],
    )
    with contextlib.closing(Worker()) as worker:
        has_torch = _examine_torch(worker, report, cards)
        if has_torch:
            _examine_devices(worker, report, cards)
            _examine_resources(worker, report)
        examine_backends(worker, report, cards, hardware.instruction_sets(root), has_torch)
        if has_torch:
            _examine_transformers(worker, report)
    report.problems.sort(key=lambda problem: problem.severity != "error")
    return report


def _versions() -> dict[str, str | None]:
    return {
        "anybit": _version("anybit"),
        "python": platform.python_version(),
        "system": platform.platform(),
        **{name: _version(name) for name in _PACKAGES},
        "triton": next(filter(None, map(_version, _TRITONS)), None),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        return None


def _examine_torch(worker: Worker, report: Report, cards: list[Card]) -> bool:
    try:
        report.versions |= worker.ask("torch_versions")
    except CheckError as error:
        fix = fixes.torch_import(str(error))
        if cards and not report.versions["torch"]:
            fix = fixes.device(cards[0].kind, "not installed")
        report.add(True, f"torch cannot be imported: {error}", fix)
        return False
    return True


def _examine_devices(worker: Worker, report: Report, cards: list[Card]) -> None:
    try:
        kinds = worker.ask("kinds")
    except CheckError as error:
        report.add(True, f"anybit cannot look for devices: {error}", fixes.dependencies())
        return
    asked = os.environ.get("ANYBIT_ACCELERATOR", "").strip().lower()
    try:
        report.accelerator = Choice(*worker.ask("accelerator"))
    except CheckError as error:
        fix = "Mend the device below, or set ANYBIT_ACCELERATOR=cpu."
        if asked not in ("", "auto"):
            fix = "Correct or unset ANYBIT_ACCELERATOR."
        report.add(True, f"There is no accelerator: {error}", fix)
    for name, device_type in kinds.items():
        try:
            state, detail = worker.ask("device", name)
        except CheckError as error:
            state, detail = "failed", str(error)
        report.devices.append(Device(name, device_type, state, detail))
        card = next((card.name for card in cards if card.kind == name), None)
        # A mask is a choice, and an installed package with no device is harmless.
        if state == "failed" or (state != "usable" and name == asked):
            cause = f"{card or name} cannot be used: {detail}"
            report.add(name == asked, cause, fixes.device(name, state))
        elif card and state in ("not installed", "no device"):
            cause = f"This machine has an unused {card}: {detail}"
            report.add(False, cause, fixes.device(name, state))


def _examine_resources(worker: Worker, report: Report) -> None:
    try:
        found, warned = worker.ask("resources")
    except CheckError as error:
        if "ANYBIT_NUM_THREADS" not in str(error):
            report.add(True, f"Threads cannot be counted: {error}", fixes.dependencies())
            return
        report.add(True, str(error), "Correct or unset ANYBIT_NUM_THREADS.")
        worker.unset("ANYBIT_NUM_THREADS")
        return
    resources = report.resources = Resources(**found)
    asked = os.environ.get("ANYBIT_NUM_THREADS", "").strip() not in ("", "1")
    for warning in warned:
        report.add(asked, warning, fixes.pip("install", "--upgrade", "torch"))
    allowed = max(1, math.floor(min(resources.allowed_cores, resources.cpu_quota or math.inf)))
    if resources.torch_threads > allowed:
        variable = "ANYBIT_NUM_THREADS" if resources.kernel_threads > allowed else "OMP_NUM_THREADS"
        cause = f"torch runs {resources.torch_threads} threads, but only {allowed} can run at once"
        report.add(False, cause, f"Set {variable}={allowed}.")


def _examine_transformers(worker: Worker, report: Report) -> None:
    try:
        worker.ask("imports", "anybit.integrations.transformers")
    except CheckError as error:
        cause = f"Transformers, which loads float models, cannot be imported: {error}"
        report.add(True, cause, fixes.dependencies())
