"""A model's config.json, and anybit's entry in it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from anybit.errors import CheckpointError, first_line
from anybit.formats import FORMAT_VERSION

MAX_JSON_BYTES = 2**26
# compressed-tensors once used the second.
_ENTRY_KEYS = ("quantization_config", "compression_config")
# Transformers also looks in the config of a wrapper's language model.
_TEXT_SECTIONS = ("text_config", "decoder", "generator")
# Where AutoGPTQ and ModelOpt keep their settings, if config.json lacks them.
OWN_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}

_Container = TypeVar("_Container")


def read_json(path: Path) -> dict[str, Any]:
    return _read_json(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    return _read_json(path, list, "list")


def _read_json(path: Path, kind: type[_Container], noun: str) -> _Container:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        if not isinstance(value, kind):
            raise ValueError(f"it holds no JSON {noun}")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot read {path}: {first_line(error)}. Repair it, or copy it again."
        ) from error
    return value


def stated_quantization(folder: Path) -> dict[str, Any] | None:
    """Any library's `quantization_config`, with a `quant_method`, or None for a float model."""
    config = read_json(folder / "config.json")
    sections = config, *_text_sections(config).values()
    stated = (section.get(key) for section in sections for key in _ENTRY_KEYS)
    entry = next((each for each in stated if each is not None), None)
    if entry is None:
        found = (name for name in OWN_FILES if (folder / name).exists())
        if (name := next(found, None)) is None:
            return None
        entry = {"quant_method": OWN_FILES[name]} | read_json(folder / name)
    entry = entry if isinstance(entry, dict) else {}
    if isinstance(inner := entry.get("quantization"), dict):  # as ModelOpt's own file has it
        entry |= inner
    if "quant_algo" in entry and str(entry.get("quant_method", "modelopt")).startswith("modelopt"):
        # It may have quantized only the KV cache.
        return entry | {"quant_method": "modelopt"} if entry["quant_algo"] else None
    if "quant_method" not in entry and config.get("quantization") == entry and "bits" in entry:
        return {"quant_method": "mlx"} | entry
    is_bitsandbytes = entry.get("load_in_4bit") or entry.get("load_in_8bit")
    return {"quant_method": "bitsandbytes" if is_bitsandbytes else None} | entry


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """config.json, as the float model would have it."""

    def cleared(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in _ENTRY_KEYS}

    return cleared(config) | {name: cleared(each) for name, each in _text_sections(config).items()}


def _text_sections(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: config[name] for name in _TEXT_SECTIONS if isinstance(config.get(name), dict)}


def quantization_entry(folder: Path) -> dict[str, Any] | None:
    """The `quantization_config` of an anybit checkpoint, or None for a float one."""
    if (entry := stated_quantization(folder)) is None:
        return None
    if entry["quant_method"] != "anybit":
        raise CheckpointError(
            f"{folder} is already quantized, by {entry['quant_method']!r}. Start from the float "
            "model, or from what `anybit convert` makes of this one."
        )
    check_version(entry)
    return entry


def check_version(entry: Mapping[str, Any]) -> None:
    version = entry.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(
            f"The format_version in config.json is {version!r}, not a positive whole number. "
            "The checkpoint is damaged: copy or quantize it again."
        )
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint has format_version {version}, and this anybit reads up to "
            f"{FORMAT_VERSION}. Upgrade anybit."
        )
