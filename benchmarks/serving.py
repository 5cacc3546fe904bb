"""Load on a real `anybit serve`, which this starts on a free port. Linux only.

Usage: python benchmarks/serving.py {rate,soak,refusals} [--model NAME]

rate: 16 streaming clients, beside the engine's own batch of the same prompts, in turns.
soak: 2,000 requests to every route and four models. A tenth are malformed, and a tenth abandoned.
refusals: the time and memory that bodies which cannot fit take, and a chat's wait beside them.
"""

import argparse
import base64
import io
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from anybit import Engine, QuantConfig, SamplingParams
from anybit.apps.open_model import open_folder
from anybit.serve.models.catalog import public_name

CLIENTS, TOKENS = 16, 128
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING, RANKING = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "/v1/chat/completions"
JUNK = (None, -1, 2**70, 0.5, "", "x", True, [], [[]], [None], {}, {"type": "x"}, [{"type": 3}])
ENDINGS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
BROKEN = (b"{", b"[" * 9999, b"\xff\xfe", b"[]")
VERDICT = {
    "type": "object",
    "properties": {"agrees": {"type": "boolean"}},
    "additionalProperties": False,
}


class Client:
    def __init__(self, port: int, model: str) -> None:
        self.port, self.model = port, model

    def open(self, path: str, body: Any) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps({"model": self.model} | body) if isinstance(body, dict) else body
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


def some_request(draw: random.Random, writers: list[str]) -> tuple[str, dict[str, Any] | None]:
    question = f"Name {draw.randrange(999)} things." + " Please." * draw.randrange(8)
    model, count = {"model": draw.choice(writers)}, draw.randint(1, 16)
    chat = model | {"messages": [{"role": "user", "content": question}]}
    how = {"temperature": draw.choice([0, 1]), "stream": draw.random() < 0.5}
    limited = how | {"max_tokens": count}
    tool, texts = {"name": "vote", "parameters": VERDICT}, [question] * draw.randint(1, 8)
    return draw.choice(
        [
            (CHAT, chat | limited | {"n": draw.choice([1, 2]), "logprobs": draw.random() < 0.3}),
            (
                CHAT,
                chat
                | limited
                | {"response_format": {"type": "json_schema", "json_schema": {"schema": VERDICT}}},
            ),
            (
                CHAT,
                chat
                | limited
                | {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"},
            ),
            (
                "/v1/completions",
                model | limited | {"prompt": question, "logprobs": 2, "echo": draw.random() < 0.5},
            ),
            (
                "/v1/responses",
                model | how | {"input": question, "max_output_tokens": 16, "store": False},
            ),
            ("/v1/messages", chat | limited),
            (
                "/v1/messages/count_tokens",
                chat | {"tools": [{"name": "vote", "input_schema": VERDICT}]},
            ),
            ("/v1/embeddings", {"model": EMBEDDING, "input": texts, "dimensions": 8 * count}),
            ("/v1/rerank", {"model": RANKING, "query": "Which?", "documents": texts}),
            ("/tokenize", draw.choice([chat, model | {"prompt": question}])),
            ("/detokenize", model | {"tokens": draw.choices(range(9999), k=count)}),
            (draw.choice(["/", "/v1/models", "/health"]), None),
        ]
    )


def image_request(draw: random.Random) -> dict[str, Any]:
    Image.new("RGB", (64, 64), draw.choice(["red", "blue"])).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"model": SEEING, "messages": [{"role": "user", "content": content}], "max_tokens": 4}


def spoiled(draw: random.Random, value: Any) -> Any:
    """With junk in place of one of its values, at any depth."""
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.15:
        return draw.choice(JUNK)
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = spoiled(draw, copy[key])
    return copy


