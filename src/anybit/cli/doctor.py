"""The `doctor` command. Unlike the others, it must run where torch cannot be imported."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from anybit.doctor.diagnose import diagnose
from anybit.doctor.report import Report, Resources

_FACTS = {True: "yes", False: "no", None: "-"}


def execute(as_json: bool) -> int:
    """Returns the exit status."""
    report = diagnose()
    text = json.dumps(asdict(report), indent=2) if as_json else "\n\n".join(_sections(report))
    # Other programs' messages may hold anything, and a console may take only ASCII.
    print(text.encode("ascii", "backslashreplace").decode(), flush=True)
    return 0 if report.ok else 1


def _sections(report: Report) -> Iterator[str]:
    yield _table([[name, version or "not installed"] for name, version in report.versions.items()])
    yield _table(list(_summary(report))) or "Nothing was chosen."
    if report.devices:
        rows = [[each.name, each.state, each.detail] for each in report.devices]
        yield _table([["device", "state", "detail"], *rows])
    rows = [["backend", "for", "compiled", "loadable", "hardware", "verified"]]
    for row in report.backends:
        facts = [_FACTS[fact] for fact in (row.compiled, row.loadable, row.hardware)]
        verified = "FAILED" if row.verified is False else _FACTS[row.verified]
        rows.append([row.backend, row.target, *facts, verified])
    yield _table(rows)
    for problem in report.problems:
        yield f"{problem.severity}: {problem.cause}\n  fix: {problem.fix}"
    if not report.problems:
        yield "No problems found."


def _summary(report: Report) -> Iterator[list[str]]:
    if chosen := report.accelerator:
        yield ["accelerator", f"{chosen.name}. {chosen.reason}"]
        if report.engine:
            yield ["engine", report.engine.removesuffix(chosen.reason)]
    if report.instruction_set:
        yield ["instruction set", report.instruction_set]
    yield from (["card", name] for name in report.cards)
    if report.resources:
        yield from _resources(report.resources)
    yield from (["variable", f"{name}={value!r}"] for name, value in report.variables.items())


def _resources(found: Resources) -> Iterator[list[str]]:
    quota = f"a quota of {found.cpu_quota:g}" if found.cpu_quota else "no quota"
    memory, limit = found.memory_bytes / 2**30, found.memory_limit_bytes / 2**30
    yield ["threads", f"{found.kernel_threads} for the kernels, {found.torch_threads} in torch"]
    yield ["cores", f"{found.allowed_cores} allowed of {found.cores}, with {quota}"]
    yield ["memory", f"{limit:.1f} GiB allowed of {memory:.1f}"]


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
