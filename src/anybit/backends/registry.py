"""The backends that exist, ours and plug-ins, and whether each one loads. It needs no torch."""

import importlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import MappingProxyType
from typing import Any

from anybit.errors import InputError, first_line
from anybit.formats import FORMATS, VERSION_1_FORMATS

ENTRY_POINT_GROUP = "anybit.backends"
ANY_DEVICE = "*"
DTYPES = ("float32", "float16", "bfloat16")
REQUIRED_FUNCTIONS = ("packed_bytes", "pack", "unpack", "dequantize", "linear")

# Named, so that a format which is added later never reaches kernels that do not know it.
_WITH_KERNELS = VERSION_1_FORMATS | {f"trellis{bits}" for bits in range(2, 7)}


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a backend can do. Its module, `kernels`, is imported only when it is needed.

    `devices` are torch's device types, so ROCm is "cuda". `formats` defaults to those of the
    checkpoint format's version 1: a backend gets a later one only by listing it. `dtypes` are those
    of the inputs that its kernels take; any other reaches them as float32. `tuned` says that they
    were written for speed, which makes the engine prefer their device.
    """

    kernels: str
    devices: Collection[str]
    formats: Collection[str] = VERSION_1_FORMATS
    dtypes: Collection[str] = frozenset({"float32"})
    tuned: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.kernels, str) or not isinstance(self.tuned, bool):
            raise InputError("A backend's kernels must be a module's name, and tuned a bool.")
        for name, known in (("devices", None), ("formats", FORMATS), ("dtypes", DTYPES)):
            values = getattr(self, name)
            if (
                isinstance(values, str)
                or not isinstance(values, Collection)
                or not values
                or not all(isinstance(v, str) and (known is None or v in known) for v in values)
            ):
                among = f" among {', '.join(known)}" if known else ""
                raise InputError(f"A backend's {name} must list names{among}, not {values!r}.")
            object.__setattr__(self, name, frozenset(values))
        if "float32" not in self.dtypes:
            raise InputError("A backend's dtypes must include float32, which the others fall to.")

    def _runs_on(self, device_type: str) -> bool:
        return device_type in self.devices or ANY_DEVICE in self.devices


@dataclass(frozen=True)
class Status:
    """The result of loading a backend: its `kernels`, or else a `problem` and its `fix`."""

    name: str
    backend: Backend | None  # None for a plug-in whose declaration is broken
    installed: bool  # for the CPU's, whether the extension was compiled
    problem: str | None = None
    fix: str | None = None
    kernels: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class _Entry:
    backend: Backend | None
    needs: str = ""  # the module whose absence means that it is not installed
    fix: str = ""
    problem: str | None = None


# Triton's interpreter runs the GPU kernels on the CPU, and computes bf16 wrongly.
_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

_BUILT_IN: Mapping[str, _Entry] = MappingProxyType(
    {
        "cpu": _Entry(
            Backend(
                kernels="anybit.backends.cpu.kernels",
                devices={"cpu"},
                formats=_WITH_KERNELS,
                tuned=True,
            ),
            "anybit.backends.cpu._native",
            "Build it for this Python and machine. In anybit's source folder: "
            "pip install --force-reinstall --no-deps .",
        ),
        "triton": _Entry(
            Backend(
                kernels="anybit.backends.triton.kernels",
                devices={"cuda", "xpu", "cpu"} if _INTERPRETED else {"cuda", "xpu"},
                formats=_WITH_KERNELS,
                dtypes=DTYPES[:2] if _INTERPRETED else DTYPES,
                tuned=True,
            ),
            "triton",
            "Install a GPU build of torch, which brings its own Triton on Linux, and a C compiler.",
        ),
        "reference": _Entry(
            Backend(
                kernels="anybit.backends.torch.reference", devices={ANY_DEVICE}, formats=FORMATS
            ),
            "torch",
            "Install torch: pip install --force-reinstall torch",
        ),
    }
)


@cache
def _plug_ins() -> Mapping[str, _Entry]:
    from importlib.metadata import entry_points

    found: dict[str, _Entry] = {}
    try:
        points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name)
    except Exception as error:  # any package's malformed metadata
        problem = f"the installed packages' entry points cannot be read ({_describe(error)})"
        fix = "Reinstall the package whose entry_points.txt is damaged."
        return {"plug-ins": _Entry(None, fix=fix, problem=problem)}
    for point in points:
        package = point.dist.name if point.dist else point.module
        name, fix = point.name, f"Upgrade or uninstall {package}."
        try:
            if name in _BUILT_IN or name in found:
                name = f"{name} ({package})"
                raise InputError(f"another backend is already named {point.name!r}")
            backend = point.load()
            if not isinstance(backend, Backend):
                raise InputError(f"{point.value} is not an anybit.backends.Backend")
            found[name] = _Entry(backend, backend.kernels, fix)
        except (Exception, SystemExit) as error:
            found[name] = _Entry(None, fix=fix, problem=_describe(error))
    return MappingProxyType(found)


def declared() -> Iterator[tuple[str, Backend | None]]:
    """In order of preference. Plug-ins are looked for only if the caller reads that far."""
    for name, entry in _BUILT_IN.items():
        if name != "reference":
            yield name, entry.backend
    plug_ins = [(name, entry.backend) for name, entry in _plug_ins().items()]
    yield from sorted(plug_ins, key=lambda each: not (each[1] and each[1].tuned))
    yield "reference", _BUILT_IN["reference"].backend


@cache
def load(name: str) -> Status:
    """Imports a backend's kernels. Only an unknown name raises."""
    entry = _BUILT_IN.get(name) or _plug_ins().get(name)
    if entry is None:
        known = ", ".join(each for each, _ in declared())
        raise InputError(f"There is no backend named {name!r}. The installed ones are {known}.")
    if entry.backend is None:
        return Status(name, None, True, entry.problem, entry.fix)
    try:
        importlib.import_module(entry.needs)
        kernels = importlib.import_module(entry.backend.kernels)
        if missing := [each for each in REQUIRED_FUNCTIONS if not hasattr(kernels, each)]:
            raise InputError(f"{entry.backend.kernels} lacks {', '.join(missing)}")
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == entry.needs
        return Status(name, entry.backend, not absent, _describe(error), entry.fix)
    return Status(name, entry.backend, True, kernels=kernels)


def _describe(error: BaseException) -> str:
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return kind + first_line(error).rstrip(".")
