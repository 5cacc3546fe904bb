"""Merges an adapter into a model, and measures what that loses."""

import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn

from anybit.backends.placement import place
from anybit.checkpoint.config import read_json
from anybit.checkpoint.staging import check_not_replaced, check_output, staged_folder
from anybit.checkpoint.summary import Summary, summarize
from anybit.checkpoint.tensors import TensorFiles
from anybit.conversion.convert import convert
from anybit.data.files import read_examples
from anybit.errors import CheckpointError, InputError
from anybit.integrations.transformers.models import check_predicts_tokens, load_model
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.models.adapter import KNOWN_SETTINGS
from anybit.nn import Linear
from anybit.nn.layers import set_activations
from anybit.quantization.calibration import windows as text
from anybit.quantization.config import QuantConfig
from anybit.quantization.divergence import divergence_terms
from anybit.store.locate import copy_side_files
from anybit.tensor.fit import check_values

_SCORED_TOKENS = 2048
# Any other must be off. One of them would make PEFT import a module that the file names.
_MERGEABLE = {*KNOWN_SETTINGS, "modules_to_save", "target_parameters", "trainable_token_indices"}
_REWRITE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Merged:
    """Divergences are mean KL(unmerged || other), in nats."""

    model: Summary
    tokens: int
    kl_divergence: float
    kl_divergence_without_adapter: float


@torch.no_grad()
def merge(
    base: Callable[[], tuple[Path, QuantConfig | None]],
    adapter: Path,
    output: Path,
    force: bool,
    as_float: bool,
    data: Path | None,
) -> Merged:
    """`base` gives a quantized model, or a float one and how to quantize it."""
    check_output(output, force)
    settings, tensors = _read_adapter(adapter)
    (source, quantize), device = base(), place().device
    check_not_replaced(output, source, adapter, data)
    config = check_predicts_tokens(source)
    # A budget counts the float tensors too, so they load as they will be saved.
    model = load_model(source, "auto" if quantize else torch.float32, quantize, device)
    nn.Module.float(model)  # Transformers' own refuses a quantized model
    windows = _windows(model, load_tokenizer(str(source), config), data)
    plain = _predictions(model, windows)
    tuned = _attach(model, settings, tensors, adapter)
    wanted = _predictions(tuned, windows)
    without_adapter = _divergence(wanted, plain)
    del plain, model
    with staged_folder(output, force) as folder:
        if as_float:
            del tuned
            tuned = _attach(_dequantized(source, folder, device), settings, tensors, adapter)
        merged = tuned.merge_and_unload(progressbar=True)
        merged.to(config.dtype or torch.float32).save_pretrained(folder)
        del tuned, merged
        copy_side_files(source, folder)
        summary = replace(summarize(folder), folder=str(output))
        found = _predictions(load_model(folder, device=device), windows)
    if (divergence := _divergence(wanted, found)) > max(without_adapter / 2, 1e-4):
        warnings.warn(
            "The merged model has lost much of the adapter's effect on this text. Run the adapter "
            "unmerged, or merge with --float and quantize that.",
            stacklevel=2,
        )
    return Merged(summary, sum(map(len, windows)), divergence, without_adapter)


def _dequantized(source: Path, scratch: Path, device: torch.device) -> Any:
    """In fp32, since half precision would round much of a small update away."""
    convert(str(source), scratch / "float", "float", "float32")
    try:
        return load_model(scratch / "float", device=device)
    finally:
        shutil.rmtree(scratch / "float")


def _read_adapter(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    names = "adapter_config.json", "adapter_model.safetensors"
    if lacking := [name for name in names if not (folder / name).is_file()]:
        raise CheckpointError(
            f"{folder} has no {lacking[0]}. Give a folder that `anybit finetune` or PEFT saved, "
            "with safetensors."
        )
    settings = read_json(folder / names[0])
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{folder} holds a {kind} adapter. anybit merges only LoRA and DoRA.")
    if refused := [key for key, each in settings.items() if each and key not in _MERGEABLE]:
        raise InputError(f"{folder} sets {refused[0]}, which anybit cannot merge.")
    if str(start := settings.get("init_lora_weights")).lower().startswith(_REWRITE_THE_BASE):
        raise InputError(
            f"{folder} began with {start}, which changed its base model. Save it as plain LoRA, "
            "with PEFT's path_initial_model_for_weight_conversion."
        )
    tensors = dict(TensorFiles([folder / names[1]]))
    for key, each in tensors.items():
        if each.is_floating_point():
            check_values(each, f"{key} in {folder}")
    return settings, tensors


def _attach(model: Any, settings: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> Any:
    """PEFT itself would only warn of tensors that are missing or left over."""
    known = {each.name for each in fields(LoraConfig) if each.init}
    own = {key: each for key, each in settings.items() if key in known & _MERGEABLE}
    own |= {"init_lora_weights": True, "inference_mode": True, "base_model_name_or_path": None}
    _untie_if_adapted(model, tensors)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # our GPT-2 has plain layers
            tuned = get_peft_model(model, LoraConfig(**own), low_cpu_mem_usage=True)
        report: Any = set_peft_model_state_dict(tuned, dict(tensors), low_cpu_mem_usage=True)
    except (ValueError, TypeError, RuntimeError, LookupError, AttributeError, re.error) as error:
        raise _misfit(folder, " ".join(str(error).split())[:300]) from error
    for name, each in tuned.named_parameters():
        if each.is_meta:
            raise _misfit(folder, f"it lacks {name}")
    for key in report.unexpected_keys:
        raise _misfit(folder, f"the model has no place for {key}")
    return tuned.to(model.device, torch.float32).eval()


def _misfit(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter in {folder} does not fit this model: {reason.rstrip('.')}. Name the model "
        "that it was trained on."
    )


def _untie_if_adapted(model: Any, tensors: dict[str, Tensor]) -> None:
    """Or a change to the head would also reach the embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    names = [name for name, each in model.named_modules() if each is head or each is embedding]
    if head.weight is embedding.weight and any(f".{n}." in key for n in names for key in tensors):
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}


def _windows(model: Any, tokenizer: Any, data: Path | None) -> list[Tensor]:
    if data is None:
        return text.text_windows(model, tokenizer, text.builtin_texts(tokenizer))
    texts = [text.example_text(each, tokenizer) for each in read_examples(data)]
    if not (windows := text.packed_windows(model, tokenizer, texts, _SCORED_TOKENS)):
        raise InputError(f"{data} has no text to measure on. Give another file, or none.")
    return windows


def _predictions(model: Any, windows: list[Tensor]) -> list[Tensor]:
    """With exact activations, so that only the weights count."""
    layers = {each: each.activations for each in model.modules() if isinstance(each, Linear)}
    set_activations(model, "float")
    outputs = (model(input_ids=each[None].to(model.device), use_cache=False) for each in windows)
    found = [each.logits[0].float().log_softmax(-1).cpu() for each in outputs]
    for layer, activations in layers.items():
        layer.activations = activations
    return found


def _divergence(wanted: list[Tensor], found: list[Tensor]) -> float:
    total = sum(float(divergence_terms(p, q).sum()) for p, q in zip(wanted, found, strict=True))
    return total / sum(map(len, wanted))
