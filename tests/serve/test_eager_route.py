"""The server on the eager route, through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from architectures import random_adapter

from anybit.integrations.transformers.models import load_model

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.mark.slow
def test_streams_schemas_logprobs_and_adapters_share_its_steps(start_server, tiny_llama, tmp_path):
    random_adapter(load_model(tiny_llama), tmp_path / "poet")
    (config := tmp_path / "engine.json").write_text('{"route": "eager"}')
    server = start_server("--engine-config", config, "--adapter", f"poet={tmp_path / 'poet'}")

    def ask(model, **options):
        return server.client.chat.completions.create(
            model=model, messages=CHAT, temperature=0, **{"max_tokens": 12} | options
        )

    endless = ask("tiny", stream=True, max_tokens=400, logit_bias={"0": -100})
    next(endless)
    with ThreadPoolExecutor(2) as pool:
        plain, poet = pool.map(lambda name: ask(name, logprobs=True).choices[0], ["tiny", "poet"])
    endless.close()
    server.wait_for("anybit_cache_blocks_used", 0)
    assert plain.message.content != poet.message.content and plain.logprobs.content
    pieces = [each.choices[0].delta.content or "" for each in ask("poet", stream=True)]
    assert "".join(pieces) == poet.message.content
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    answer = ask("tiny", response_format={"type": "json_schema", "json_schema": schema})
    assert json.loads(answer.choices[0].message.content) in ("yes", "no")
