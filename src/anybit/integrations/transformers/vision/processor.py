"""Turns a chat and its images into ids and pixel inputs, through the model's own processor."""

import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.processing_auto import processor_class_from_name

from anybit.checkpoint.config import read_json
from anybit.engine.text.tokenizer import ImageChat
from anybit.errors import CheckpointError, InputError, first_line

Inputs = dict[str, Any]  # a module's keyword arguments

_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


class Processor:
    """The processor widens each placeholder. The engine's tokenizer then encodes that text, so
    that its ids are those of any other chat, and typed control tokens stay text."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._processor = _load(folder, config)
        self._lock = threading.Lock()
        self._texts: list[Any] = []
        _record_texts(self._processor.tokenizer, self._texts)
        self._placeholder = str(getattr(self._processor, "image_token", None) or "")

    def __call__(self, chat: ImageChat, images: Sequence[Any]) -> tuple[list[int], Inputs]:
        try:
            theirs, inputs, widened = self._run(chat.text, images, chat)
        except InputError:
            if chat.has_placeholders:
                raise
            theirs, inputs, widened = self._run(
                self._placeholder * len(images) + chat.text, images, chat
            )
        ours = chat.start_ids + chat.controls.encode(widened)
        known = len(self._processor.tokenizer)  # an adapter's tokenizer may have more
        sources = _aligned(ours, theirs, {each for each in chat.controls.texts if each < known})
        if sources is None:  # this processor assembles ids by itself
            if chat.controls.has_escapes(chat.text):
                raise InputError(
                    "A message holds a special token, which this model's processor cannot keep as "
                    "text. Leave it out."
                )
            return theirs, inputs
        return ours, {
            key: value[:, sources] if _is_per_token(key, value, len(theirs)) else value
            for key, value in inputs.items()
        }

    def alone(self, image: Any) -> tuple[list[int], Inputs]:
        """Of a prompt that holds nothing else."""
        return self._run(self._placeholder, [image])[:2]

    def _run(
        self, text: str, images: Sequence[Any], chat: ImageChat | None = None
    ) -> tuple[list[int], Inputs, str]:
        """Also the text that the processor had tokenized."""
        has_start = chat and chat.has_placeholders and not chat.start_ids
        options = {"add_special_tokens": False} if has_start else {}
        with self._lock:
            self._texts.clear()
            try:
                found = self._processor(
                    text=[text], images=[list(images)], return_tensors="pt", **options
                )
                inputs = dict(found)
                ids = inputs.pop("input_ids")[0].tolist()
            except Exception as error:  # each processor refuses in its own way
                reason = chat.controls.unescape(first_line(error)) if chat else first_line(error)
                raise InputError(
                    f"The model's processor cannot take this chat's images: {reason}"
                ) from error
            widened = self._texts[-1] if self._texts else ""
        inputs.pop("attention_mask", None)
        inputs.pop("labels", None)
        return ids, inputs, widened if isinstance(widened, str) else "".join(widened)


def is_pixels(key: str) -> bool:
    return "pixel" in key or key == "image_patches"


def _is_per_token(key: str, value: Any, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == (1, length) and not is_pixels(key)


def _aligned(ours: list[int], theirs: list[int], controls: Collection[int]) -> list[int] | None:
    """For each of our tokens, the index of one of theirs in the same role, if the two agree on
    the control tokens."""
    if ours == theirs:
        return list(range(len(ours)))
    marks = [at for at, token in enumerate(theirs) if token in controls]
    if not marks or [theirs[at] for at in marks] != [each for each in ours if each in controls]:
        return None
    marks.append(len(theirs))
    sources, passed = [], 0
    for token in ours:
        sources.append(marks[passed] if token in controls else marks[passed] - 1)
        passed += token in controls
    return sources


def _record_texts(tokenizer: Any, texts: list[Any]) -> None:
    kind = type(tokenizer)

    def call(self: Any, text: Any = None, *others: Any, **options: Any) -> Any:
        texts.append(text or "")
        return kind.__call__(self, text, *others, **options)

    tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call})


def _load(folder: Path, config: Any) -> Any:
    try:
        kind = _processor_class(folder, config)
        absent = {name: _Absent() for name in kind.get_attributes() if "video" in name}
        return _for_images(kind).from_pretrained(folder, trust_remote_code=False, **absent)
    except Exception as error:  # of many types
        if "torchvision" in str(error).lower():
            raise InputError(
                "Transformers prepares this model's images only with another package: "
                "pip install torchvision"
            ) from error
        if isinstance(error, ImportError):
            raise InputError(f"This model's images need a package: {first_line(error)}") from error
        raise CheckpointError(
            f"Cannot load the image processor of {folder}: {first_line(error)}"
        ) from error


def _processor_class(folder: Path, config: Any) -> Any:
    for path in (folder / name for name in _SETTINGS_FILES):
        name = read_json(path).get("processor_class") if path.exists() else None
        if kind := isinstance(name, str) and processor_class_from_name(name):
            return kind
    return transformers.PROCESSOR_MAPPING[type(config)]


class _Absent:
    """In place of a video processor, which would need torchvision."""


def _for_images(kind: Any) -> Any:
    def check(self: Any, name: str, part: Any) -> Any:
        if not isinstance(part, _Absent):
            return kind.check_argument_for_proper_class(self, name, part)

    methods = {"check_argument_for_proper_class": check, "__repr__": object.__repr__}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})
