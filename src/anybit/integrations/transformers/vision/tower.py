"""Runs a model's vision tower, once for each image, on either route."""

import hashlib
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anybit.engine.images import ImagePrompt, Place, Vision
from anybit.engine.text.tokenizer import ImageChat
from anybit.errors import InputError
from anybit.integrations.transformers.vision.processor import Inputs, Processor, is_pixels

_REMEMBERED_BYTES = 256 * 2**20  # of the tower's outputs
_REMEMBERED_COUNTS = 1024
_UNREAD = ("hidden_states", "attentions")  # by any wrapper, and large
_JOINABLE = {"pooler_output", "deepstack_features"}
# In these, a token sees later ones beyond its own image's placeholders.
_LOOKS_AHEAD = ("molmo2", "molmo3", "paligemma")


def sees_images(kind: Any, config: Any) -> bool:
    """A family's text-only class may claim images too."""
    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return "image" in kind.input_modalities and (is_listed or "vision_config" in config.sub_configs)


def eager_vision(folder: Path, model: Any) -> Vision | None:
    """None for a model that cannot see."""
    if not sees_images(type(model), model.config):
        return None
    tower = Tower(folder, model)

    def prompt(
        chat: ImageChat, images: Sequence[Any], check_length: Callable[[int], object]
    ) -> ImagePrompt:
        processed = tower.process(chat, images)
        check_length(len(processed.ids))
        return ImagePrompt(processed.ids, images=processed)

    return prompt


@dataclass(frozen=True)
class Processed:
    """A prompt whose images the tower has yet to encode."""

    tower: "Tower"
    ids: list[int]
    inputs: Inputs
    images: Sequence[Any]
    places: list[Place]  # one for each image, or one for all where they cannot be told apart

    @property
    def reads_whole(self) -> bool:
        return not self.tower.encodes_apart or self.tower.model.config.model_type in _LOOKS_AHEAD

    def model_inputs(self, start: int = 0) -> Inputs | None:
        tower = self.tower
        if any(place.start < start < place.end for place in self.places):
            return None
        if not tower.encodes_apart:
            return tower.placed(self.inputs)
        outputs = [
            tower.encode(place.digest, partial(self._inputs_of, at))
            for at, place in enumerate(self.places)
            if place.start >= start
        ]
        if len(outputs) > 1 and not _JOINABLE.issuperset(outputs[0]):
            if len(outputs) < len(self.places):
                return None
            digest = _digest_of_all([place.digest for place in self.places])
            outputs = [tower.encode(digest, lambda: self.inputs)]
        inputs = tower.placed({key: self.inputs[key] for key in self.inputs if not is_pixels(key)})
        return inputs | {"mm_encoder_outputs": {"image": _joined(outputs)}} if outputs else inputs

    def _inputs_of(self, place: int) -> Inputs:
        is_all = len(self.places) == 1
        return self.inputs if is_all else self.tower.processor.alone(self.images[place])[1]


class Tower:
    """It remembers its latest outputs, so that a chat's next turn encodes only new images."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.model, self._folder = model, folder
        self.placeholder: int | None = getattr(model.config, "image_token_id", None)
        self._encoder = getattr(model.base_model, "get_image_features", None)
        self.encodes_apart = (
            self._encoder is not None
            and not model.config.is_encoder_decoder
            and "mm_encoder_outputs" in inspect.signature(model.forward).parameters
        )
        self._lock = threading.Lock()
        self._outputs: dict[bytes, Any] = {}  # the latest comes last
        self._counts: dict[bytes, int] = {}

    @cached_property
    def processor(self) -> Processor:
        return Processor(self._folder, self.model.config)

    def process(self, chat: ImageChat, images: Sequence[Any]) -> Processed:
        from anybit.data.images import image_digest

        ids, inputs = self.processor(chat, images)
        digests = list(map(image_digest, images))
        rows = [at for at, token in enumerate(ids) if token == self.placeholder]
        if chat.has_placeholders and self.placeholder is not None and len(rows) < len(images):
            raise InputError("The chat template drops an image. Put it in a message of the user's.")
        counts = [len(rows)]
        if len(images) > 1 and self.encodes_apart:
            counts = list(map(self._count, images, digests))
        if rows and len(counts) == len(images) and all(counts) and sum(counts) == len(rows):
            ranges = pairwise(accumulate(counts, initial=0))
            places = [
                Place(rows[first], rows[end - 1] + 1, digest)
                for (first, end), digest in zip(ranges, digests, strict=True)
            ]
        else:  # as where a processor cuts fewer tiles from each of several images
            start, end = (rows[0], rows[-1] + 1) if rows else (0, len(ids))
            places = [Place(start, end, _digest_of_all(digests))]
        return Processed(self, ids, inputs, images, places)

    def encode(self, digest: bytes, read_inputs: Callable[[], Inputs]) -> Any:
        with self._lock:
            if (output := self._outputs.pop(digest, None)) is None:
                output = self._encode(read_inputs())
            self._outputs[digest] = output
            sizes = {key: _bytes(each) for key, each in self._outputs.items()}
            while len(sizes) > 1 and sum(sizes.values()) > _REMEMBERED_BYTES:
                oldest = next(iter(sizes))
                del sizes[oldest], self._outputs[oldest]
            return output

    def placed(self, inputs: Inputs) -> Inputs:
        """On the model's device, with floats in its dtype."""
        model = self.model
        return {
            key: value.to(model.device, model.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
            for key, value in inputs.items()
        }

    def _encode(self, inputs: Inputs) -> Any:
        assert self._encoder is not None
        names = inspect.signature(self._encoder).parameters
        with torch.no_grad():
            given = self.placed({key: inputs[key] for key in inputs if key in names})
            output = self._encoder(**given, return_dict=True)
        unread = (*_UNREAD, "last_hidden_state") if "pooler_output" in output else _UNREAD
        return type(output)(**{key: output[key] for key in output if key not in unread})

    def _count(self, image: Any, digest: bytes) -> int:
        """Of its placeholders, in a prompt of its own."""
        if (count := self._counts.get(digest)) is None:
            try:
                count = self.processor.alone(image)[0].count(self.placeholder or 0)
            except InputError:
                count = 0
            if len(self._counts) >= _REMEMBERED_COUNTS:
                self._counts.clear()
            self._counts[digest] = count
        return count


def _digest_of_all(digests: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()


def _joined(outputs: Sequence[Any]) -> Any:
    """The tower's output for several images, from its output for each."""
    first = outputs[0]
    if len(outputs) == 1:
        return type(first)(**first)  # `generate` changes it
    fields = {}
    for key in first:
        values = [each[key] for each in outputs]
        if key == "deepstack_features":  # one for each of several layers
            fields[key] = [_concatenated(layer) for layer in zip(*values, strict=True)]
        else:
            fields[key] = _concatenated(values)
    return type(first)(**fields)


def _concatenated(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat(list(values))
    return [each for value in values for each in value]


def _bytes(output: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(dict(output)) if isinstance(each, Tensor))
