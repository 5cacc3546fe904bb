"""The ranks of test_split.py. Each runs the cases in a JSON file, and saves what they gave."""

import json
import multiprocessing
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.backends import dispatch
from anybit.engine.decoding import speculation
from anybit.engine.decoding.sampler import Sampler
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.sequence import Span

# The first is read in chunks that need no logits, and is too long for one message.
PROMPTS = [[each % 101 for each in range(1, 999, 3)], [5], [7, 8, 9] * 9]


def run(folder, settings, backend):
    os.environ["ANYBIT_BACKEND"] = backend
    dispatch.dispatch_for.cache_clear()
    with Engine.from_pretrained(folder, EngineConfig(max_num_tokens=300, **settings)) as engine:
        is_leader = os.environ.get("RANK", "0") == "0"
        return results_of(engine) | {"image": is_leader and around_an_image(engine)}


def around_an_image(engine):
    """The likeliest tokens after a span that sees both ways, which only rank 0 is given."""
    params, width = (
        SamplingParams(temperature=0, logprobs=3),
        engine.model.graph.hidden_states.width,
    )
    span = Span(2, torch.arange(5.0 * width).view(5, width).sin(), b"image", bidirectional=True)
    request = Request([4] * 9, params, 10, Sampler(params, [], 0), spans=[span])
    engine.core.run([request])
    return list(request.logprobs[0].values())


def results_of(engine):
    params = [
        SamplingParams(max_tokens=4, logprobs=257, ignore_eos=True, adapter=name)
        for name in (*engine.config.adapters, None, None, None)[:3]
    ]
    done = engine.generate(PROMPTS, params)
    stream = engine.stream(PROMPTS[1], SamplingParams(max_tokens=5, temperature=1, seed=1))
    return {
        "tokens": [each.token_ids for each in done],
        "chances": [[own[token] for token in range(101)] for each in done for own in each.logprobs],
        "streamed": list(drained(stream)),
        "bytes": engine.model.weight_bytes,
        "steps": engine.core.steps,
    }


def drained(stream):
    completion = yield from stream
    yield asdict(completion)


def gloo_threads():
    names = []
    for each in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it has just ended
            names.append(each.read_text())
    return sum("gloo" in each for each in names)


def rank(cases, variables):
    os.environ.update(variables)
    results, drafted, guess = {}, [], speculation._Draft.guess
    # As if drafting were nearly free, so that it does not depend on a clock.
    speculation._Costs.observe = lambda self, *_: vars(self).update(
        step_seconds=1e9, each_token=0.001
    )
    speculation._Draft.guess = lambda *arguments: drafted.extend(new := guess(*arguments)) or new
    for name, case in json.loads(cases.read_text().replace("RANK", variables["RANK"])).items():
        drafted.clear()
        try:
            results[name] = run(*case) | {"drafted": len(drafted)}
        except AnybitError as error:
            results[name] = {"error": str(error)}
        results[name]["threads"] = gloo_threads()
    cases.with_name(f"rank{variables['RANK']}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # Forks share one import of torch, which takes longer than most cases.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    started = [
        context.Process(target=rank, args=(Path(sys.argv[1]), each), daemon=True)
        for each in json.loads(sys.argv[2])
    ]
    for each in started:
        each.start()
    for each in started:
        each.join()
    sys.exit(any(each.exitcode for each in started))
