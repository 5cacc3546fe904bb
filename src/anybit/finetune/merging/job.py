"""The whole job of `anybit merge`: from a model and an adapter to the merged model's folder.

The update is always merged exactly. Given held-out data and the float weights, the merged floats
are also quantized anew, and that smaller model is written if it is seen to keep the tuning.
"""

import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch
from huggingface_hub import try_to_load_from_cache

from anybit.accelerator.host import free_memory
from anybit.apps.open_model import Announce, open_folder
from anybit.backends.placement import place
from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.checkpoint.adapter_base import check_base
from anybit.checkpoint.card import hub_source, write_card
from anybit.checkpoint.config import quantization_entry, stated_quantization
from anybit.checkpoint.side_files import has_tokenizer
from anybit.checkpoint.staging import (
    check_not_replaced,
    check_output,
    scratch_beside,
    staged_folder,
)
from anybit.checkpoint.summary import Summary, summarize
from anybit.checkpoint.tensors import has_weights, weight_files
from anybit.conversion.convert import convert
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError
from anybit.finetune.data import Sample, context_of, read_samples
from anybit.finetune.merging import base, kept, precision, saving
from anybit.finetune.merging.kept import LEAST_SHARE, Predictions
from anybit.finetune.merging.outline import write_outline
from anybit.integrations.exports.export import Export, Exported
from anybit.integrations.exports.run import check_export, open_export, quantize_for
from anybit.integrations.peft.attach import attach, merge_and_unload
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.quantization.calibration.windows import builtin_texts, text_windows
from anybit.quantization.config import QuantConfig
from anybit.quantization.resources import check_disks
from anybit.store.resolve import resolve
from anybit.tensor import QuantizedTensor

Method = Literal["low-rank term", "refit", "float"]
Written = TypeVar("Written", Summary, Exported)

_BYTES_FOR_A_FLOAT_MERGE = 6  # for each weight: fp32, and the pages of the file


@dataclass(frozen=True)
class Job:
    adapter: Path
    output: Path
    force: bool = False
    as_float: bool = False
    data: os.PathLike[str] | None = None  # held-out examples


@dataclass(frozen=True)
class Losses:
    """On the learned tokens of the data, in nats."""

    without_adapter: float
    with_adapter: float
    merged: float
    gain_kept: float | None  # None if the adapter does not lower the loss


@dataclass(frozen=True)
class Merged(Generic[Written]):
    """Divergences are mean KL(unmerged || other), in nats, for a model that predicts tokens."""

    model: Written
    method: Method
    added_bytes: int  # over the model without the adapter
    update_kept: float | None  # None after a refit, and for an adapter that changes nothing
    losses: Losses | None = None
    tokens: int = 0
    kl_divergence: float | None = None
    kl_divergence_without_adapter: float | None = None


@torch.no_grad()
def merge(
    job: Job,
    model: str,
    quantize: QuantConfig | None = None,
    asked: Collection[str] = (),
    announce: Announce | None = None,
) -> Merged[Summary]:
    """The arguments after `job` are `open_model`'s: they say how a float model is quantized."""
    check_output(job.output, job.force)
    adapter, quantize = Adapter(job.adapter), quantize or QuantConfig()
    source = named = _open_base(job, model, adapter)
    config, on_load = base.trained_config(named, adapter), None
    samples = _read_data(job.data, named, adapter, config) if job.data else []
    # A cached copy has only the checkpoint's own head, and only language models have one.
    can_cache = base.predicts_tokens(config) and base.is_own_class(named, config)
    if quantization_entry(named) or (can_cache and not job.as_float):
        source = open_folder(model, quantize, asked, announce)
        check_not_replaced(job.output, source)
    elif not job.as_float:
        on_load = quantize
    elif asked:
        warnings.warn(
            f"--float merges into the float weights, so the options for quantizing "
            f"({', '.join(asked)}) have no effect.",
            stacklevel=2,
        )
    with staged_folder(job.output, job.force) as folder:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            work = _Merging(job, adapter, source, on_load, Path(scratch), samples)
            result = work.exactly(config.dtype or torch.float32)
            if job.data and not job.as_float and (floats := _float_weights(named)):
                result = work.refit(floats, result) or result
            for path in Path(result.model.folder).iterdir():
                path.rename(folder / path.name)
        write_card(folder, source, is_tuned=True)
    return replace(result, model=replace(result.model, folder=str(job.output)))