def soak(client: Client, count: int, images: int) -> None:
    def one(seed: int) -> str:
        draw = random.Random(seed)
        path, body = some_request(draw, [client.model, SEEING])
        if images and seed % (count // images) == 2:
            path, body = CHAT, image_request(draw)
        elif body and seed % 10 == 0:
            bad = json.dumps(spoiled(draw, body)).encode() if seed % 50 else draw.choice(BROKEN)
            connection = client.open(path, bad)
            connection.sock.settimeout(5)  # some junk is valid, and may lift the answer's limit
            with closing(connection), suppress(TimeoutError):
                if (status := connection.getresponse().status) not in (200, 400, 404):
                    return f"malformed {path} gave {status}"
            return "malformed"
        elif body and seed % 10 == 1:
            endless = {"max_tokens": 4000, "max_output_tokens": 4000, "ignore_eos": True}
            with closing(client.open(path, body | endless)):
                time.sleep(draw.random() / 2)
            return "abandoned"
        status, data = client.fetch(path, body)
        is_whole = not (body or {}).get("stream") or any(each in data[-4000:] for each in ENDINGS)
        return "answered" if status == 200 and is_whole else f"valid {path} gave {status}"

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
    if errors or used or outcomes.keys() - {"answered", "malformed", "abandoned"}:
        sys.exit(1)


def refusals(client: Client, pid: int) -> None:
    def timed(path: str, body: bytes) -> tuple[int, float]:
        start = time.perf_counter()
        return client.fetch(path, body)[0], round(time.perf_counter() - start, 2)

    def encoded(**fields: Any) -> bytes:
        return json.dumps({"model": client.model} | fields, separators=(",", ":")).encode()

    def peak() -> int:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) // 1000

    def said(text: str, role: str = "user") -> dict[str, str]:
        return {"role": role, "content": text}

    words = "The quick brown fox, aged 12, jumps. " * 10**6
    short = encoded(messages=[said("Hello")], max_tokens=1)
    large = {
        "a prompt of 3.9 MB": ("/v1/completions", encoded(prompt=words[:3_900_000])),
        "a million token ids": ("/v1/completions", encoded(prompt=[7] * 10**6)),
        "a system message of 3.9 MB": (
            CHAT,
            encoded(messages=[said(words[:3_900_000], "system"), said("Hi")]),
        ),
        "a message of 30 MB": (CHAT, encoded(messages=[said(words[:30_000_000])])),
        "250,000 empty messages": (CHAT, encoded(messages=[{"role": "user"}] * 250_000)),
        "8,000 empty messages": (CHAT, encoded(messages=[said("")] * 8000)),
        "3.9 MB to embed": (
            "/v1/embeddings",
            encoded(model=EMBEDDING, input=[words[:245_000]] * 16),
        ),
    }
    client.fetch("/v1/embeddings", {"model": EMBEDDING, "input": "Hello"})
    print(f"a short chat, twice: {[timed(CHAT, short) for _ in range(2)]}")
    for name, (path, body) in large.items():
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        memory, cpu = peak(), client.metrics()["process_cpu_seconds_total"]
        status, seconds = timed(path, body)
        cpu = client.metrics()["process_cpu_seconds_total"] - cpu
        print(f"{name}: {status} in {seconds} s ({cpu:.2f} of CPU), with {peak() - memory} MB more")
    with ThreadPoolExecutor(6) as pool:
        body = encoded(prompt=words[:2_000_000])
        six = [pool.submit(timed, "/v1/completions", body) for _ in range(6)]
        time.sleep(0.02)
        print(f"a short chat: {timed(CHAT, short)}")
    print(f"beside six prompts of 2 MB: {[each.result() for each in six]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "soak", "refusals"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--images", type=int, default=8, help="among the soak's requests")
    arguments = parser.parse_args()

    others = {"rate": [], "refusals": [EMBEDDING], "soak": [SEEING, EMBEDDING, RANKING]}
    models = [arguments.model, *others[arguments.what]]
    command = [sys.executable, "-m", "anybit", "serve", *models, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            port = int(server.stdout.readline().rpartition(":")[2].partition("/")[0])
            client = Client(port, public_name(arguments.model))
            if arguments.what == "rate":
                folder = open_folder(arguments.model, QuantConfig())
                rate(client, Engine.from_pretrained(folder), arguments.rounds)
            elif arguments.what == "soak":
                soak(client, arguments.requests, arguments.images)
            else:
                refusals(client, server.pid)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
