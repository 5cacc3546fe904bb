"""Importing this wraps `save_pretrained`, which changes nothing for a model that is all float.

Quantizing a submodule cannot tell the model around it, so that model must find out as it saves.
"""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import modeling_utils

from anybit.integrations.transformers.quantizer import adopt_quantized
from anybit.tensor import QuantizedTensor


def _wrapped(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("save_directory")
        if not folder or not any(isinstance(each, QuantizedTensor) for each in model.parameters()):
            return save(model, *args, **kwargs)
        adopt_quantized(model)
        before = _weight_files(Path(folder))
        result = save(model, *args, **kwargs)
        for path, _ in _weight_files(Path(folder)) - before:
            _follow_umask(path)
        return result

    return save_pretrained


def _weight_files(folder: Path) -> set[tuple[Path, tuple[int, int]]]:
    found = set()
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # another rank is replacing it
            status = path.lstat()
            found.add((path, (status.st_ino, status.st_mtime_ns)))
    return found


def _follow_umask(path: Path) -> None:
    """safetensors writes for the owner alone. Reading the umask would change it for all threads."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (plain := Path(scratch, "plain")).touch()
        shutil.copymode(plain, path)


with suppress(AttributeError):  # then only a model that was quantized whole can be saved
    _model: Any = modeling_utils.PreTrainedModel
    _model.save_pretrained = _wrapped(_model.save_pretrained)
