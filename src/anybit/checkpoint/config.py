"""A model's config.json, and anybit's entry in it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anybit.errors import CheckpointError, first_line
from anybit.formats import FORMAT_VERSION

MAX_JSON_BYTES = 2**26


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
        if not isinstance(value, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot read {path}: {first_line(error)}. Repair it, or copy it again."
        ) from error
    return value


def quantization_entry(folder: Path) -> dict[str, Any] | None:
    """The `quantization_config` of an anybit checkpoint, or None for a float one."""
    entry = read_json(folder / "config.json").get("quantization_config")
    if entry is None:
        return None
    method = entry.get("quant_method") if isinstance(entry, dict) else None
    if method != "anybit":
        raise CheckpointError(
            f"{folder} is quantized by {method!r}, which anybit cannot read. Use the float model."
        )
    check_version(entry)
    return dict(entry)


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
