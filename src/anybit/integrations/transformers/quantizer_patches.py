"""Importing this wraps two methods of Transformers' models, for what no quantizer's hook is told.

Quantizing a submodule cannot tell the model around it, so `save_pretrained` must find out. And a
model keeps no record of its revision, whose tokenizer `anybit.quantize` needs.
"""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from transformers import modeling_utils

from anybit.integrations.transformers.quantizer import adopt_quantized
from anybit.tensor import QuantizedTensor

_revisions: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by model


def loaded_revision(model: Any) -> str | None:
    return _revisions.get(model)


def _recording_revision(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        if isinstance(revision := kwargs.get("revision"), str):
            _revisions[result[0] if isinstance(result, tuple) else result] = revision
        return result

    return from_pretrained


def _saving_parts(save: Callable[..., Any]) -> Callable[..., Any]:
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
    _model.save_pretrained = _saving_parts(_model.save_pretrained)
    _model.from_pretrained = classmethod(_recording_revision(_model.from_pretrained.__func__))
