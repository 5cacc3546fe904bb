"""One rank of test_split.py. It runs the cases in a JSON file, and saves what each gave."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.backends import dispatch

# The first is read in chunks that need no logits, and is too long for one message.
PROMPTS = [[each % 101 for each in range(1, 999, 3)], [5], [7, 8, 9] * 9]


def run(folder, settings, backend):
    os.environ["ANYBIT_BACKEND"] = backend
    dispatch.dispatch_for.cache_clear()
    engine = Engine.from_pretrained(folder, EngineConfig(max_num_tokens=300, **settings))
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
        "bytes": engine._model.weight_bytes,
    }


def drained(stream):
    completion = yield from stream
    yield asdict(completion)


if __name__ == "__main__":
    cases, results = Path(sys.argv[1]), {}
    for name, case in json.loads(cases.read_text().replace("RANK", os.environ["RANK"])).items():
        try:
            results[name] = run(*case)
        except AnybitError as error:
            results[name] = {"error": str(error)}
    cases.with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
