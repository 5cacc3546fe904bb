"""What the doctor found. These fields are the JSON that it prints."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Problem:
    """An error is something asked for, or needed, that does not work."""

    severity: Literal["error", "warning"]
    cause: str
    fix: str


@dataclass(frozen=True)
class Device:
    name: str
    type: str  # torch's
    state: str
    detail: str


@dataclass(frozen=True)
class Row:
    """A backend on one instruction set or device. None is unknown, or not tried."""

    backend: str
    target: str
    compiled: bool
    loadable: bool
    hardware: bool | None
    verified: bool | None


@dataclass(frozen=True)
class Choice:
    name: str
    device: str
    reason: str


@dataclass(frozen=True)
class Resources:
    kernel_threads: int
    torch_threads: int
    cores: int
    allowed_cores: int
    cpu_quota: float | None
    memory_bytes: int
    memory_limit_bytes: int


@dataclass
class Report:
    ok: bool = True
    versions: dict[str, str | None] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    accelerator: Choice | None = None
    engine: str | None = None  # where a model would run, and why
    instruction_set: str | None = None
    cards: list[str] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    backends: list[Row] = field(default_factory=list)
    resources: Resources | None = None
    problems: list[Problem] = field(default_factory=list)

    def add(self, is_error: bool, cause: str, fix: str) -> None:
        self.problems.append(
            Problem("error" if is_error else "warning", cause.rstrip(".") + ".", fix)
        )
        self.ok = self.ok and not is_error
