"""What the eager route must know of a model, from its config and from a trial of a few tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from anybit.engine.scheduling.pace import Workload
from anybit.integrations.transformers.eager import caches, quirks
from anybit.integrations.transformers.eager.generation import Generation, running

_OPEN_CONTEXT = 2**20  # for a model that names none, such as a recurrent one
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass(frozen=True)
class Traits:
    context: int
    short_context: int  # past it, LongRoPE turns every position by other angles
    logits: int  # of one token
    token_bytes: int  # of cache
    sequence_bytes: int  # of cache, whatever the length
    reads_whole: bool  # a prompt, in one piece and from its start
    continues_singly: bool  # a cache, so that only a prompt's first chunk is quick
    needs_snapshots: bool  # since its cache cannot always be cropped
    workload: Workload


def traits_of(module: Any) -> Traits:
    config, ids = module.config, torch.tensor([[8, 9]])
    with running():
        trial = Generation(module, ids, torch.ones_like(ids), 2)
        logits, before = trial.finish(), caches.cache_bytes(trial.cache)
        trial.append([8])
        trial.finish()
    token_bytes = max(0, caches.cache_bytes(trial.cache) - before)
    text = config.get_text_config()
    stated = [getattr(text, key, None) or 0 for key in _CONTEXT_KEYS]
    context = next((each for each in stated if each > 1), _OPEN_CONTEXT)
    rope = getattr(text, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return Traits(
        context=context,
        short_context=rope["original_max_position_embeddings"] if is_long else context,
        logits=logits.shape[1],
        token_bytes=token_bytes,
        sequence_bytes=max(0, before - ids.shape[1] * token_bytes),
        reads_whole=config.is_encoder_decoder or not before or text.model_type in quirks.READ_WHOLE,
        continues_singly=config.model_type in quirks.CONTINUE_SINGLY,
        needs_snapshots=not caches.holds_only_keys(trial.cache),
        workload=_workload(module, text),
    )


def _workload(module: Any, config: Any) -> Workload:
    """Roughly: as if every layer had full attention, and every token used all the weights."""
    embeddings = module.get_input_embeddings().weight.numel()
    weights = sum(each.numel() for each in module.parameters()) - embeddings
    layers, width = (getattr(config, key, 0) for key in ("num_hidden_layers", "hidden_size"))
    is_known = isinstance(layers, int) and isinstance(width, int)
    return Workload(max(1, weights), {None: 2 * layers * width if is_known else 0})
