"""Finds a model's tokenizer."""

import contextlib
import os
import re
import tempfile
import warnings
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from torch import nn

from anybit.checkpoint.side_files import copy_side_files
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import CheckpointError, first_line
from anybit.quantization.calibration.windows import reads_text

_FILE = "tokenizer.json"
_SETTINGS = (
    *("chat_template", "chat_control_tokens", "response_template", "model_input_names"),
    *("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces"),
)


class NoTokenizerError(CheckpointError):
    """The model has none that anybit can use, as opposed to one that failed to load."""


def load_tokenizer(source: str, config: Any, revision: str | None = None) -> Any:
    """A Transformers tokenizer that gives the engine's ids, also once it is saved and loaded."""
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    is_folder, file = os.path.isdir(source), os.path.join(source, _FILE)
    try:
        if not is_folder:
            with contextlib.suppress(OSError):  # older models have none
                file = cached_file(source, _FILE, revision=revision) or file
        with tempfile.TemporaryDirectory() as clean:
            if is_folder:
                copy_side_files(Path(source), Path(clean))
            tokenizer = AutoTokenizer.from_pretrained(
                clean if is_folder else source,
                config=config,
                revision=revision,
                trust_remote_code=False,
            )
    except Exception as error:  # `tokenizers` raises bare Exceptions
        kind = NoTokenizerError if _lacks_one(error, os.path.isfile(file)) else CheckpointError
        raise kind(f"Cannot load the tokenizer of {source}: {first_line(error)}") from error
    if os.path.isfile(file):
        return _with_backend(tokenizer, Tokenizer(Path(file).parent).backend, source)
    # Given no files, Transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise NoTokenizerError(f"{source} has no tokenizer. Save the model's tokenizer into it.")
    return tokenizer


def _lacks_one(error: Exception, has_file: bool) -> bool:
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    if type(error.__cause__) in (HFValidationError, RepositoryNotFoundError):
        return True  # a model's name_or_path may be a folder that is gone
    if "trust_remote_code" in str(error):
        return True
    return not has_file and not isinstance(error, OSError | JSONDecodeError)


def _with_backend(tokenizer: Any, backend: Any, source: str) -> Any:
    """Of the one class that takes tokenizer.json as it is. A model's own class rebuilds it."""
    from transformers import TokenizersBackend

    # A class has defaults for these, which the file's vocabulary may lack.
    added = {each.content for each in backend.get_added_tokens_decoder().values()}
    named = {name: text for name, text in tokenizer.special_tokens_map.items() if text in added}
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS if hasattr(tokenizer, name)}
    extra = [text for text in map(str, tokenizer.extra_special_tokens) if text in added]
    return TokenizersBackend(
        tokenizer_object=backend,
        name_or_path=source,
        extra_special_tokens=extra,
        **named,
        **settings,
    )


def snapshot_revision(path: str | os.PathLike[str]) -> str | None:
    """The commit of a file or folder in the Hub's cache, or None for any other."""
    found = re.search(r"/snapshots/([0-9a-f]{40})(/|$)", Path(path).as_posix())
    return found[1] if found else None


def own_tokenizer(model: nn.Module, warn: bool = True, revision: str | None = None) -> Any:
    """The tokenizer from where the model was loaded, or None."""
    source = getattr(model, "name_or_path", None)
    if not source or not reads_text(model):
        return None
    try:
        return load_tokenizer(str(source), model.config, revision)
    except NoTokenizerError as error:
        if warn:
            warnings.warn(f"The fit is unweighted, and less accurate. {error}", stacklevel=3)
        return None
