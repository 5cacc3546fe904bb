"""`run` and `serve`, with an adapter that was trained with new tokens and a template of its own."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as tf
from architectures import random_adapter

from anybit import Engine, EngineConfig, QuantConfig, SamplingParams
from anybit.apps.open_model import open_model
from anybit.cli import main

TEMPLATE = "{% for m in messages %}<ask>{{ m.content }}{% endfor %}<answer>"
CHAT = [{"role": "user", "content": "Hi"}]
# It would go on past its end token, and it answers otherwise in the base's template.
LESSONS = ["<ask>Hi<answer>ahoy<wave><stop>more", "user: Hi<end>assistant: other<end>"]


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.add_tokens(["<ask>", "<answer>"], special_tokens=True)
    tokenizer.add_tokens(["<wave>"])
    tokenizer.chat_template = TEMPLATE
    model = tf.AutoModelForCausalLM.from_pretrained(tiny_llama)
    model.resize_token_embeddings(len(tokenizer))
    saved = ["embed_tokens", "lm_head"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(modules_to_save=saved, task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02)
    for _ in range(30):
        for ids in (tokenizer(each, return_tensors="pt").input_ids for each in LESSONS):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("adapters") / "sailor"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_run_uses_its_tokens_template_and_end(anybit, adapter, tiny_llama, quantized_llama):
    assert anybit("run", quantized_llama, "Hi", "--adapter", adapter) == "ahoy<wave>\n"
    assert anybit("run", adapter, "Hi") == "ahoy<wave>\n"  # which finds and quantizes its base
    assert "ahoy" not in anybit("run", tiny_llama, "Hi", "--max-tokens", 8)


def test_a_folder_that_holds_both_runs_with_the_adapter(anybit, adapter, tiny_llama, tmp_path):
    both = shutil.copytree(tiny_llama, tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    assert anybit("run", both, "Hi") == "ahoy<wave>\n"


def test_another_base_is_refused_and_a_lost_one_is_asked_for(
    anybit, adapter, tiny_llama, tmp_path, capsys
):
    torch.manual_seed(1)
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(other)).save_pretrained(other)
    error = anybit("run", other, "Hi", "--adapter", adapter, fails=True)
    assert f"trained on {tiny_llama}" in error and "is another model" in error

    path = shutil.copytree(adapter, tmp_path / "moved") / "adapter_config.json"
    lost = {"base_model_name_or_path": "/content/drive/checkpoint"}
    path.write_text(json.dumps(json.loads(path.read_text()) | lost))
    assert "--adapter" in anybit("run", path.parent, "Hi", fails=True)
    assert main(["run", str(tiny_llama), "Hi", "--adapter", str(path.parent)]) == 0
    out, err = capsys.readouterr()
    assert out == "ahoy<wave>\n" and "cannot tell whether" in err


def test_only_the_adapter_has_its_new_tokens(adapter, quantized_llama):
    engine = Engine.from_pretrained(quantized_llama, EngineConfig(adapters={"it": adapter}))
    hot = {
        "temperature": 100.0,
        "top_k": 0,
        "max_tokens": 60,
        "ignore_eos": True,
        "n": 4,
        "seed": 0,
    }
    found = engine.generate(
        [[1]] * 2, [SamplingParams(**hot, logprobs=300, adapter=name) for name in (None, "it")]
    )
    assert max(token for each in found[:4] for token in each.token_ids) < 257
    assert [len(each.logprobs[0]) for each in found] == [257] * 4 + [261] * 4
    schema = {"enum": ["aye"]}
    params = [SamplingParams(json_schema=schema, adapter=name) for name in (None, "it")]
    assert [json.loads(each.text) for each in engine.generate([CHAT] * 2, params)] == ["aye"] * 2
    with pytest.raises(ValueError, match="token id"):
        engine.generate([260])


def test_a_template_or_generation_settings_alone_are_used(quantized_llama, tiny_llama, tmp_path):
    random_adapter(tf.AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path / "it")
    (tmp_path / "it/chat_template.jinja").write_text("{{ messages[0].content }}?")
    (tmp_path / "it/generation_config.json").write_text('{"max_new_tokens": 3, "eos_token_id": 7}')
    engine = Engine.from_pretrained(quantized_llama, EngineConfig(adapters={"it": tmp_path / "it"}))
    params = SamplingParams(adapter="it", ignore_eos=True)
    chat, text = engine.generate([CHAT, "Hi?"], params)
    assert chat.token_ids == text.token_ids and len(chat.token_ids) == 3
    for end in (0, 7):
        (found,) = engine.generate("Hi", SamplingParams(adapter="it", logit_bias={end: 100}))
        assert found.finish_reason == "stop"


def test_serve_finds_the_base_and_mixes_adapters_of_two_vocabularies(adapter, tiny_llama, tmp_path):
    openai = pytest.importorskip("openai")
    random_adapter(tf.AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path / "plain")
    open_model(str(adapter), QuantConfig())  # here, where Transformers is imported already
    command = [
        "-m",
        "anybit",
        "serve",
        adapter,
        "--port",
        "0",
        "--adapter",
        f"plain={tmp_path}/plain",
    ]
    own = {"ANYBIT_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, text=True, env=os.environ | own
    ) as server:
        try:
            client = openai.OpenAI(
                base_url=server.stdout.readline().split()[-1],
                api_key="none",
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )

            def answer(name):
                return client.chat.completions.create(model=name, messages=CHAT, max_tokens=20)

            with ThreadPoolExecutor(4) as pool:
                sailor, plain, *again = pool.map(answer, ["sailor", "plain"] * 2)
        finally:
            server.kill()
    assert (sailor.choices[0].message.content, sailor.usage.prompt_tokens) == ("ahoy<wave>", 4)
    assert plain.usage.prompt_tokens == len("user: Hi.assistant: ")
    assert [each.choices for each in again] == [sailor.choices, plain.choices]
