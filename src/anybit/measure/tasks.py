"""Scores a model on lm-eval's tasks."""

import contextlib
import importlib.util
import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anybit.apps.open_model import open_folder
from anybit.errors import AnybitError, InputError, first_line, suggestion
from anybit.integrations.transformers.models import check_writes_text


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    value: float | None  # None where it is not finite
    standard_error: float | None
    reference_value: float | None = None


@dataclass(frozen=True)
class TaskScores:
    scores: list[TaskScore]


def evaluate_tasks(
    model: str,
    tasks: Sequence[str],
    reference: str | None = None,
    limit: int | None = None,
    fewshot: int | None = None,
    activations: str | None = None,
) -> TaskScores:
    """A task is one of lm-eval's names, or the path of a YAML file."""
    if importlib.util.find_spec("lm_eval") is None:
        raise AnybitError("Tasks need lm-eval. Install it with: pip install 'anybit[eval]'")
    from lm_eval.tasks import TaskManager

    files = [each for each in tasks if each.lower().endswith((".yaml", ".yml"))]
    for file in files:
        if not Path(file).is_file():
            raise InputError(f"There is no task file {file}. Check its path.")
    # Indexing lm-eval's own tasks takes seconds.
    manager = TaskManager(include_defaults=len(files) < len(tasks))
    for name in tasks:
        if name not in files and name not in manager.all_tasks:
            hint = suggestion(name, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise InputError(f"lm-eval has no task {name!r}.{hint}")
    settings = {
        "tasks": list(tasks),
        "task_manager": manager,
        "limit": limit,
        "num_fewshot": fewshot,
    }
    for each in filter(None, (model, reference)):  # or a mistake would show only after a long run
        check_writes_text(open_folder(each))
    ours = _run(model, activations, settings)
    theirs = {} if reference is None else _run(reference, None, settings)
    scores = []
    for task, results in ours.items():
        for key, value in results.items():
            metric, _, kept = key.partition(",")  # lm-eval appends the name of a filter
            if kept and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
                error, other = results.get(f"{metric}_stderr,{kept}"), theirs.get(task, {}).get(key)
                name = metric if kept == "none" else f"{metric} ({kept})"
                scores.append(TaskScore(task, name, *map(_finite, (value, error, other))))
    return TaskScores(scores)


def _run(
    model: str, activations: str | None, settings: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    from lm_eval import simple_evaluate

    from anybit.integrations.lm_eval.model import HarnessModel

    loaded = HarnessModel(model, activations)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            return dict(simple_evaluate(loaded, log_samples=False, **settings)["results"])
    except AnybitError:
        raise
    except Exception as error:  # from YAML, templates, datasets or the network
        raise InputError(
            f"lm-eval could not run {', '.join(settings['tasks'])} ({type(error).__name__}: "
            f"{first_line(error)}). Check the task's definition, and that its data can be reached."
        ) from error


def _finite(value: object) -> float | None:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
