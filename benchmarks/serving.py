"""Load on a real `anybit serve`, which this starts on a free port. Linux only.

Usage: python benchmarks/serving.py {rate,soak} [--model NAME]

rate: 16 streaming clients, beside the engine's own batch of the same prompts, in turns.
soak: 2,000 mixed requests, of which a tenth are malformed and a tenth abandoned.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from anybit import Engine, QuantConfig, SamplingParams
from anybit.apps.open_model import open_folder

CLIENTS, TOKENS = 16, 128
MALFORMED = (b"{", b"[" * 9999, b"\xff\xfe", b'{"model": "m"}', b'{"model": "m", "messages": 3}')
VERDICT = {
    "type": "object",
    "properties": {"agrees": {"type": "boolean"}},
    "additionalProperties": False,
}


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    def open(self, path: str, body: Any) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps({"model": "m"} | body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def fetch(self, path: str, body: Any = None) -> tuple[int, bytes]:
        with closing(self.open(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def metrics(self) -> dict[str, float]:
        found: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.fetch("/metrics")[1].decode()):
            for sample in family.samples:
                found[sample.name + sample.labels.get("status", "")] += sample.value
        return found


def rate(client: Client, engine: Engine, rounds: int) -> None:
    settings = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}

    def stream(prompt: str) -> None:
        status, data = client.fetch(
            "/v1/completions", {"prompt": prompt, "stream": True, **settings}
        )
        if status != 200 or not data.endswith(b"data: [DONE]\n\n"):
            sys.exit(f"A stream failed: {data[-300:]!r}")

    ratios = []
    for turn in range(rounds + 1):
        prompts = [f"Story {turn}.{index}: Once upon a time" for index in range(CLIENTS)]
        start = time.perf_counter()
        engine.generate(prompts, SamplingParams(**settings))
        middle = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(stream, prompts))
        own, served = (
            CLIENTS * TOKENS / each for each in (middle - start, time.perf_counter() - middle)
        )
        if turn:  # the first warms both up
            ratios.append(served / own)
            print(f"engine {own:,.0f} tokens/s, served {served:,.0f}")
    print(
        f"served over the engine's own: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f}-{max(ratios):.2f})"
    )


def soak(client: Client, count: int) -> None:
    def one(seed: int) -> str:
        draw = random.Random(seed)
        question = f"Name {draw.randrange(999)} things." + " Please." * draw.randrange(8)
        body: dict[str, Any] = {"max_tokens": draw.randint(1, 24), "stream": draw.random() < 0.5}
        body |= {"temperature": draw.choice([0, 1]), "n": draw.choice([1, 1, 1, 2])}
        path, chat = "/v1/chat/completions", {"messages": [{"role": "user", "content": question}]}
        if seed % 10 == 0:
            status, _ = client.fetch(path, draw.choice([*MALFORMED, chat | {"n": 999}]))
            return "refused" if status == 400 else f"malformed gave {status}"
        if seed % 10 == 1:
            with closing(client.open(path, body | chat | {"max_tokens": 4000, "ignore_eos": True})):
                time.sleep(draw.random() / 2)
            return "abandoned"
        if seed % 10 < 4:
            path, chat = "/v1/completions", {"prompt": question, "logprobs": 2}
        elif seed % 10 == 4:
            chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": VERDICT}}
        status, data = client.fetch(path, body | chat)
        is_whole = data.endswith(b"[DONE]\n\n") if body["stream"] else b'"choices"' in data
        return "answered" if status == 200 and is_whole else f"valid gave {status}"

    outcomes: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, outcome in enumerate(pool.map(one, range(count)), 1):
            outcomes[outcome] += 1
            if done % (count // 8) == 0:
                memory.append(round(client.metrics()["process_resident_memory_bytes"] / 1e6))
    time.sleep(1)  # for the last departures to be seen
    metrics = client.metrics()
    errors, used = metrics["anybit_responses_total500"], metrics["anybit_cache_blocks_used"]
    print(f"{dict(outcomes)}\n500s: {errors:.0f}; cache blocks in use: {used:.0f}")
    print(f"resident MB after each eighth: {memory}")
    if errors or used or outcomes.keys() - {"answered", "refused", "abandoned"}:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "soak"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()

    folder = open_folder(arguments.model, QuantConfig())
    command = [sys.executable, "-m", "anybit", "serve", str(folder), "--port", "0", "--name", "m"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            client = Client(int(server.stdout.readline().rpartition(":")[2].partition("/")[0]))
            if arguments.what == "rate":
                rate(client, Engine.from_pretrained(folder), arguments.rounds)
            else:
                soak(client, arguments.requests)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
