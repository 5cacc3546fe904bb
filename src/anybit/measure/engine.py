"""Times a whole model on the engine."""

import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from anybit.backends.cpu.threads import thread_count
from anybit.engine.engine import Engine
from anybit.engine.model import bytes_per_token
from anybit.engine.params import SamplingParams
from anybit.errors import AnybitError, InputError
from anybit.measure.layers import read_bandwidth
from anybit.store.writers import finish_writes

_random = random.Random(0)


@dataclass(frozen=True)
class ModelReport:
    """Rates are medians over the rounds. A split is each section's share of the model's time."""

    device: str
    instruction_set: str  # or the backend's name, where that is not the CPU's
    threads: int
    prompt_tokens: int
    prefill_tokens_per_second: float
    first_token_seconds: float
    prefill_split: dict[str, float]
    decode_tokens_per_second: float
    decode_split: dict[str, float]
    weight_bytes: int
    kv_cache_bytes_used: int
    peak_memory_bytes: int | None
    read_gigabytes_per_second: float
    share_of_read_bandwidth: float  # the weights that each decoded token multiplies by


def random_prompt(engine: Engine, length: int) -> list[int]:
    """A new one each time, so that no prefix is reused."""
    return [_random.randrange(engine.model.vocabulary) for _ in range(length)]


def _seconds(engine: Engine, prompts: Sequence[list[int]], tokens: int) -> float:
    finish_writes()  # of a first load's packed copy, which would take its share of the machine
    start = time.perf_counter()
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    for each in engine.generate(prompts, params):
        if len(each.token_ids) != tokens:  # which would pass for speed
            raise AnybitError(
                f"A timed request ended after {len(each.token_ids)} of {tokens} tokens: "
                f"{each.error or each.finish_reason}"
            )
    return time.perf_counter() - start


def prefill_rate(engine: Engine, length: int) -> float:
    return length / _seconds(engine, [random_prompt(engine, length)], 1)


def decode_rate(engine: Engine, tokens: int, contexts: Sequence[Sequence[int]] = ((),)) -> float:
    """In total, for one stream after each context. A context is whole pages, read beforehand."""
    prompts = [[*each, *random_prompt(engine, 1)] for each in contexts]
    if any(contexts):
        _seconds(engine, prompts, 1)
    return len(prompts) * tokens / _seconds(engine, prompts, tokens)


def peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def bench_model(
    engine: Engine, prompt_tokens: int | None = None, new_tokens: int = 64, rounds: int = 3
) -> ModelReport:
    limit = engine.config.max_input_len or 0
    prompt_tokens, new_tokens = prompt_tokens or min(512, limit), min(new_tokens, limit)
    if prompt_tokens > limit:
        raise InputError(f"The prompt may have at most {limit:,} tokens for this model.")
    program, splits = engine.core.program, []
    for rate, count in ((prefill_rate, prompt_tokens), (decode_rate, min(16, new_tokens))):
        seconds: dict[str, float] = {}
        program.section_seconds = seconds
        rate(engine, count)  # this also warms up
        splits.append({name: each / sum(seconds.values()) for name, each in seconds.items()})
    program.section_seconds = None
    prefill = statistics.median(prefill_rate(engine, prompt_tokens) for _ in range(rounds))
    decode = statistics.median(decode_rate(engine, new_tokens) for _ in range(rounds))
    peak = peak_memory()  # before the bandwidth's own buffer
    bandwidth, weight_bytes = read_bandwidth(engine.device), engine.model.weight_bytes
    least_seconds = sum(  # for a token, if reading its weights took all the time
        bytes_per_token(graph) / (read_bandwidth(own.device) if index else bandwidth)
        for index, (own, graph) in enumerate(engine.model.sides)
    )
    return ModelReport(
        device=str(engine.device),
        instruction_set="+".join(each.kernels for each in engine.model.placements),
        threads=thread_count(),
        prompt_tokens=prompt_tokens,
        prefill_tokens_per_second=prefill,
        first_token_seconds=prompt_tokens / prefill,
        prefill_split=splits[0],
        decode_tokens_per_second=decode,
        decode_split=splits[1],
        weight_bytes=weight_bytes,
        kv_cache_bytes_used=engine.core.scheduler.touched_bytes,
        peak_memory_bytes=peak,
        read_gigabytes_per_second=bandwidth / 1e9,
        share_of_read_bandwidth=decode * least_seconds,
    )
