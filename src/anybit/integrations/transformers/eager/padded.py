"""Samples many prompts in one padded batch, for calibration."""

from collections.abc import Sequence
from typing import Any

import torch

from anybit.engine.decoding.sampler import Sampler
from anybit.engine.params import Completion, SamplingParams
from anybit.engine.scheduling.request import Request
from anybit.integrations.transformers.eager.generation import Generation, running


def sample_batch(
    model: Any, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
) -> list[Completion]:
    """Token ids from a module that is already loaded. `params` must give `max_tokens`, and takes
    no defaults from the model."""
    requests = [
        Request(ids, own, len(ids) + (own.max_tokens or 1), Sampler(own, ids, 0))
        for ids, own in zip(prompts, params, strict=True)
    ]
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts])
    with running():
        generation = Generation(model, ids, mask, max(each.remaining for each in requests))
        while not all(each.finish_reason for each in requests):
            for request, logits in zip(requests, generation.finish().cpu().numpy(), strict=True):
                if not request.finish_reason:
                    request.extend(logits)
            generation.append([each.sequence.tokens[-1] for each in requests])
    return [each.completion() for each in requests]
