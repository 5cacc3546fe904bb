"""Transformers' `generate`, taken apart so that the engine runs its loop.

`generate` prepares whatever a model needs, such as its cache, its encoder's output and the logits
processors of its generation config. It then hands all that to us in place of running its own loop.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from anybit.errors import AnybitError, first_line
from anybit.integrations.transformers.eager import quirks

# The engine samples and stops by itself, and a cache of fixed size would span the whole context.
_LEFT_TO_THE_ENGINE = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "stop_strings": None,
    "max_length": None,
    "cache_implementation": None,
    "use_cache": True,  # which fine-tuning often leaves off
}
_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids")  # as their names end


class Generation:
    """Of one batch of prompts. `ids` are the decoder's, of which `computed` are in the cache."""

    def __init__(
        self, module: Any, ids: Tensor, mask: Tensor, room: int, images_end: int = 0, **inputs: Any
    ) -> None:
        """`inputs` are for the images, which lie before `images_end`."""
        self.module, self.computed = module, 0
        self._cache_key = quirks.CACHE_KEYS.get(module.config.model_type, "cache")
        self._continues_singly = module.config.model_type in quirks.CONTINUE_SINGLY
        self.kept_logits: list[Tensor] | None = None  # set it to [] to collect every position's
        self.ids: Tensor
        self.ids, self._process, self.inputs = module.generate(
            ids.to(module.device),
            attention_mask=mask.to(module.device),
            max_new_tokens=room,
            custom_generate=_prepared,
            **_LEFT_TO_THE_ENGINE,
            **inputs,
        )
        self._first_iterations_end = images_end or self.ids.shape[1]

    @property
    def cache(self) -> Any:
        return self.inputs.get(self._cache_key)

    def resume(self, cache: Any, computed: int) -> None:
        """Skips the start of the prompt, which that cache holds."""
        self.inputs[self._cache_key], self.computed = cache, computed

    def append(self, tokens: list[int]) -> None:
        """One for each row."""
        self.ids = torch.cat([self.ids, self.ids.new_tensor(tokens)[:, None]], 1)

    def compute(self, end: int) -> None:
        """The prompt up to `end`, which is before its last token."""
        self._catch_up(end)
        inputs = {
            key: each[..., :end] if key.endswith(_PER_TOKEN) and each is not None else each
            for key, each in self.inputs.items()
        }
        self.resume(self._forward(end, inputs).get(self._cache_key, self.cache), end)

    def finish(self) -> Tensor:
        """Computes the rest of `ids`, and returns [rows, vocabulary] logits."""
        self._catch_up(self.ids.shape[1])
        return self.accept(self._forward(self.ids.shape[1], self.inputs))

    def accept(self, outputs: Any) -> Tensor:
        """Takes the module's outputs for the last of `ids`."""
        self.computed = self.ids.shape[1]
        self.inputs = self.module._update_model_kwargs_for_generation(
            outputs, self.inputs, is_encoder_decoder=self.module.config.is_encoder_decoder
        )
        logits: Tensor = self._process(self.ids, outputs.logits[:, -1].to(torch.float32, copy=True))
        return logits

    def _forward(self, end: int, inputs: dict[str, Any]) -> Any:
        count = end - self.computed
        prepared = self.module.prepare_inputs_for_generation(
            self.ids[:, :end],
            next_sequence_length=count if self.computed else None,
            is_first_iteration=self.computed < self._first_iterations_end,
            **inputs,
        )
        if self.kept_logits is not None and "logits_to_keep" in prepared:
            prepared["logits_to_keep"] = count
        with quirks.continuing(self.module, self.cache, count if self.computed else 0):
            outputs = self.module(**prepared, return_dict=True)
        if self.kept_logits is not None:
            self.kept_logits.append(outputs.logits[0, -count:])
        return outputs

    def _catch_up(self, end: int) -> None:
        """To the token before `end`, for a model that continues by no more than one."""
        while self._continues_singly and 0 < self.computed < end - 1:
            self.compute(self.computed + 1)


def _prepared(
    module: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> tuple[Tensor, Any, dict[str, Any]]:
    return input_ids, logits_processor, inputs


@contextmanager
def running() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (AnybitError, torch.OutOfMemoryError):
        raise
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
        raise AnybitError(
            f"Transformers {transformers.__version__} cannot generate this: {first_line(error)}"
        ) from error
