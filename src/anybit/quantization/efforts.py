"""The stages of each effort, in order."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from anybit.backends.cpu.memory import release_freed_memory
from anybit.errors import InputError
from anybit.formats.spec import Parts
from anybit.progress import progress
from anybit.quantization.budget.allocation import Budget
from anybit.quantization.budget.costs import measure_costs
from anybit.quantization.calibration.sampling import Samplers, sample_windows
from anybit.quantization.calibration.sources import (
    TOKENS,
    Calibration,
    Source,
    measured_windows,
    read_source,
    statistics_tokens,
    writes_text,
)
from anybit.quantization.calibration.windows import (
    as_batches,
    interleaved,
    opening_batches,
    window_size,
)
from anybit.quantization.config import QuantConfig
from anybit.quantization.distil.training import distil, held_out_count, is_worth_distilling
from anybit.quantization.plan import Target, check_weights, other_tensors, report_large_floats
from anybit.quantization.resources import check_resources
from anybit.quantization.rounding.attention_sinks import match_sinks
from anybit.quantization.rounding.row_feedback import plan_row_feedback, round_with_row_feedback
from anybit.quantization.statistics.float32 import BatchError, Float32Run
from anybit.quantization.statistics.hessians import collect_hessians, load_hessian
from anybit.quantization.statistics.importance import measure_importance
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.sensitivity import Sensitivity, measure_sensitivity
from anybit.quantization.workspace import Fingerprint, Workspace, unfinished_bytes
from anybit.quantization.writer import Writer

# Raise it when a step's file changes its meaning, so that older workspaces are left alone.
_WORKSPACE_VERSION = 4

# The targets with their final grids, and their parts, which are fitted or read one at a time.
_Result = tuple[Sequence[Target], Iterator[Parts]]


def quantize_targets(
    model: nn.Module,
    targets: Sequence[Target],
    config: QuantConfig,
    tokenizer: Any,
    calibration: Calibration,
    workspace: Workspace,
    writer: Writer,
    samplers: Samplers | None = None,
) -> QuantConfig:
    """Fits each target on its grid and hands it to the writer. Returns the settings as applied."""
    # Everything is checked before anything is replaced, so that an error loses nothing.
    check_weights(model, targets)
    report_large_floats(model, targets, config)
    budget = Budget(model, targets, config, writer) if config.has_budget else None
    if any(target.parameter.is_meta for target in targets):
        if budget:
            raise InputError(
                "bits and size need the weights, and this model is on the meta device."
            )
        source = Source()
    else:
        source = read_source(model, tokenizer, calibration, config.effort)
    effort = config.effort if source.batches or source.prompts else "fast"
    size = _file_bytes(targets, budget, writer)
    # Which workspace is this run's is known only once all the weights have been read.
    kept = 0 if effort == "fast" else unfinished_bytes()
    check_resources(model, targets, effort, size, writer, kept)

    with torch.inference_mode(False), torch.no_grad():
        if effort == "fast" or not _can_run(model, targets, source):
            config = replace(config, effort="fast")
            targets, fitted = _fast(model, targets, source, budget)
        else:
            workspace.open(_fingerprint(model, targets, source, effort))
            check_resources(model, targets, effort, size, writer, workspace.stored_bytes())
            targets, fitted = _calibrated(
                model, targets, source, budget, effort, workspace, samplers
            )
        writer.write(targets, fitted, config)
    return config


def check_room(
    model: nn.Module, targets: Sequence[Target], config: QuantConfig, writer: Writer, beside: int
) -> None:
    """Refuses a budget, memory or disk that `quantize_targets` would find too small, once
    `beside` more bytes lie next to the output."""
    budget = Budget(model, targets, config, writer) if config.has_budget else None
    size = _file_bytes(targets, budget, writer)
    check_resources(model, targets, config.effort, size, writer, unfinished_bytes(), beside)


def _fast(
    model: nn.Module, targets: Sequence[Target], source: Source, budget: Budget | None
) -> _Result:
    """One pass for each column's importance, then an independent fit of each weight."""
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
        sensitivities = measure_sensitivity(model, targets, batches)
        targets = budget.spend(measure_costs(targets, budget.choices, sensitivities))
    return targets, _fit_each(targets, importance)