@torch.no_grad()
def merge_for(to: str, job: Job, model: str, settings: Mapping[str, Any]) -> Merged[Exported]:
    """For another runtime, which holds no low-rank term: the merged floats are quantized anew."""
    if job.as_float and (to != "gguf" or settings):
        raise InputError("With --to, --float is for gguf, and takes no options for quantizing.")
    export = open_export(to, job.output, job.force, {"effort": "balanced", **settings})
    adapter, resolved = Adapter(job.adapter), resolve(model)
    export.check_model(open_folder(model) if resolved.kind == "gguf" else resolved.path)
    named = _open_base(job, model, adapter)
    if not base.predicts_tokens(config := base.trained_config(named, adapter)):
        raise InputError(
            f"The adapter is for {config.architectures[0]}, and {to} for writing text."
        )
    samples = _read_data(job.data, named, adapter, config) if job.data else []
    if not (floats := _float_weights(named)) and not job.as_float:
        warnings.warn(
            f"{model} is already quantized, so the two errors add up. Its float original would "
            "give a better model.",
            stacklevel=2,
        )
    with scratch_beside(job.output) as scratch:
        _check_before_merging(export, job.as_float, floats or named, adapter, scratch)
        work = _Merging(
            replace(job, as_float=True), adapter, floats or named, None, scratch, samples
        )
        merged = work.exactly(config.dtype or torch.float32).model.folder
        write_card(Path(merged), named, is_tuned=True)  # where an export finds the licence
        if job.as_float:
            from anybit.integrations.exports.gguf.exact import write_floats  # needs an extra

            written = write_floats(Path(merged), job.output, job.force)
        else:
            written = quantize_for(merged, export)
        del export  # and the model that it holds
        shutil.rmtree(merged)
        return work.measured(written, "float" if job.as_float else "refit", to == "gguf")


def _check_before_merging(
    export: Export, as_float: bool, source: Path, adapter: Adapter, scratch: Path
) -> None:
    # The export itself gives its warnings.
    with tempfile.TemporaryDirectory(dir=scratch) as name, warnings.catch_warnings(action="ignore"):
        write_outline(outline := Path(name), source, adapter)
        # The merged floats will lie beside the output.
        merged_bytes = sum(each.stat().st_size for each in weight_files(outline))
        check_disks({export.output: merged_bytes * (2 if as_float else 1)})
        try:
            if as_float:
                from anybit.integrations.exports.gguf.exact import check_floats  # needs an extra

                check_floats(outline)
            else:
                check_export(outline, export, beside=merged_bytes)
        except InputError as error:
            raise InputError(str(error).replace(name, str(source))) from error


def _open_base(job: Job, model: str, adapter: Adapter) -> Path:
    named = open_folder(model)
    typed, data = Path(os.path.expanduser(model)), Path(job.data) if job.data else None
    check_not_replaced(job.output, typed if typed.exists() else None, named, adapter.folder, data)
    check_base(adapter, named)
    return named


