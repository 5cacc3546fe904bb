"""Finds a model's tokenizer."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from anybit.errors import CheckpointError, first_line
from anybit.quantization.calibration.windows import reads_text
from anybit.store.locate import copy_side_files


def load_tokenizer(source: str, config: Any) -> Any:
    from transformers import AutoTokenizer

    revision = getattr(config, "_commit_hash", None)
    try:
        with tempfile.TemporaryDirectory() as clean:
            if is_folder := os.path.isdir(source):
                copy_side_files(Path(source), Path(clean))
            tokenizer = AutoTokenizer.from_pretrained(
                clean if is_folder else source,
                config=config,
                revision=revision,
                trust_remote_code=False,
            )
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise CheckpointError(
            f"Cannot load the tokenizer of {source}: {first_line(error)}"
        ) from error
    # Given no files, Transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise CheckpointError(f"{source} has no tokenizer. Save the model's tokenizer into it.")
    return tokenizer


def own_tokenizer(model: nn.Module, warn: bool = True) -> Any:
    """The tokenizer from where the model was loaded, or None."""
    source = getattr(model, "name_or_path", None)
    if not source or not reads_text(model):
        return None
    try:
        return load_tokenizer(str(source), model.config)
    except CheckpointError as error:
        if warn:
            warnings.warn(f"The fit is unweighted, and less accurate. {error}", stacklevel=3)
        return None