def _calibrated(
    model: nn.Module,
    targets: Sequence[Target],
    source: Source,
    budget: Budget | None,
    effort: str,
    workspace: Workspace,
    samplers: Samplers | None,
) -> _Result:
    """Each stage leaves its result in the workspace, and skips what it finds there."""
    is_causal_text = writes_text(model) and bool(source.prompts or source.is_text)
    proxy = ProxyModel(targets, workspace)

    if source.prompts:
        written = source.batches[: source.statistics_batches]
        tokens = statistics_tokens(model, effort) - len(written) * window_size(model)
        sampled = sample_windows(model, proxy, source.prompts, max(tokens, 1), samplers)
        batches = interleaved(as_batches(model, sampled), written)
    else:
        unseen = held_out_count(len(source.batches)) if effort == "best" else 0
        batches = source.batches[: min(source.statistics_batches, len(source.batches) - unseen)]
    count = measured_windows(model, len(batches), effort) if is_causal_text else len(batches)
    measured, unmeasured = batches[:count], batches[count:]
    if is_causal_text:
        measured += opening_batches(measured)
    batches = measured + unmeasured

    sensitivities = measure_sensitivity(model, targets, measured, proxy, len(unmeasured))
    _report_spoilt(sensitivities)
    collect_hessians(model, proxy, batches, sensitivities)
    proxy.free_device()

    if budget:
        targets = budget.spend(measure_costs(targets, budget.choices, sensitivities, workspace))
    steps = _round_each(targets, sensitivities, effort, workspace)

    def read(target: Target) -> Parts:
        return dict(workspace.read(steps[target.key]))

    result = match_sinks(model, targets, read, batches) if is_causal_text else read
    if effort == "best" and is_worth_distilling(targets):
        batches = source.batches
        if source.prompts:
            # Fresh text, since the rounding's errors are smaller on what it was fitted to.
            written = batches[source.statistics_batches :]
            tokens = TOKENS["best"][1] + (len(sampled) - len(written)) * window_size(model)
            more = sample_windows(model, proxy, source.prompts, tokens, samplers)[len(sampled) :]
            batches = interleaved(as_batches(model, more), written)
        result = distil(model, targets, result, proxy, batches, f"distilled-{Fingerprint(steps)}")
    return targets, map(result, targets)


def _fit_each(targets: Sequence[Target], importance: Mapping[str, Tensor]) -> Iterator[Parts]:
    with progress("Quantizing", sum(target.parameter.numel() for target in targets)) as bar:
        for target in targets:
            yield target.grid.fit(target.matrix(), importance.get(target.key))
            bar.update(target.parameter.numel())
            release_freed_memory()


def _round_each(
    targets: Sequence[Target],
    sensitivities: Mapping[str, Sensitivity],
    effort: str,
    workspace: Workspace,
) -> dict[str, str]:
    """Returns the step that holds each result."""
    # Refitting doubles the time. It gains 3 to 4% below 4 bits, and about 1% from there up.
    refits = [effort == "best" or each.grid.bits < 4 for each in targets]
    steps = [
        f"rounded-{at}-{Fingerprint(each.grid, refits[at])}" for at, each in enumerate(targets)
    ]
    todo = [at for at, step in enumerate(steps) if not workspace.has(step)]
    with progress("Rounding", sum(targets[at].parameter.numel() for at in todo)) as bar:
        for at in todo:
            target, sensitivity = targets[at], sensitivities[targets[at].key]
            if (hessian := load_hessian(at, target.parameter.device, workspace)) is None:
                parts = target.grid.fit(target.matrix(), None)
                bar.update(target.parameter.numel())
            else:
                weight = target.matrix()
                objective = target.grid.objective(weight, hessian, sensitivity.tokens)
                del hessian
                feedback = plan_row_feedback(sensitivity.outputs, weight)
                parts = round_with_row_feedback(
                    target.grid, weight, objective, feedback, refits[at], bar.update
                )
                del objective, weight
            workspace.store(steps[at], parts)
            del parts
            release_freed_memory()
    return {target.key: step for target, step in zip(targets, steps, strict=True)}


def _file_bytes(targets: Sequence[Target], budget: Budget | None, writer: Writer) -> int:
    if budget:
        return min(budget.bytes, budget.largest)
    matrices = sum(target.grid.stored_bytes(target.shape) or 0 for target in targets)
    return matrices + (writer.other_bytes(targets, matrices) if writer.output else 0)


def _can_run(model: nn.Module, targets: Sequence[Target], source: Source) -> bool:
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
    return True


def _fingerprint(
    model: nn.Module, targets: Sequence[Target], source: Source, effort: str
) -> Fingerprint:
    """Grids are left out, so that runs for several sizes can share their statistics."""
    settings: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    settings = {key: each for key, each in settings.items() if key != "quantization_config"}
    found = Fingerprint(version("anybit"), _WORKSPACE_VERSION, repr(model), settings, TOKENS)
    found.add([source.prompts, source.batches, effort])
    found.add(other_tensors(model, targets))
    with progress("Checking", len(targets)) as bar:
        for target in targets:
            found.add([target.key, target.parameter.device.type, target.read()])
            bar.update()
    return found


def _report_spoilt(sensitivities: Mapping[str, Sensitivity]) -> None:
    if spoilt := [key for key, each in sensitivities.items() if not each.columns.isfinite().all()]:
        warnings.warn(
            f"Calibration gave NaN or infinite values in {spoilt[0]} and {len(spoilt) - 1} more, "
            "so their fit is less accurate. Check the batches.",
            stacklevel=5,
        )
