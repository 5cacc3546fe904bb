"""The eager route: the engine's core steps Transformers' own module, for models with no graph.

`generate` prepares whatever a model needs, such as its cache, its encoder's output and the logits
processors of its generation config. It then hands all that to us in place of running its own loop.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from anybit.engine.config import EngineConfig
from anybit.engine.core import Core
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.decoding.sampler import Filter, Sampler
from anybit.engine.inputs import InputProcessor
from anybit.engine.params import Completion, ModelDefaults, SamplingParams
from anybit.engine.route import Route
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler
from anybit.errors import AnybitError, first_line
from anybit.integrations.transformers.eager_tokenizer import eager_tokenizer
from anybit.integrations.transformers.models import check_writes_text, load_model
from anybit.ir.step import PAGE_TOKENS, Chunk

_OPEN_CONTEXT = 2**20  # for a model that names none, such as a recurrent one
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
# The sampling filters that the engine lacks.
_FILTERS = {
    "top_h": transformers.TopHLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}

# Yields [rows, vocabulary] logits, and is sent each row's next token.
_Steps = Generator[Tensor, Tensor, None]


def load_eager(
    folder: Path, config: EngineConfig, reason: str, dtype: torch.dtype = torch.float32
) -> Route:
    """On the CPU, a request at a time, so that no padding touches a result."""
    check_writes_text(folder)
    model = load_model(folder, dtype)
    tokenizer = eager_tokenizer(folder, model.config)
    text_config = model.config.get_text_config(decoder=True)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    context = context if context > 1 else _OPEN_CONTEXT
    config = replace(config, max_seq_len=context, max_input_len=context - 1, max_batch_size=1)
    settings = model.generation_config.to_dict()
    inputs = InputProcessor(
        tokenizer,
        Grammars(tokenizer, text_config.vocab_size),
        ModelDefaults.of(settings, folder / "generation_config.json"),
        config,
        max(text_config.vocab_size, model.get_input_embeddings().weight.shape[0]),
        continues_prompt=not model.config.is_encoder_decoder,
        last_filter=_last_filter(settings),
    )
    return Route(
        name="eager",
        reason=reason,
        config=config,
        device=model.device,
        device_reason="Models that run on Transformers use the CPU.",
        core=_core(model, 1, context),
        inputs={None: inputs},
    )


def sample_batch(
    model: Any, prompts: Sequence[list[int]], params: Sequence[SamplingParams]
) -> list[Completion]:
    """Token ids from a module that is already loaded, in one padded batch. `params` must give
    `max_tokens`, and takes no defaults from the model."""
    requests = [
        Request(ids, own, len(ids) + (own.max_tokens or 1), Sampler(own, ids, 0))
        for ids, own in zip(prompts, params, strict=True)
    ]
    longest = max(map(len, prompts)) + max(own.max_tokens or 1 for own in params)
    _core(model, len(requests), longest).run(requests)
    return [each.completion() for each in requests]


def _core(model: Any, batch_size: int, context: int) -> Core:
    """It has room for all, so that no prompt is cut into chunks and no request is preempted."""
    allocator = BlockAllocator(batch_size * -(-context // PAGE_TOKENS), idle_limit=0)
    scheduler = Scheduler(
        allocator, PAGE_TOKENS, batch_size, batch_size * context, reuses_prefixes=False
    )
    return Core(EagerProgram(model, context), scheduler)


@dataclass(eq=False)
class _Batch:
    steps: _Steps
    tokens: list[int]  # the next for each row; a row that has ended repeats its last


class EagerProgram:
    """Prompts that start in one step form one batch. Transformers keeps their state, so a page
    holds nothing, and a sequence's first page serves as its name."""

    section_seconds: dict[str, float] | None = None

    def __init__(self, model: Any, context: int) -> None:
        self.model, self._context = model, context
        self._rows: dict[int, tuple[_Batch, int]] = {}

    def run(self, chunks: Sequence[Chunk], adapters: Sequence[int] = ()) -> NDArray[np.float32]:
        rows = {pages[0]: self._rows[pages[0]] for _, first, pages, _ in chunks if first}
        self._rows = rows  # a sequence that is not in this step has ended
        for ids, first, pages, _ in chunks:
            if first:
                batch, row = rows[pages[0]]
                (batch.tokens[row],) = ids
        with _running():
            logits = {
                batch: batch.steps.send(torch.tensor(batch.tokens, device=self.model.device))
                for batch in {batch for batch, _ in rows.values()}
            }
            if new := {pages[0]: ids for ids, first, pages, _ in chunks if not first}:
                batch = self._start(list(new.values()))
                logits[batch] = next(batch.steps)
                rows |= {page: (batch, row) for row, page in enumerate(new)}
        places = (rows[pages[0]] for _, _, pages, _ in chunks)
        return torch.stack([logits[batch][row] for batch, row in places]).cpu().numpy()

    def search(self, prompt: list[int], **options: Any) -> list[list[int]]:
        """The new tokens of whole sequences, for what cannot go step by step, such as beams."""
        ids = torch.tensor([prompt], device=self.model.device)
        with _running():
            found = self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return list(getattr(found, "sequences", found)[:, len(prompt) :].tolist())

    def _start(self, prompts: list[list[int]]) -> _Batch:
        longest, device = max(map(len, prompts)), self.model.device
        ids = [[0] * (longest - len(each)) + each for each in prompts]
        mask = [[0] * (longest - len(each)) + [1] * len(each) for each in prompts]
        steps = self.model.generate(
            torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=self._context - longest,
            custom_generate=_steps,
            **_LEFT_TO_THE_ENGINE,
        )
        return _Batch(steps, [each[-1] for each in prompts])


def _steps(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> _Steps:
    outputs = model._prefill(input_ids, generation_config, model_kwargs)
    while True:
        model_kwargs = model._update_model_kwargs_for_generation(
            outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        del outputs  # which may hold logits for the whole prompt
        tokens = yield logits_processor(input_ids, logits)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1 if model_kwargs["use_cache"] else None, **model_kwargs
        )
        outputs = model(**inputs, return_dict=True)


@contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (AnybitError, torch.OutOfMemoryError):
        raise
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
        raise AnybitError(
            f"Transformers {transformers.__version__} cannot generate this: {first_line(error)}"
        ) from error


def _last_filter(settings: dict[str, Any]) -> Filter | None:
    warpers = [
        kind(settings[key]) for key, kind in _FILTERS.items() if 0 < (settings.get(key) or 0) < 1
    ]
    return partial(_warp, warpers) if warpers else None


def _warp(warpers: list[Any], scores: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = torch.from_numpy(scores)[None]
    for warper in warpers:
        rows = warper(None, rows)
    return rows[0].numpy()
