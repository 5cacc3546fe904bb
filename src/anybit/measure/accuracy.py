"""Perplexity, and divergence from a reference model, on non-overlapping windows of a text."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from anybit.apps.engine import Engine, any_engine
from anybit.apps.open_model import OpenedModel, open_folder
from anybit.data.examples import Example
from anybit.data.files import read_examples
from anybit.data.tokens import as_windows, check_tokenizer, example_ids
from anybit.engine.config import EngineConfig
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError
from anybit.integrations.transformers.models import check_predicts_tokens, load_model
from anybit.ir.step import PAGE_TOKENS, Capacity, Extras
from anybit.models.rope import LONG_SHIFT
from anybit.nn.layers import set_activations
from anybit.quantization.divergence import divergence_terms

Logits = Callable[[Tensor], Tensor]  # [tokens] to [tokens, vocabulary]

_USUAL_WINDOW = 512
_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Scores:
    """Means over the predicted tokens: all but the first of each window."""

    windows: int
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None  # KL(reference || model), in nats
    top1_agreement: float | None = None


def evaluate(
    model: str,
    file: os.PathLike[str],
    reference: str | None = None,
    window: int | None = None,
    max_windows: int | None = None,
    activations: str | None = None,
    engine_config: EngineConfig | None = None,
) -> Scores:
    """`activations` replaces the model's own setting. With an `engine_config`, the model runs on
    the engine. Otherwise it runs in Transformers, as the reference always does."""
    if engine_config and (engine_config.world_size > 1 or engine_config.adapters):
        raise InputError(
            "eval scores one model in one process. Drop adapters, tensor_parallel and "
            "pipeline_parallel from the engine's config."
        )
    examples = read_examples(file)
    folders = [open_folder(name) for name in (model, reference) if name is not None]
    size = _window_size(folders, window)
    tokenizers = [Tokenizer(folder) for folder in folders]
    for folder, tokenizer in zip(folders, tokenizers, strict=True):
        check_tokenizer(folder, tokenizer)
    windows, *others = (scored_windows(examples, each, size, max_windows) for each in tokenizers)
    if any(
        len(each) != len(windows) or not all(map(torch.equal, each, windows)) for each in others
    ):
        raise InputError(
            f"{model} and {reference} tokenize differently. "
            "Use the model's own original as the reference."
        )
    if not windows:
        raise InputError(
            f"{file} has under two tokens, so nothing can be predicted. Give a longer text."
        )
    del examples, others
    references = [logits_of(load_model(folder)) for folder in folders[1:]]
    if engine_config:
        config = replace(engine_config, activations=activations or engine_config.activations)
        with any_engine(OpenedModel(folders[0]), config) as engine:
            return score(windows, engine_logits(engine, size), *references)
    module = load_model(folders[0])
    if activations is not None:
        set_activations(module, activations)
    return score(windows, logits_of(module), *references)


def _window_size(folders: list[Path], asked: int | None) -> int:
    configs = (check_predicts_tokens(folder).get_text_config() for folder in folders)
    contexts = (getattr(each, "max_position_embeddings", None) for each in configs)
    context = min(filter(None, contexts), default=None)
    if asked and context and asked > context:
        raise InputError(f"A window of {asked} is past the model's context. Use {context} or less.")
    return asked or min(_USUAL_WINDOW, context or _USUAL_WINDOW)


def scored_windows(
    examples: Iterable[Example], tokenizer: Tokenizer, size: int, count: int | None = None
) -> list[Tensor]:
    """The first `count`. Each example begins a window, and its last may be short."""
    windows = (
        window
        for example in examples
        for window in as_windows(example_ids(example, tokenizer), tokenizer, size)
        if len(window) > 1
    )
    return [torch.tensor(each) for each in islice(windows, count)]


def logits_of(model: Any) -> Logits:
    return lambda ids: model(input_ids=ids[None], use_cache=False).logits[0]


def engine_logits(engine: Engine, window: int) -> Logits:
    """From the engine's own kernels and kind of cache, in its chunks."""
    if window > (longest := engine.config.max_seq_len or 0):
        raise InputError(f"A window of {window} is past max_seq_len. Use {longest} or less.")
    if engine.route == "eager":
        eager: Any = engine.core.program
        forward = logits_of(eager.modules[0])
        return lambda ids: forward(ids.to(engine.device)).cpu()
    step, pages = min(window, engine.config.max_num_tokens), list(range(-(-window // PAGE_TOKENS)))
    program = engine.model.capture(engine.config, Capacity(step, step, window, len(pages)))

    def logits(ids: Tensor) -> Tensor:
        is_long, found = len(ids) > (engine.model.short_context or window), []
        for index, each in enumerate(ids.split(step)):
            first = index * step
            shifted = list(range(first + LONG_SHIFT, first + LONG_SHIFT + len(each)))
            extras = Extras(positions=[shifted] * 3 if is_long else ())
            chunk = each.tolist(), first, pages, len(each), extras
            found.append(torch.tensor(program.run([chunk])))
        return torch.cat(found)

    return logits


@torch.no_grad()
def score(windows: list[Tensor], model: Logits, reference: Logits | None = None) -> Scores:
    loss, reference_loss, divergence, agreed = torch.zeros(4, dtype=torch.float64)
    for ids in tqdm(windows, desc="Scoring", unit="window", delay=0.5):
        ours = model(ids)[:-1]
        theirs = reference(ids)[:-1] if reference else None
        if theirs is not None and theirs.shape != ours.shape:
            raise InputError(
                "The two models have different vocabularies. "
                "Use the model's own original as the reference."
            )
        for first in range(0, len(ours), _POSITIONS_AT_ONCE):
            some = slice(first, first + _POSITIONS_AT_ONCE)
            following, q = ids[1:][some, None], ours[some].float().log_softmax(-1)
            loss -= q.gather(1, following).sum()
            if theirs is not None:
                p = theirs[some].float().log_softmax(-1)
                reference_loss -= p.gather(1, following).sum()
                divergence += divergence_terms(p, q).sum()
                agreed += (p.argmax(-1) == q.argmax(-1)).sum()
    tokens = sum(len(ids) - 1 for ids in windows)
    compared = (
        ((reference_loss / tokens).exp(), divergence / tokens, agreed / tokens) if reference else ()
    )
    return Scores(
        len(windows), tokens, (loss / tokens).exp().item(), *(each.item() for each in compared)
    )
