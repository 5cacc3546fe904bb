"""Measures what quantizing did to each layer, and what other sizes would cost."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.summary import summarize
from anybit.data.examples import Example
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import load_unfitted
from anybit.integrations.transformers.quantizer import module_writer
from anybit.integrations.transformers.sampling import SAMPLERS
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.measure.accuracy import logits_of, score, scored_windows
from anybit.progress import progress
from anybit.quantization.budget.allocation import Budget
from anybit.quantization.budget.costs import measure_costs
from anybit.quantization.calibration.sampling import sample_windows
from anybit.quantization.calibration.sources import read_source, writes_text
from anybit.quantization.calibration.windows import as_batches, builtin_texts, encode, window_size
from anybit.quantization.config import QuantConfig
from anybit.quantization.plan import Target
from anybit.quantization.rounding.grid import Grid
from anybit.quantization.statistics.float32 import Float32Run
from anybit.quantization.statistics.importance import measure_importance
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.sensitivity import Sensitivity, measure_sensitivity
from anybit.quantization.workspace import Fingerprint, Workspace
from anybit.tensor import QuantizedTensor

HISTOGRAM_REACH = 5  # times the weights' root mean square, on each side
_BINS = 50
_TABLES_SHOWN = 12
_CURVE_START, _CURVE_END, _CURVE_POINTS = 3, 6, 4  # in bits
_CURVE_SPACING = 0.1  # bits above the smallest possible size, where that is larger


@dataclass(frozen=True)
class LayerAnalysis:
    name: str
    shape: tuple[int, int]
    format: str
    bits_per_weight: float
    root_mean_square: float
    largest: float  # in size
    histogram: list[int]  # outliers count in the end bins
    tables: list[list[float]]  # of a few rows, scaled to reach 1; one list if all rows share it
    error: float  # relative, in the Frobenius norm
    sensitivity: float | None  # the KL divergence that noise of 1% would add, estimated
    kl_divergence: float | None  # that this error adds, estimated without error feedback's gain


@dataclass(frozen=True)
class SizePoint:
    file_bytes: int
    bits_per_weight: float  # counting the whole file
    kl_divergence: float


@dataclass(frozen=True)
class Analysis:
    model: str
    reference: str
    effort: str
    text: str  # what was scored
    tokens: int
    point: SizePoint
    curve: list[SizePoint]  # of mixed formats at effort "fast"
    layers: list[LayerAnalysis]


def analyze(
    folder: Path,
    original: Path,
    names: tuple[str, str],
    given: tuple[str, Iterable[Example]] | None,
    windows: int,
) -> Analysis:
    """`folder` holds a quantized copy of `original`. `names` are what to call the two.

    `given` is the name of a text to score, and its examples.
    """
    source, examples = given or ("text that the model wrote", None)
    model = load_unfitted(original, QuantConfig())
    if not writes_text(model):
        raise InputError(
            f"{type(model).__name__} is not a causal language model. "
            "`anybit diff` compares any two."
        )
    targets, tokenizer = model.hf_quantizer.targets, load_tokenizer(str(original), model.config)
    quantized = load_model(folder, without_adapter=True)
    weights = _matching_weights(quantized, targets, names)
    batches = read_source(model, tokenizer, None, "fast").batches
    sensitivities = measure_sensitivity(model, targets, batches)
    with progress("Reading layers", len(weights)) as bar:
        layers = []
        for target in (each for each in targets if each.key in weights):
            layers.append(_layer(target, weights[target.key], sensitivities[target.key]))
            bar.update()
    if examples is None:
        scored = _sampled_windows(model, targets, tokenizer, windows)
    else:
        scored = scored_windows(examples, Tokenizer(original), window_size(model), windows)
    if not scored:
        raise InputError(
            f"{source} has under two tokens, so nothing can be predicted. Give a longer text."
        )
    # Kept, since every point of the curve is compared with them.
    wanted = {id(ids): _logits(Float32Run(model, targets), ids) for ids in scored}

    def divergence(logits: Any) -> float:
        return score(scored, logits, lambda ids: wanted[id(ids)]).kl_divergence or 0

    summary = summarize(folder)
    point = SizePoint(
        summary.file_bytes,
        8 * summary.file_bytes / summary.weights,
        divergence(logits_of(quantized)),
    )
    del quantized, weights
    curve = [
        SizePoint(
            size, 8 * size / summary.weights, divergence(lambda ids, run=run: _logits(run, ids))
        )
        for size, run in _mixes(model, targets, batches, sensitivities)
    ]
    effort = str((quantization_entry(folder) or {}).get("effort", "unknown"))
    return Analysis(
        *names, effort, source, sum(len(ids) - 1 for ids in scored), point, curve, layers
    )


def _matching_weights(
    quantized: Any, targets: Sequence[Target], names: tuple[str, str]
) -> dict[str, QuantizedTensor]:
    weights = {
        key: each for key, each in quantized.named_parameters() if isinstance(each, QuantizedTensor)
    }
    shapes = {target.key: target.shape for target in targets}
    for key, weight in weights.items():
        if shapes.get(key) != weight.shape:
            raise InputError(
                f"{names[1]} has no {key} like that of {names[0]}. "
                "Give its own original as the reference."
            )
    return weights


def _layer(target: Target, weight: QuantizedTensor, sensitivity: Sensitivity) -> LayerAnalysis:
    original = target.matrix().float()
    squares = (weight.dequantize(torch.float32) - original).square_()
    mean_square = float(original.square().mean())
    size = math.sqrt(mean_square)
    places = (original / (size or 1)).clamp_(-HISTOGRAM_REACH, HISTOGRAM_REACH)
    histogram = torch.histc(places, _BINS, -HISTOGRAM_REACH, HISTOGRAM_REACH)
    of_noise = added = None
    if sensitivity.is_known:
        rows, columns = sensitivity.row_shares, sensitivity.columns
        of_noise = 1e-4 * float(rows @ original.square().mean(1)) * float(columns.sum()) / 2
        added = float(rows @ squares @ columns) / 2
    return LayerAnalysis(
        target.key.removesuffix(".weight"),
        weight._spec.shape,
        weight._spec.label,
        weight.bits_per_weight,
        size,
        float(original.abs().max()),
        histogram.long().tolist(),
        _tables(weight),
        math.sqrt(float(squares.mean()) / (mean_square or 1)),
        of_noise,
        added,
    )


def _tables(weight: QuantizedTensor) -> list[list[float]]:
    kind = weight._spec.kind
    unstored = kind.entries or range(-(2 ** (kind.bits - 1)), 2 ** (kind.bits - 1))
    tables = torch.atleast_2d(weight._parts().get("table", torch.tensor(unstored))).double()
    shown = tables[:: max(1, len(tables) // _TABLES_SHOWN)][:_TABLES_SHOWN]
    scaled: Tensor = shown / shown.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return scaled.round(decimals=3).tolist()


def _sampled_windows(
    model: Any, targets: Sequence[Target], tokenizer: Any, count: int
) -> list[Tensor]:
    length = window_size(model)
    # Other openings than calibration's, so that the model is not scored on what it was fitted to.
    openings = [
        line for each in builtin_texts(tokenizer) for line in each.splitlines() if line.strip()
    ]
    prompts = [encode(tokenizer, each)[: min(16, length // 2)] for each in openings]
    with Workspace() as workspace:
        workspace.open(
            Fingerprint(
                "analyze",
                version("anybit"),
                model.name_or_path,
                *(target.read() for target in targets[:2]),
            )
        )
        proxy = ProxyModel(targets, workspace)
        prompts = [each for each in prompts if each]
        return sample_windows(model, proxy, prompts, length * count, SAMPLERS)[:count]


def _logits(run: Float32Run, ids: Tensor) -> Tensor:
    with run.running():
        logits: Tensor = run.forward(as_batches(run.model, [ids])[0]).logits[0]
    return logits


def _mixes(
    model: Any,
    targets: Sequence[Target],
    batches: list[Any],
    sensitivities: Mapping[str, Sensitivity],
) -> Iterator[tuple[int, Float32Run]]:
    """For each size on the curve, the file's bytes and the model."""
    writer = module_writer(model)
    limits = Budget(model, targets, QuantConfig(bits=64), writer)
    costs = measure_costs(targets, limits.choices, sensitivities)
    importance = measure_importance(model, targets, batches, lambda: None)
    least = 8 * limits.smallest / limits.weights + _CURVE_SPACING
    fitted: dict[str, Tensor] = {}
    grids: dict[str, Grid] = {}
    start = max(_CURVE_START, least)
    for bits in np.linspace(start, max(_CURVE_END, start + 1), _CURVE_POINTS).tolist():
        budget = Budget(model, targets, QuantConfig(bits=bits), writer)
        with warnings.catch_warnings(action="ignore"):  # a point need not land on its budget
            chosen = budget.spend(costs)
        with progress(f"Fitting {bits:.1f} bits", len(chosen)) as bar:
            for target in chosen:
                if grids.get(target.key) != target.grid:
                    parts = target.grid.fit(target.matrix(), importance.get(target.key))
                    fitted[target.key], grids[target.key] = target.as_weight(parts), target.grid
                bar.update()
        yield budget.file_bytes(chosen), Float32Run(model, targets, lambda each: fitted[each.key])
