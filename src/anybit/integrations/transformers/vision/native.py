"""Shows images to a decoder that runs as our graph.

Transformers' wrapper runs the tower and builds its decoder's inputs, as it always does. We stop it
where it would call the decoder, and check that the graph can honour all that it passes.
"""

import inspect
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from anybit.engine.images import ImagePrompt
from anybit.engine.scheduling.sequence import Span
from anybit.engine.text.tokenizer import ImageChat
from anybit.errors import InputError, UnsupportedModelError, first_line
from anybit.integrations.transformers.models import (
    load_config,
    load_model,
    model_class,
    working_dtype,
)
from anybit.integrations.transformers.vision.processor import Inputs
from anybit.integrations.transformers.vision.tower import Processed, Tower, sees_images
from anybit.ir import ops
from anybit.ir.attention import Attention
from anybit.ir.graph import Graph

_HONOURED = ("inputs_embeds", "position_ids", "attention_mask")
_WITHOUT_EFFECT = (
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "logits_to_keep",
)


class _DecoderCalled(Exception):
    """Carries the decoder's arguments out of the wrapper."""


class NativeVision:
    def __init__(self, folder: Path, graph: Graph, device: torch.device) -> None:
        config = load_config(folder)
        kind = model_class(config)
        if not sees_images(kind, config):
            raise InputError(f"{kind.__name__} cannot see images. Leave them out.")
        # An adapter in the folder changes only the decoder, or else the route would be eager.
        self._model = load_model(
            folder,
            working_dtype(device),
            device=device,
            config=config,
            kind=_hollow(kind),
            without_adapter=True,
        )
        self._model.set_output_embeddings(None)
        self._decoder = self._model.get_decoder()
        self._signature = inspect.signature(self._decoder.forward)
        self._decoder.register_forward_pre_hook(self._stop, with_kwargs=True)
        self._tower = Tower(folder, self._model)
        self._lock = threading.Lock()  # a wrapper keeps state, such as Qwen's rope_deltas
        operations = [node.op for node in graph.nodes]
        self._attentions = {
            (each.cache.window, each.sees_spans)
            for each in operations
            if isinstance(each, Attention)
        }
        self._has_axes = any(
            isinstance(each, ops.Angles) and each.axes is not None for each in operations
        )

    def __call__(
        self, chat: ImageChat, images: Sequence[Any], check_length: Callable[[int], object]
    ) -> ImagePrompt:
        prompt = self._tower.process(chat, images)
        check_length(len(prompt.ids))
        with self._lock, torch.no_grad():
            ids = torch.tensor([prompt.ids], device=self._model.device)
            given = self._decoder_arguments(ids, prompt.model_inputs() or {})
            embeddings = self._embeddings(ids, given.get("inputs_embeds"))
        runs = _runs(prompt)
        is_two_way = self._is_two_way(given.get("attention_mask"), runs, len(prompt.ids))
        spans = [
            Span(start, embeddings[start:end].clone(), digest, is_two_way)
            for start, end, digest in runs
        ]
        positions = self._positions(given.get("position_ids"), len(prompt.ids))
        return ImagePrompt(prompt.ids, spans, positions)

    def _stop(self, module: nn.Module, args: Any, kwargs: Inputs) -> NoReturn:
        raise _DecoderCalled(dict(zip(self._signature.parameters, args, strict=False)) | kwargs)

    def _decoder_arguments(self, ids: Tensor, inputs: Inputs) -> Inputs:
        try:
            self._model(input_ids=ids, use_cache=False, **inputs)
        except _DecoderCalled as called:
            given: Inputs = called.args[0]
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, LookupError) as error:
            raise InputError(f"The model cannot take these images: {first_line(error)}") from error
        else:
            _refuse("another module than its decoder")
        if (own := given.pop("per_layer_inputs", None)) is not None:
            # As Gemma 4 does, the graph looks a placeholder up as token 0 in its further tables.
            padded = ids * (ids != self._tower.placeholder)
            if not torch.equal(own, self._decoder.get_per_layer_inputs(padded)):
                _refuse("embeddings for each layer")
        for key, value in given.items():
            is_passed_along = value is inputs.get(key) and key not in self._signature.parameters
            if not (value is None or key in _HONOURED or key in _WITHOUT_EFFECT or is_passed_along):
                _refuse(f"the decoder's {key}")
        return given

    def _embeddings(self, ids: Tensor, given: Tensor | None) -> Tensor:
        """[tokens, width], of which only the placeholders' rows may be the images' doing."""
        if given is None or given.shape[:2] != ids.shape or self._tower.placeholder is None:
            _refuse("other inputs than a row for each placeholder")
        is_text = ids != self._tower.placeholder
        if not torch.equal(given[is_text], self._model.get_input_embeddings()(ids[is_text])):
            _refuse("changes to the embeddings of text")
        return given[0].float().cpu()

    def _positions(self, given: Tensor | None, length: int) -> list[list[int]] | None:
        if given is None or (given.cpu() == torch.arange(length)).all():
            return None
        if not self._has_axes or given.ndim != 3 or len(given) not in (3, 4):
            _refuse("positions of their own")
        return list(given[-3:, 0].tolist())  # a first of four counts the tokens, for masks

    def _is_two_way(self, given: Any, runs: Sequence[tuple[int, int, bytes]], length: int) -> bool:
        """Whether an image's tokens see each other. Each layer must get the wrapper's very mask."""
        keys = torch.arange(length)
        causal = keys <= keys[:, None]
        two_way = causal.clone()
        for start, end, _ in runs:
            two_way[start:end, start:end] = True
        possible = {False, True}
        for window, sees_spans in self._attentions:
            kind = "sliding_attention" if window else "full_attention"
            mask = given.get(kind) if isinstance(given, Mapping) else given
            near = keys > keys[:, None] - (window or length)
            wanted = causal & near
            if isinstance(mask, Tensor) and mask.ndim == 4:
                wanted = (mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0).cpu()
            possible &= {
                choice
                for choice in (False, True)
                if torch.equal(wanted, (two_way if choice and sees_spans else causal) & near)
            }
        if not possible:
            _refuse("an attention mask of their own")
        return min(possible)


def _runs(prompt: Processed) -> list[tuple[int, int, bytes]]:
    """Of placeholders, each with its image's digest. Text may part an image's tiles."""
    runs = []
    for start, end, digest in prompt.places:
        for token, group in groupby(prompt.ids[start:end]):
            length = len(list(group))
            if token == prompt.tower.placeholder:
                runs.append((start, start + length, digest))
            start += length
    return runs


def _refuse(way: str) -> NoReturn:
    raise UnsupportedModelError(f"Its images come through {way}, which the graph lacks.")


def _hollow(kind: Any) -> Any:
    """The class without its decoder's layers, whose weights then stay on disk."""

    def initialize(self: Any, config: Any) -> None:
        kind.__init__(self, config)
        decoder = self.get_decoder()
        name = next(name for name, each in self.named_modules() if each is decoder)
        decoder.layers = nn.ModuleList()
        self._keys_to_ignore_on_load_unexpected = {
            *(self._keys_to_ignore_on_load_unexpected or ()),
            re.escape(f"{name}.layers."),
        }

    # Transformers finds how to rename a checkpoint's keys by the class's name.
    return type(kind.__name__, (kind,), {"__init__": initialize, "__module__": kind.__module__})
