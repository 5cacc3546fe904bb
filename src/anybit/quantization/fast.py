"""The `fast` effort: one pass to weigh the columns, then an independent fit of each weight."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm

from anybit.backends.cpu.memory import release_freed_memory
from anybit.errors import InputError, first_line
from anybit.quantization.config import QuantConfig
from anybit.quantization.importance import measure_importance
from anybit.quantization.plan import Target, install
from anybit.quantization.text import builtin_texts, reads_text, text_batches
from anybit.tensor.fit import check_values
from anybit.tensor.quantized import quantize_as

Calibration = str | Iterable[Any] | None


def quantize_targets(
    model: nn.Module,
    targets: Sequence[Target],
    config: QuantConfig,
    tokenizer: Any,
    calibration: Calibration,
) -> None:
    # Everything is checked before anything is replaced, so that an error loses nothing.
    on_disk = {id(target.parameter) for target in targets if target.load}
    for name, parameter in model.named_parameters():
        if (
            parameter.is_floating_point()
            and id(parameter) not in on_disk
            and not nn.parameter.is_lazy(parameter)
        ):
            check_values(parameter, name)
    is_skeleton = any(target.parameter.is_meta for target in targets)
    importance = {} if is_skeleton else _importance(model, targets, tokenizer, calibration)

    total = sum(target.parameter.numel() for target in targets)
    with _progress("Quantizing", total) as bar:
        for target in targets:
            weight = target.read().T if target.transposed else target.read()
            quantized = quantize_as(weight, target.scheme, importance.get(target.key), target.key)
            install(target.layers, quantized, config.activations)
            bar.update(weight.numel())
            del weight
            release_freed_memory()


def _importance(
    model: nn.Module, targets: Sequence[Target], tokenizer: Any, calibration: Calibration
) -> dict[str, Tensor]:
    if calibration is not None:
        batches = _given_batches(model, tokenizer, calibration)
        return _measure(model, targets, batches)
    if tokenizer is None or not reads_text(model):
        return {}
    try:
        return _measure(model, targets, text_batches(model, tokenizer, builtin_texts(tokenizer)))
    except (TypeError, ValueError, IndexError, RuntimeError, AttributeError, KeyError) as error:
        if isinstance(error, InputError):
            raise
        warnings.warn(
            f"The model could not run the built-in text ({first_line(error)}), so the fit is "
            "unweighted and less accurate. Pass batches of its inputs as `calibration`.",
            stacklevel=4,
        )
        return {}


def _given_batches(model: nn.Module, tokenizer: Any, calibration: str | Iterable[Any]) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise InputError(
            "calibration must be a text, or a list of texts or of the model's inputs. "
            "Put a single batch in a list."
        )
    items = [calibration] if isinstance(calibration, str) else list(calibration)
    items = [item for item in items if not isinstance(item, str) or item]
    if not items:
        raise InputError("calibration is empty. Give it a text or a batch, or leave it out.")
    if not all(isinstance(item, str) for item in items):
        return items
    if tokenizer is None:
        raise InputError("A calibration text needs a tokenizer: pass `tokenizer=`.")
    return text_batches(model, tokenizer, items)


def _measure(model: nn.Module, targets: Sequence[Target], batches: list[Any]) -> dict[str, Tensor]:
    layers = len(targets) * len(batches)
    with _progress("Calibrating", layers) as bar:
        importance = measure_importance(model, targets, batches, bar.update)
        bar.update(max(0, layers - bar.n))
    return importance


def _progress(title: str, total: int) -> "tqdm[Any]":
    # The delay keeps small jobs silent.
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=title, total=total, bar_format=layout, delay=0.5, mininterval=0.25)
