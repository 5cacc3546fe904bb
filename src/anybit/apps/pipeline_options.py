"""The options of Transformers' pipeline. Each one works, or is refused."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from anybit.accelerator import get_accelerator
from anybit.checkpoint.config import quantization_entry, read_json
from anybit.engine.config import EngineConfig
from anybit.engine.values import number
from anybit.errors import InputError, suggestion

FILTERS = ("top_k", "top_p", "min_p", "repetition_penalty")
# Those that Transformers' `generate` takes too.
GENERATION = (
    *("max_new_tokens", "max_length", "do_sample", "temperature", "num_return_sequences"),
    *("eos_token_id", "pad_token_id", "stop_strings", *FILTERS),
)
_FOR_TEXTS = ("prefix", "add_special_tokens")
_FOR_CHATS = ("continue_final_message", "tools", "documents", "tokenizer_encode_kwargs")
_PIPELINE = (
    *("return_full_text", "return_text", "return_tensors", "skip_special_tokens"),
    *("clean_up_tokenization_spaces", "truncation", "padding", "handle_long_generation"),
    *("batch_size", "num_workers", *_FOR_TEXTS, *_FOR_CHATS),
)
# These values ask for what the engine does anyway.
_NEUTRAL = {"num_beams": 1, "use_cache": True}
_BOOKKEEPING = ("transformers_version", "_from_model_config", "bos_token_id")
_CHOICES = {
    "padding": (True, False, "longest", "do_not_pad"),  # prompts of any lengths share a batch
    "truncation": (True, False, "longest_first", "only_first", "do_not_truncate"),
    "handle_long_generation": ("hole",),
}
_DTYPES = {
    **dict.fromkeys(("auto", "float32", "float"), torch.float32),
    **dict.fromkeys(("float16", "half"), torch.float16),
    "bfloat16": torch.bfloat16,
}


def take_device(config: EngineConfig, options: dict[str, Any]) -> EngineConfig:
    """Takes Transformers' two ways to name a device out of the options."""
    for key in ("device", "device_map"):
        device = options.pop(key, None)
        if isinstance(device, Mapping) and list(device) == [""]:
            device = device[""]
        if isinstance(device, int):
            device = "cpu" if device < 0 else f"{get_accelerator().device.type}:{device}"
            if device.startswith("cpu:"):
                raise InputError(f"{key} is the index of a GPU, but none can be used. Drop it.")
        if device is not None and device != "auto":
            placed = replace(config, device=device)
            if config.device not in (None, placed.device):
                raise InputError(f"{key} is {device}, but {config.device} was asked for too.")
            config = placed
    return config


def take_dtype(options: dict[str, Any]) -> torch.dtype:
    older = options.pop("torch_dtype", None)
    asked = options.pop("dtype", None) or older or "auto"
    if (dtype := _DTYPES.get(str(asked).lower().removeprefix("torch."))) is None:
        raise InputError(
            f"dtype must be 'auto', float32, float16 or bfloat16, not {asked!r}. For fewer bits, "
            "pass quantization_config."
        )
    return dtype


def check_dtype(folder: Path, dtype: torch.dtype) -> None:
    """Our graph keeps weights as they are stored and adds in float32, so it meets a request for 16
    bits only if they are stored in no more."""
    config = read_json(folder / "config.json")
    stored = config.get("dtype") or config.get("torch_dtype")
    if (
        dtype.itemsize == 2
        and stored not in ("float16", "bfloat16")
        and not quantization_entry(folder)
    ):
        raise InputError(
            f"dtype is {dtype}, but the engine keeps this model's weights in float32, as they are "
            "stored. Drop dtype, or pass quantization_config to save memory."
        )


def check_remote_code(folder: Path) -> None:
    if "auto_map" in read_json(folder / "config.json"):
        raise InputError(
            "trust_remote_code asks to run this model's own code, which anybit never does. Drop "
            "it, to run the architecture that Transformers knows."
        )


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any], route: str) -> dict[str, Any]:
    """A call's options over the pipeline's. Only the eager route takes options that we lack."""
    given = {key: value for key, value in later.items() if value is not None}
    if hasattr(given.get("generation_config"), "to_diff_dict"):
        stated = given.pop("generation_config").to_diff_dict()
        given = {key: value for key, value in stated.items() if key not in _BOOKKEEPING} | given
    if "stop_sequence" in given:
        given["stop_strings"] = given.pop("stop_sequence")
    for key, value in given.items():
        is_known = key in _PIPELINE or key in GENERATION
        if key in _CHOICES and value not in _CHOICES[key]:
            raise InputError(f"{key} must be one of {_CHOICES[key]}, not {value!r}.")
        if not is_known and route == "native" and (key, value) not in _NEUTRAL.items():
            hint = "" if key in _NEUTRAL else suggestion(key, _PIPELINE + GENERATION)
            raise InputError(f"anybit.pipeline does not support {key}={value!r}.{hint}")
    for key, least in (
        ("batch_size", 1),
        ("num_workers", 0),
        ("max_length", 1),
        ("num_return_sequences", 1),
    ):
        if key in given:
            given[key] = number(key, given[key], least, whole=True)
    options = dict(earlier)
    if "max_length" in given and not is_truncating(options | given):
        options.pop("max_new_tokens", None)
    options |= given
    if "return_text" in options and bool(options["return_text"]) == bool(
        options.get("return_tensors")
    ):
        raise InputError("The result is either text or tensors. Set return_tensors alone.")
    return options


def lacking(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that only Transformers' `generate` can carry out."""
    return {
        key: value
        for key, value in options.items()
        if key not in _PIPELINE + GENERATION and (key, value) not in _NEUTRAL.items()
    }


def is_truncating(options: Mapping[str, Any]) -> bool:
    return options.get("truncation", False) not in (False, "do_not_truncate")


def check_kind(prompt: object, options: Mapping[str, Any]) -> None:
    is_text = isinstance(prompt, str)
    if not is_text and not (
        isinstance(prompt, list | tuple) and prompt and isinstance(prompt[-1], Mapping)
    ):
        raise InputError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
    for key in filter(options.get, _FOR_CHATS if is_text else _FOR_TEXTS):
        needed = "a chat" if is_text else "a text"
        raise InputError(f"{key} has no effect on this prompt, since it needs {needed}. Drop it.")
