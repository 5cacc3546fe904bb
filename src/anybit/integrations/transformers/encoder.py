"""Runs an embedding model or a reranker as Transformers' own module, over our quantized layers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from anybit.backends.placement import place
from anybit.checkpoint.side_files import lists_modules
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.engine.config import EngineConfig
from anybit.engine.encoders.inputs import Tokens
from anybit.engine.encoders.recipe import Recipe
from anybit.errors import CheckpointError
from anybit.integrations.transformers.models import (
    load_config,
    load_model,
    model_class,
    working_dtype,
)
from anybit.nn.layers import set_activations

# sentence-transformers runs these whole, and only the encoder of other such models.
_WITH_DECODER = ("bart", "mbart", "mvp", "plbart")


class EagerBackbone:
    pads = True

    def __init__(self, folder: Path, config: EngineConfig, recipe: Recipe) -> None:
        self.placement, self._recipe = place(config.device), recipe
        device = self.placement.device
        model = load_encoder_model(folder, working_dtype(device), device=device).eval()
        if config.activations:
            set_activations(model, config.activations)
        settings = model.config.get_text_config()
        settings.use_cache = False
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.positions = _positions(model, settings)
        self._has_types = (getattr(settings, "type_vocab_size", None) or 0) > 1
        self._padding = getattr(settings, "pad_token_id", None)
        if recipe.answers and (not model.can_generate() or max(recipe.answers) >= self.vocabulary):
            raise CheckpointError(f"{folder} has no logits for the tokens of its LogitScore.")
        self._model = model
        if recipe.pooling:
            is_half = model.config.is_encoder_decoder and settings.model_type not in _WITH_DECODER
            self._model = model.get_encoder() if is_half else model.base_model
        with torch.no_grad():
            self.width = self.run([Tokens([0, 0])])[0].shape[-1]

    def run(self, batch: Sequence[Tokens]) -> Sequence[Tensor]:
        lengths, task = [len(each.ids) for each in batch], self._recipe.task
        # A causal classifier finds a text's last token by the padding's id.
        if task == "sequence-classification" and self._padding is None and len(batch) > 1:
            return [self.run([each])[0] for each in batch]

        def padded(rows: Sequence[list[int]], filler: int = 0) -> Tensor:
            full = [row + [filler] * (max(lengths) - len(row)) for row in rows]
            return torch.tensor(full, device=self.placement.device)

        inputs = {
            "input_ids": padded([each.ids for each in batch], self._padding or 0),
            "attention_mask": padded([[1] * length for length in lengths]),
        }
        if self._has_types:
            inputs["token_type_ids"] = padded([each.types or [] for each in batch])
        if task == "sequence-classification":
            return list(self._model(**inputs).logits)
        if task == "feature-extraction":
            states = self._model(**inputs).last_hidden_state
            return [each[:length] for each, length in zip(states, lengths, strict=True)]
        ends = torch.tensor(lengths, device=self.placement.device) - 1
        logits = self._model(**inputs, logits_to_keep=ends).logits.diagonal().T.float()
        yes, *no = (logits[:, token, None] for token in self._recipe.answers)
        return list(yes - no[0] if no else yes)


def load_encoder_model(folder: Path, dtype: torch.dtype | str, **options: Any) -> Any:
    """`load_model`, for files that may lack a head or a pooler that their model never runs."""
    config = load_config(folder)
    kind = model_class(config).__name__
    has_head = getattr(config, "tie_word_embeddings", True) or any(
        "lm_head." in key for key in TensorFiles(weight_files(folder))
    )
    if kind.endswith("ForCausalLM") and not has_head:
        bare: Any = transformers.MODEL_MAPPING[type(config)]
        config.architectures = [bare.__name__]

    def is_unused(key: str) -> bool:
        return "pooler." in key and not kind.endswith("ForSequenceClassification")

    return load_model(folder, dtype, config=config, supplied=is_unused, **options)


def encodes(model: nn.Module, folder: Path | None = None) -> bool:
    """Whether a model gives embeddings or ranks texts, as far as its class and its folder tell."""
    if any(each.__module__.startswith("sentence_transformers.") for each in type(model).__mro__):
        return True
    if not isinstance(model, transformers.PreTrainedModel):
        return False
    if lists_modules(folder or Path(model.name_or_path or os.devnull)):
        return True
    # One that attends in both directions, and has no head or only a score.
    scores = type(model).__name__.endswith("ForSequenceClassification")
    return type(model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and (
        (scores and model.config.num_labels == 1)
        or (model.base_model is model and not model.config.is_encoder_decoder)
    )


def _positions(model: Any, settings: Any) -> int | None:
    """RoBERTa and others count theirs from after the padding token's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    count = getattr(settings, "max_position_embeddings", None)
    return count if isinstance(count, int) and count > 0 else None
