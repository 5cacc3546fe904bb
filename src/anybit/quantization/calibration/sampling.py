"""Has the model's rough copy write calibration text."""

import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anybit.backends.cpu.memory import release_freed_memory
from anybit.engine.config import EngineConfig
from anybit.engine.engine import Engine
from anybit.engine.params import SamplingParams
from anybit.errors import (
    AnybitError,
    CheckpointError,
    InputError,
    UnsupportedModelError,
    first_line,
)
from anybit.models import ARCHITECTURES
from anybit.progress import progress
from anybit.quantization.calibration.windows import window_size
from anybit.quantization.statistics.float32 import Float32Run
from anybit.quantization.statistics.proxy_model import RoughCopy

_BATCH = 32
# Without a floor, a small model drifts into noise that is unlike any real text.
_MIN_P = 0.01

# Prompts, the length to reach and a seed, to [prompts, at most that length].
_Writer = Callable[[list[list[int]], int, int], Tensor]


def sample_windows(
    model: Any, rough: RoughCopy, prompts: list[list[int]], tokens: int
) -> list[Tensor]:
    """Asking for more tokens only adds windows to the end.

    A window joins two texts, since a longer one strays from its prompt into bland chat.
    """
    length, workspace = max(2, window_size(model) // 2), rough.workspace
    steps = [f"text-{index}" for index in range(-(-tokens // (length * _BATCH)))]
    todo = [index for index, step in enumerate(steps) if not workspace.has(step)]
    if todo:
        write = _engine_writer(model, rough, length) or partial(
            _write_with_transformers, Float32Run(model, rough.targets, rough.weights())
        )
        with progress("Sampling", len(steps), len(steps) - len(todo)) as bar:
            for index in todo:
                first = index * _BATCH
                chosen = [prompts[at % len(prompts)] for at in range(first, first + _BATCH)]
                workspace.store(steps[index], {"ids": write(chosen, length, first)})
                bar.update()
        del write
        gc.collect()  # the engine's parts refer to each other
        release_freed_memory()
    texts = (workspace.require(step)["ids"] for step in steps)
    return [window for each in texts for window in each.reshape(_BATCH // 2, -1)]


def _engine_writer(model: Any, rough: RoughCopy, length: int) -> _Writer | None:
    if model.config.model_type not in ARCHITECTURES:
        return None
    folder = rough.as_checkpoint(model)
    config = EngineConfig(
        device=str(rough.targets[0].parameter.device),
        max_seq_len=length,
        max_batch_size=_BATCH,
        kv_cache_dtype="int8",
    )
    try:
        return partial(_write_with_engine, Engine(folder, config), _end_tokens(model))
    except (UnsupportedModelError, CheckpointError):  # a variant, or a model that was rearranged
        return None


def _end_tokens(model: Any) -> list[int]:
    ends = getattr(model.config, "eos_token_id", None)
    ends = ends if isinstance(ends, list) else [ends]
    return [each for each in ends if isinstance(each, int) and 0 <= each < model.config.vocab_size]


def _write_with_engine(
    engine: Engine, ends: list[int], prompts: list[list[int]], length: int, seed: int
) -> Tensor:
    """Only a chat, whose prompt has ended a turn already, may end one."""
    params = [
        SamplingParams(
            max_tokens=length - len(prompt),
            temperature=1,
            top_k=0,
            top_p=1,
            min_p=_MIN_P,
            repetition_penalty=1,
            ignore_eos=True,
            logit_bias={} if set(ends) & set(prompt) else dict.fromkeys(ends, -math.inf),
            seed=seed + index,
        )
        for index, prompt in enumerate(prompts)
    ]
    windows = []
    for prompt, completion in zip(prompts, engine.generate(prompts, params), strict=True):
        if completion.error:
            raise _cannot_write(AnybitError(completion.error))
        windows.append(prompt + completion.token_ids)
    return torch.tensor(windows, device="cpu")


def _write_with_transformers(
    run: Float32Run, prompts: list[list[int]], length: int, seed: int
) -> Tensor:
    from transformers import GenerationConfig

    longest = max(map(len, prompts))
    new = length - longest  # padding takes up positions too
    pads = [[0] * (longest - len(prompt)) for prompt in prompts]
    ids = [pad + prompt for pad, prompt in zip(pads, prompts, strict=True)]
    mask = [pad + [1] * (longest - len(pad)) for pad in pads]
    settings = GenerationConfig(
        max_new_tokens=new, min_new_tokens=new, do_sample=True, temperature=1.0, top_k=0, top_p=1.0,
        min_p=_MIN_P, num_beams=1, num_return_sequences=1, repetition_penalty=1.0, pad_token_id=0,
        return_dict_in_generate=False, use_cache=True,
    )  # fmt: skip
    devices = [] if run.device.type == "cpu" else [run.device]
    model: Any = run.model
    try:
        with torch.random.fork_rng(devices, device_type=run.device.type), run.running():
            torch.manual_seed(seed)
            written = model.generate(
                input_ids=torch.tensor(ids, device=run.device),
                attention_mask=torch.tensor(mask, device=run.device),
                generation_config=settings,
            ).cpu()
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
        raise _cannot_write(error) from error
    shortest = new + min(map(len, prompts))
    return torch.stack([row[len(pad) :][:shortest] for row, pad in zip(written, pads, strict=True)])


def _cannot_write(error: Exception) -> InputError:
    return InputError(
        f"The model could not write its own calibration text ({first_line(error)}). "
        "Give it a text as `calibration`, or use effort 'fast'."
    )
