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
_FIRST_MAMBA = ("falcon_mamba", "jamba", "mamba", "zamba")
_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids")  # as their names end


class Generation:
    """Of one batch of prompts. `ids` are the decoder's, of which `computed` are in the cache."""

    def __init__(
        self, module: Any, ids: Tensor, mask: Tensor, room: int, images_end: int = 0, **inputs: Any
    ) -> None:
        """`inputs` are for the images, which lie before `images_end`."""
        self.module, self.computed = module, 0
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
        return self.inputs.get("cache")

    def resume(self, cache: Any, computed: int) -> None:
        """Skips the start of the prompt, which that cache holds."""
        self.inputs["cache"], self.computed = cache, computed

    def append(self, tokens: list[int]) -> None:
        """One for each row."""
        self.ids = torch.cat([self.ids, self.ids.new_tensor(tokens)[:, None]], 1)

    def compute(self, end: int) -> None:
        """The prompt up to `end`, which is before its last token."""
        inputs = {
            key: each[..., :end] if key.endswith(_PER_TOKEN) and each is not None else each
            for key, each in self.inputs.items()
        }
        self.resume(self._forward(end, inputs)["cache"], end)

    def finish(self) -> Tensor:
        """Computes the rest of `ids`, and returns [rows, vocabulary] logits."""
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
        prepared = self.module.prepare_inputs_for_generation(
            self.ids[:, :end],
            next_sequence_length=end - self.computed if self.computed else None,
            is_first_iteration=self.computed < self._first_iterations_end,
            **inputs,
        )
        cache, count = self.cache, end - self.computed
        if not (self.computed and count > 1 and self.module.config.model_type in _FIRST_MAMBA):
            return self.module(**prepared, return_dict=True)
        # Their scan starts from zero, but for the tokens whose states the cache asks to see.
        cache.get_recurrent_states_to_keep = lambda layer: count
        try:
            return self.module(**prepared, return_dict=True)
        finally:
            del cache.get_recurrent_states_to_keep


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