class _Merging:
    """Writes each candidate into a folder of its own, and measures what was written."""

    def __init__(
        self,
        job: Job,
        adapter: Adapter,
        source: Path,
        quantize: QuantConfig | None,
        scratch: Path,
        samples: Sequence[Sample],
    ) -> None:
        self._job, self._adapter, self._source, self._quantize = job, adapter, source, quantize
        self._scratch, self._samples = scratch, samples
        # `exactly` measures these: the unmerged model, and the one without the adapter.
        self._wanted: Predictions | None = None
        self._base_bytes, self._base_loss, self._base_divergence = 0, 0.0, 0.0

    def exactly(self, dtype: torch.dtype) -> Merged[Summary]:
        """`dtype` is the model's own."""
        result = self._exactly(dtype, may_round=True)
        return self._exactly(dtype, may_round=False) if _falls_short(result) else result

    def measured(self, written: Exported, method: Method, is_read: bool) -> Merged[Exported]:
        """Another runtime's model is measured where an importer reads it."""
        found = None
        if is_read and self._wanted:
            convert(written.output, folder := self._scratch / "written", "float", "float32")
            found = self._predict(load_model(folder, device=place().device))
        return self._scored(written, method, 0, None, found)

    def _exactly(self, dtype: torch.dtype, may_round: bool) -> Merged[Summary]:
        """Unless `may_round`, what is not quantized stays in fp32."""
        job, folder = self._job, self._scratch / "exact"
        shutil.rmtree(folder, ignore_errors=True)
        model = base.load_base(
            self._source, self._adapter, self._scratch, self._quantize, job.as_float
        )
        self._samples = self._samples or _builtin_samples(model, self._source)
        self._base_bytes = _bytes(model, dtype)
        before, plain = kept.sketches(model), self._predict(model)
        packed, tuned = precision.quantized_weights(model), attach(model, self._adapter)
        self._wanted = self._predict(model)  # PEFT has changed it in place
        if plain and self._wanted:
            self._base_loss, self._base_divergence = plain.loss, self._wanted.divergence(plain)
        model = merge_and_unload(tuned)
        after = kept.sketches(model)
        if may_round:
            precision.requantize(model, packed)
            precision.narrow(model, dtype, kept.updates(before, after))
        saving.save(model, folder, self._source, self._adapter.folder)
        del model, tuned, plain, packed
        written = load_model(folder, device=place().device)
        share = kept.share_of_update(before, after, kept.sketches(written))
        method: Method = "float" if job.as_float else "low-rank term"
        return self._result(folder, method, share, self._predict(written))

    def refit(self, floats: Path, exact: Merged[Summary]) -> Merged[Summary] | None:
        """None unless it is smaller, and keeps the share by more than the measure's own noise."""
        wanted, entry = self._wanted, quantization_entry(Path(exact.model.folder))
        if not (wanted and entry and exact.losses and exact.losses.gain_kept):
            return None
        if _BYTES_FOR_A_FLOAT_MERGE * exact.model.weights > free_memory():
            return None
        allowed = (1 - LEAST_SHARE) * (exact.losses.without_adapter - wanted.loss)
        model = base.load_base(floats, self._adapter, self._scratch, None, True)
        before = kept.sketches(model)
        model = merge_and_unload(attach(model, self._adapter))
        # A new fit lies further from the unmerged model than its floats do.
        if not wanted.margin(kept.predict(model, self._samples)) < allowed:
            return None
        dtype = base.trained_config(floats, self._adapter).dtype or torch.float32
        precision.narrow(model, dtype, kept.updates(before, kept.sketches(model)))
        saving.save(model, merged := self._scratch / "floats", self._source, self._adapter.folder)
        del model
        settings = {
            each.name: entry[each.name] for each in fields(QuantConfig) if each.name in entry
        }
        if entry["format_version"] == 1 and (entry.get("bits") or entry.get("size")):
            settings["family"] = "table"  # so that the result runs wherever its base does
        folder = self._scratch / "refit"
        try:
            quantize_to_folder(str(merged), folder, QuantConfig(**settings))
        except InputError:  # such as a budget that an untied head does not fit
            return None
        found = kept.predict(load_model(folder, device=place().device), self._samples)
        result = self._result(folder, "refit", None, found)
        holds = found.loss - wanted.loss + wanted.margin(found) <= allowed
        return result if holds and result.added_bytes < exact.added_bytes else None

    def _predict(self, model: Any) -> Predictions | None:
        return kept.predict(model, self._samples) if self._samples else None

    def _result(
        self, folder: Path, method: Method, share: float | None, found: Predictions | None
    ) -> Merged[Summary]:
        summary = summarize(folder)
        added = sum(each.bytes for each in summary.tensors) - self._base_bytes
        return self._scored(summary, method, added, share, found)

    def _scored(
        self,
        model: Written,
        method: Method,
        added: int,
        share: float | None,
        found: Predictions | None,
    ) -> Merged[Written]:
        if not (found and (wanted := self._wanted)):
            return Merged(model, method, added, share)
        loss, divergence = self._base_loss, self._base_divergence
        gain_kept = (loss - found.loss) / (loss - wanted.loss) if loss > wanted.loss else None
        losses = Losses(loss, wanted.loss, found.loss, gain_kept) if self._job.data else None
        measures = len(found.losses), wanted.divergence(found), divergence
        return Merged(model, method, added, share, losses, *measures)


def _falls_short(result: Merged[Summary]) -> bool:
    share = result.losses.gain_kept if result.losses else None
    return share is not None and share < LEAST_SHARE


def _read_data(data: os.PathLike[str], folder: Path, adapter: Adapter, config: Any) -> list[Sample]:
    if not base.predicts_tokens(config):
        raise InputError(
            f"--data is measured by next tokens, which {config.architectures[0]} does not predict. "
            "Drop it."
        )
    tokenizer = Tokenizer(folder, adapter.folder)
    if not (samples := kept.some_of(read_samples(data, tokenizer, None, context_of(config)))):
        raise InputError(
            f"{os.fspath(data)} has no text to measure on. Give another file, or none."
        )
    return samples


def _builtin_samples(model: Any, folder: Path) -> list[Sample]:
    if not (base.predicts_tokens(model.config) and has_tokenizer(folder)):
        return []
    tokenizer = load_tokenizer(str(folder), model.config)
    windows = text_windows(model, tokenizer, builtin_texts(tokenizer))
    return kept.some_of([Sample(ids, torch.arange(len(ids)) > 0) for ids in windows])


def _bytes(model: Any, dtype: torch.dtype) -> int:
    return sum(
        each.nbytes if isinstance(each, QuantizedTensor) else each.numel() * dtype.itemsize
        for each in model.parameters()
    )


def _float_weights(model: Path) -> Path | None:
    """The model itself, or what its card says that it was quantized from, if that is at hand."""
    if not (entry := quantization_entry(model)):
        return model
    if entry.get("converted_from") or holds_adapter(model) or not (name := hub_source(model)):
        return None
    repository, _, commit = name.partition("@")
    found = try_to_load_from_cache(repository, "config.json", revision=commit)
    if not isinstance(found, str):
        return None
    folder = Path(found).parent
    return folder if has_weights(folder) and not stated_quantization(folder) else None
