"""Tells a model's own files from whatever else people keep in its folder."""

import os
import re
from contextlib import suppress
from pathlib import Path

from anybit.checkpoint.adapter import SETTINGS_FILE
from anybit.checkpoint.card import is_model_card
from anybit.checkpoint.config import OWN_FILES, read_json
from anybit.checkpoint.side_files import CARD, licence_files, side_files
from anybit.checkpoint.tensors import INDEX_SUFFIX, listed_shards, weight_files
from anybit.errors import CheckpointError

_WEIGHTS = re.compile(
    r"(model|adapter_model|gptq_model-\dbit--?\d+g)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
# Left behind, these would change how the next model in the folder is read.
_SETTINGS = (SETTINGS_FILE, *OWN_FILES, "quant_config.json", "quantization_config.json")


def is_document(path: Path) -> bool:
    return path.name == CARD or path in licence_files(path.parent)


def set_aside(document: Path) -> Path:
    """Where a model's card or licence goes if the folder has somebody's own of that name."""
    return document.with_name(f"{document.stem}.model{document.suffix}")


def model_files(folder: Path) -> set[Path]:
    """Of the model or adapter in the folder."""
    weights = {folder / name for name in os.listdir(folder) if _WEIGHTS.fullmatch(name)}
    for index in [each for each in weights if each.name.endswith(INDEX_SUFFIX)]:
        with suppress(CheckpointError):
            weights |= set(listed_shards(index))
    with suppress(CheckpointError):
        weights |= set(weight_files(folder))
    found = weights | {*side_files(folder), *(folder / name for name in _SETTINGS)}
    if not weights and not _describes_a_model(folder / "config.json"):
        found.discard(folder / "config.json")
    for path in [folder / CARD, *licence_files(folder)] if weights else []:
        if os.path.exists(set_aside(path)):
            found.add(set_aside(path))
        elif path.name != CARD or is_model_card(folder):
            found.add(path)
    return set(filter(os.path.isfile, found))


def replaced_files(old: Path, new: Path) -> set[Path]:
    """A licence goes only where another takes its place, since nothing shows who put it there."""
    licences = set(licence_files(old))
    unsure = licences - set(map(set_aside, licences))
    return model_files(old) - {each for each in unsure if not (new / each.name).exists()}


def lookalikes(folder: Path) -> list[Path]:
    """Files that are only named as a model's are, such as a `vocab.txt` in a folder with none."""
    found = model_files(folder)
    parts = {folder / "config.json", folder / SETTINGS_FILE}
    has_model = any(each in parts or each.suffix in (".safetensors", ".bin") for each in found)
    return [] if has_model else sorted(found)


def _describes_a_model(config: Path) -> bool:
    try:
        return "model_type" in read_json(config)
    except CheckpointError:
        return False
