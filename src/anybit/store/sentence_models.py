"""Tells the models that embed or rank texts from those that write them."""

from pathlib import Path

from anybit.checkpoint.config import read_json
from anybit.checkpoint.side_files import lists_modules
from anybit.errors import CheckpointError


def is_encoder(folder: Path) -> bool:
    """Whether it is a sentence-transformers model or a cross-encoder. It needs no weights."""
    return lists_modules(folder) or is_cross_encoder(folder)


def is_cross_encoder(folder: Path) -> bool:
    """A classifier with one output, which is a score."""
    try:
        config = read_json(folder / "config.json")
    except CheckpointError:  # whoever loads the model says so, or repairs it
        return False
    classes, labels = config.get("architectures"), config.get("id2label")
    return (
        isinstance(classes, list)
        and any(str(each).endswith("ForSequenceClassification") for each in classes)
        and (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
    )
