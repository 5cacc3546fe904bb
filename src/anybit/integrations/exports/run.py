"""The whole job of `anybit quantize --to`."""

import copy
import pkgutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import nn

from anybit.backends.placement import place
from anybit.checkpoint.adapter import holds_adapter
from anybit.errors import AnybitError, InputError
from anybit.integrations.exports.export import Export, Exported
from anybit.integrations.transformers.quantize import float_folder, load_unfitted, whole_model
from anybit.quantization.calibration.sources import Calibration
from anybit.quantization.config import QuantConfig
from anybit.quantization.efforts import check_room
from anybit.quantization.plan import Target, tower_of
from anybit.quantization.workspace import Workspace

# Each is imported when it is asked for, since some need an extra of the same name.
EXPORTS = MappingProxyType(
    {
        "gguf": "anybit.integrations.exports.gguf.quantized:GgufExport",
        "mlx": "anybit.integrations.exports.mlx:MlxExport",
        "compressed-tensors": (
            "anybit.integrations.exports.compressed_tensors:CompressedTensorsExport"
        ),
    }
)


def open_export(to: str, output: Path, force: bool, settings: Mapping[str, Any]) -> Export:
    """Refuses what is wrong with the settings or the output."""
    if to not in EXPORTS:
        raise InputError(f"Cannot write {to!r}. Choose from anybit, {', '.join(EXPORTS)}.")
    with needing_extra(to):
        kind: type[Export] = pkgutil.resolve_name(EXPORTS[to])
    export = kind(output, force, settings)
    export.check_output()
    return export


@contextmanager
def needing_extra(to: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise AnybitError(
            f"--to {to} needs {error.name}. Install it with: pip install 'anybit[{to}]'"
        ) from error


def quantize_for(
    model: str, export: Export, calibration: Calibration = None, workspace: Workspace | None = None
) -> Exported:
    """Runs that are given one `workspace` share what does not depend on their formats."""
    resolved = whole_model(model, export.output)
    if resolved.kind != "gguf":
        export.check_model(resolved.path)
    with float_folder(resolved) as source:
        if resolved.kind == "gguf":
            export.check_model(source)
        if holds_adapter(source):
            raise adapter_refusal(model, export.name)
        unfitted, config = _planned(source, export)
        # The workspace outlives a failed write, so that a full disk does not cost the whole run.
        with nullcontext(workspace) if workspace else Workspace() as own:
            unfitted.hf_quantizer.fit(unfitted, calibration, own, export, config)
    return export.result


def check_export(source: Path, export: Export, beside: int) -> None:
    """Refuses what `quantize_for` would, as far as that does not depend on the weights' values."""
    unfitted, config = _planned(source, own := copy.copy(export))
    check_room(unfitted, unfitted.hf_quantizer.targets, config, own, beside)


def _planned(source: Path, export: Export) -> tuple[Any, QuantConfig]:
    """The model, whose quantizer has the export's targets, and the settings for their fit."""
    unfitted = load_unfitted(source, QuantConfig(), place().device)
    offered = unfitted.hf_quantizer.targets
    offered = offered if export.keeps_tower else _without_tower(unfitted, offered)
    if not (targets := export.plan(unfitted, source, offered)):
        raise InputError("Nothing is left to quantize. Skip fewer layers.")
    planned = {target.key for target in targets}
    floats = [each for each in offered if each.key not in planned]
    for target in floats:
        _keep_in_float(target)
    unfitted.hf_quantizer.targets = targets
    return unfitted, replace(export.config, skip=[name for each in floats for name in each.layers])


def adapter_refusal(model: str, to: str) -> InputError:
    return InputError(
        f"{model} has an adapter beside its weights, which {to} cannot hold. "
        f"Use `anybit merge {model} {model} --to {to}`."
    )


def report_tower(model: Any) -> None:
    if any(list(each.parameters(recurse=False)) for each in tower_of(model)):
        warnings.warn("Only the language model is written, so it sees no images.", stacklevel=3)


def _without_tower(model: Any, targets: Sequence[Target]) -> list[Target]:
    """Its weights are emptied, so that they take no memory and no part of a budget."""
    report_tower(model)
    for module in (tower := tower_of(model)):
        for each in module.parameters(recurse=False):
            each.data = each.new_empty(0)
    return [each for each in targets if not tower.issuperset(each.layers.values())]


def _keep_in_float(target: Target) -> None:
    weight = nn.Parameter(target.read().contiguous(), requires_grad=False)
    for layer in target.layers.values():
        layer.weight = weight
