"""The stages of each effort, in order."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.errors import InputError
from anybit.formats.state import to_state
from anybit.progress import progress
from anybit.quantization.budget.allocation import Budget
from anybit.quantization.budget.costs import comparable_costs, estimate_costs
from anybit.quantization.calibration import windows as text
from anybit.quantization.calibration.sampling import sample_windows
from anybit.quantization.calibration.sources import (
    TOKENS,
    Calibration,
    Source,
    read_source,
    statistics_tokens,
    writes_text,
)
from anybit.quantization.config import QuantConfig
from anybit.quantization.distil.training import distil, held_out_count
from anybit.quantization.float_source import Origin, fingerprint, remember
from anybit.quantization.plan import Target, install, other_tensors, report_large_floats
from anybit.quantization.rounding.attention_sinks import match_sinks
from anybit.quantization.rounding.feedback import Objective
from anybit.quantization.rounding.row_feedback import plan_turns, round_in_turns
from anybit.quantization.statistics.float32 import BatchError, Float32Run
from anybit.quantization.statistics.hessians import collect_hessians, load_hessian
from anybit.quantization.statistics.importance import measure_importance
from anybit.quantization.statistics.proxy_model import RoughCopy, stored_weight
from anybit.quantization.statistics.sensitivity import Sensitivity, survey
from anybit.quantization.workspace import Fingerprint, Workspace
from anybit.tensor import QuantizedTensor
from anybit.tensor.fit import check_values, fit
from anybit.tensor.quantized import quantize_as


def quantize_targets(
    model: nn.Module,
    targets: Sequence[Target],
    config: QuantConfig,
    tokenizer: Any,
    calibration: Calibration,
    workspace: Workspace,
) -> QuantConfig:
    """Returns the settings as they were applied."""
    # Everything is checked before anything is replaced, so that an error loses nothing.
    on_disk = {id(target.parameter) for target in targets if target.load}
    for name, parameter in model.named_parameters():
        is_lazy = nn.parameter.is_lazy(parameter)
        if parameter.is_floating_point() and id(parameter) not in on_disk and not is_lazy:
            check_values(parameter, name)
    report_large_floats(model, targets, config)
    budget = Budget(model, targets, config) if config._has_budget else None
    if not any(target.parameter.is_meta for target in targets):
        source = read_source(model, tokenizer, calibration, config.effort)
    elif budget:
        raise InputError("bits and size need the weights, and this model is on the meta device.")
    else:
        source = Source()
    with torch.inference_mode(False), torch.no_grad():
        if config.effort == "fast" or not _can_calibrate(model, targets, source):
            config, weights = replace(config, effort="fast"), _fast(model, targets, source, budget)
        else:
            weights = _calibrated(model, targets, source, budget, config.effort, workspace)
        for target, weight in zip(targets, weights, strict=True):
            install(target.layers, weight, config.activations)
    return config


def _can_calibrate(model: nn.Module, targets: Sequence[Target], source: Source) -> bool:
    """Tries one batch, so that a mistake in them shows before the long stages."""
    run = Float32Run(model, targets)
    try:
        with run.running():
            for batch in source.batches[:1]:
                run.forward(batch)
    except BatchError:
        if source.is_given:
            raise
        return False
    return bool(source.batches or source.prompts)


def _fast(
    model: nn.Module, targets: Sequence[Target], source: Source, budget: Budget | None
) -> Iterator[QuantizedTensor]:
    """One pass to weigh the columns, then an independent fit of each weight."""
    batches, layers = source.batches, len(targets) * len(source.batches)
    try:
        with progress("Calibrating", layers) as bar:
            importance = measure_importance(model, targets, batches, bar.update)
            bar.update(max(0, layers - bar.n))
    except BatchError as error:
        if source.is_given:
            raise
        importance, batches = {}, []
        warnings.warn(f"The fit is unweighted, and less accurate. {error}", stacklevel=4)
    if budget:
        sensitivities = survey(model, targets, batches)
        targets = budget.spend(measure_costs(targets, sensitivities, None))
    with progress("Quantizing", sum(target.parameter.numel() for target in targets)) as bar:
        for target in targets:
            columns = importance.get(target.key)
            weight = quantize_as(target.matrix(), target.scheme, columns, target.key)
            if target.stored:
                origin = Origin(target.stored, target.transposed, columns, fingerprint(weight))
                for layer in target.layers.values():
                    remember(layer, origin)
            yield weight
            bar.update(target.parameter.numel())
            release_freed_memory()


def _calibrated(
    model: nn.Module,
    targets: Sequence[Target],
    source: Source,
    budget: Budget | None,
    effort: str,
    workspace: Workspace,
) -> Iterator[QuantizedTensor]:
    workspace.open(_fingerprint(model, targets, source, effort))
    rough = RoughCopy(targets, workspace)
    rough.make()
    batches = _statistics_batches(model, rough, source, effort)
    sensitivities = survey(model, targets, batches, rough)
    collect_hessians(model, rough, batches, sensitivities)
    if spoilt := [key for key, each in sensitivities.items() if not each.columns.isfinite().all()]:
        warnings.warn(
            f"Calibration gave NaN or infinite values in {spoilt[0]} and {len(spoilt) - 1} more, "
            "so their fit is less accurate. Check the batches.",
            stacklevel=4,
        )
    if budget:
        targets = budget.spend(measure_costs(targets, sensitivities, workspace))
    steps = _round_all(targets, sensitivities, effort, workspace)
    has_sinks = _is_causal_text(model, source)
    if effort == "best" and source.prompts:  # first, so that the engine is gone before these load
        windows = sample_windows(model, rough, source.prompts, TOKENS["best"][1])
        source = Source(text.as_batches(model, windows))
    weights: Mapping[str, QuantizedTensor] = {
        target.key: stored_weight(target, workspace.require(step))
        for target, step in zip(targets, steps, strict=True)
    }
    if has_sinks:
        weights = match_sinks(model, targets, weights, batches)
    if effort == "best":
        step = f"distilled-{Fingerprint(steps)}"
        weights = distil(model, rough, weights, source.batches, step)
    return (weights[target.key] for target in targets)


def _fingerprint(
    model: nn.Module, targets: Sequence[Target], source: Source, effort: str
) -> Fingerprint:
    """Formats are left out, so that runs for several sizes can share their statistics."""
    settings: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    settings = {key: each for key, each in settings.items() if key != "quantization_config"}
    found = Fingerprint(version("anybit"), repr(model), settings, TOKENS)
    found.add([source.prompts, source.batches, effort])
    found.add(other_tensors(model, targets))
    with progress("Checking", len(targets)) as bar:
        for target in targets:
            found.add([target.key, target.parameter.device.type, target.read()])
            bar.update()
    return found


def _statistics_batches(
    model: nn.Module, rough: RoughCopy, source: Source, effort: str
) -> list[Any]:
    if source.prompts:
        windows = sample_windows(model, rough, source.prompts, statistics_tokens(effort))
        batches = text.as_batches(model, windows)
    else:
        unseen = held_out_count(len(source.batches)) if effort == "best" else 0
        batches = source.batches[: min(source.statistics_batches, len(source.batches) - unseen)]
    return batches + (text.opening_batches(batches) if _is_causal_text(model, source) else [])


def _is_causal_text(model: nn.Module, source: Source) -> bool:
    return writes_text(model) and bool(source.prompts or source.is_text)


def measure_costs(
    targets: Sequence[Target], sensitivities: Mapping[str, Sensitivity], workspace: Workspace | None
) -> dict[str, list[float]]:
    """With a workspace, from its Hessians."""
    free = {at: target for at, target in enumerate(targets) if not target.is_pinned}
    costs = {}
    with progress("Comparing formats", sum(each.spec().cols for each in free.values())) as bar:
        for at, target in free.items():
            stored = workspace.load(f"costs-{at}") if workspace else None
            if stored is None:
                hessian = (
                    load_hessian(at, target.parameter.device, workspace) if workspace else None
                )
                stored = {"costs": estimate_costs(target, sensitivities[target.key], hessian)}
                if workspace:
                    workspace.store(f"costs-{at}", stored)
            costs[target.key] = stored["costs"]
            bar.update(target.spec().cols)
    return comparable_costs(targets, sensitivities, costs)


def _round_all(
    targets: Sequence[Target],
    sensitivities: Mapping[str, Sensitivity],
    effort: str,
    workspace: Workspace,
) -> list[str]:
    """Returns the step that holds each result."""
    # Refitting doubles the time. It gains 3 to 4% below 4 bits, and about 1% from there up.
    refits = [effort == "best" or each.spec().kind.bits < 4 for each in targets]
    steps = [
        f"rounded-{at}-{Fingerprint(each.scheme, refits[at])}" for at, each in enumerate(targets)
    ]
    todo = [at for at, step in enumerate(steps) if not workspace.has(step)]
    with progress("Rounding", sum(targets[at].parameter.numel() for at in todo)) as bar:
        for at in todo:
            target, spec = targets[at], targets[at].spec()
            hessian = load_hessian(at, target.parameter.device, workspace)
            if hessian is None:
                parts = fit(spec, target.matrix(), None)
                bar.update(spec.rows * spec.cols)
            else:
                sensitivity, weight = sensitivities[target.key], target.matrix()
                objective = Objective(hessian, spec.group_cols, sensitivity.tokens)
                del hessian
                turns = plan_turns(sensitivity.outputs, weight)
                parts = round_in_turns(spec, weight, objective, turns, refits[at], bar.update)
                del objective, weight
            workspace.store(steps[at], to_state(target.key, spec, parts))
            release_freed_memory()
    return steps
