import io
import json
import os
import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from anybit.apps import chat
from anybit.cli import main
from anybit.cli.arguments import parse_arguments
from anybit.engine.decoding.sampler import Sampler


def test_the_main_job_answers_in_4_gb_and_then_starts_from_the_cache(hub):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub(name)
    command = [
        sys.executable,
        "-m",
        "anybit",
        "run",
        name,
        "Why is the sky blue?",
        "--max-tokens",
        "80",
    ]
    if sys.platform == "linux":  # each thread takes address space too
        command = ["sh", "-c", 'ulimit -v 4000000; OMP_NUM_THREADS=2 exec "$@"', "sh", *command]
    first = subprocess.run(command, capture_output=True, text=True, check=True)
    offline = os.environ | {"HF_HOME": os.environ["ANYBIT_CACHE"] + "-none", "HF_HUB_OFFLINE": "1"}
    second = subprocess.run(command, capture_output=True, text=True, check=True, env=offline)
    assert "light" in first.stdout and second.stdout == first.stdout
    assert "Quantizing: 100%" in first.stderr and "Quantizing" not in second.stderr


def test_a_chat_remembers_earlier_turns(anybit, quantized_llama, monkeypatch):
    seen, reply = [], chat.Chat.reply
    monkeypatch.setattr(
        chat.Chat, "reply", lambda self, *args: seen.append(self.messages) or reply(self, *args)
    )
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffone\r\n\r\ntwo\n".encode()))
    )
    out = anybit("run", quantized_llama, "--max-tokens", 5, "--system", "Be brief.")
    assert [turn["content"] for turn in seen[1][:2]] == ["Be brief.", "one"] and len(seen) == 2
    assert out.startswith(seen[1][2]["content"] + "\n")


@pytest.mark.parametrize(
    ("typed", "prompt"),
    [
        ("why is it blue", "why is it blue"),
        ("--seed 1 why is it", "why is it"),
        ("what is --seed 1 -5 - 3", "what is -5 - 3"),
        ("--seed 1 -", "-"),
        ("--seed 1 explain -- ls -la", "explain ls -la"),
        ("explain -- ls -la", "explain ls -la"),
    ],
)
def test_a_prompt_needs_no_quotes(typed, prompt):
    assert " ".join(parse_arguments(["run", "model", *typed.split()]).prompt) == prompt


def test_a_mistyped_flag_is_no_part_of_the_prompt(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["run", "model", "why", "--sede", "1"])
    assert "--sede" in capsys.readouterr().err


def test_the_device_is_told_when_it_is_news_or_asked_for(quantized_llama, capsys, tmp_path):
    def told(*flags):
        assert main(["run", str(quantized_llama), "Hi", "you", "--max-tokens", "7", *flags]) == 0
        return capsys.readouterr().err

    (config := tmp_path / "config.json").write_text('{"device": "cpu"}')
    assert "Running on" in told() and "Running on" not in (quiet := told())
    assert "a second" not in quiet and "Running on" in (verbose := told("--verbose"))
    assert re.search(r"prompt: 24 tokens, [\d,.]+ a second; answer: 7 tokens, [\d,.]+ a", verbose)
    assert "The config asks for cpu" in told("--engine-config", str(config))


def test_reasoning_goes_to_stderr_and_may_be_long(quantized_llama, monkeypatch, capsys):
    template = quantized_llama / "chat_template.jinja"
    template.write_text("{# <think></think> #}" + template.read_text())
    monkeypatch.setattr(chat, "_MAX_TOKENS", 5)
    script = []
    monkeypatch.setattr(Sampler, "choose", lambda *_: script.pop(0))
    tokenizer = Tokenizer.from_file(str(quantized_llama / "tokenizer.json"))
    script += tokenizer.encode("<think>\nLet me see.\n</think>\n\nFour.<end>").ids
    assert main(["run", str(quantized_llama), "2+2?"]) == 0
    out, err = capsys.readouterr()
    assert out == "Four.\n" and err.endswith("\nLet me see.\n\n")


def test_a_model_without_a_template_continues_the_prompt(anybit, quantized_llama):
    from anybit import Engine, SamplingParams

    (quantized_llama / "chat_template.jinja").unlink()
    (found,) = Engine.from_pretrained(quantized_llama).generate("Hi", SamplingParams(max_tokens=20))
    assert anybit("run", quantized_llama, "Hi", "--max-tokens", 20) == found.text + "\n"


def test_a_seed_repeats_a_sample(anybit, quantized_llama):
    texts = [
        anybit("run", quantized_llama, "--max-tokens", 20, "Hi", "--temperature", 2, "--seed", n)
        for n in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_run_takes_an_adapter(anybit, tiny_llama, quantized_llama, tmp_path):
    from architectures import random_adapter
    from transformers import AutoModelForCausalLM

    from anybit import Engine, EngineConfig, SamplingParams

    random_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), lora := tmp_path / "lora")
    engine = Engine.from_pretrained(quantized_llama, EngineConfig(adapters={"it": lora}))
    params = SamplingParams(max_tokens=20, adapter="it")
    (expected,) = engine.generate([{"role": "user", "content": "Hi"}], params)
    command = "run", quantized_llama, "Hi", "--max-tokens", 20
    assert anybit(*command, "--adapter", lora) == expected.text + "\n" != anybit(*command)
    assert "no adapter_config" in anybit("run", "./absent", "--adapter", tmp_path, fails=True)
    serve = "serve", quantized_llama, "--name=a", f"--adapter=a={lora}"
    assert "the model's own name" in anybit(*serve, fails=True)
    assert "Two adapters" in anybit(*serve, serve[-1], fails=True)


def test_running_a_quantized_folder_does_not_import_transformers(python, quantized_llama):
    code = f"import sys; from anybit.cli import main; main(['run', {str(quantized_llama)!r}, 'Hi'])"
    done = python(code + "; print('transformers' in sys.modules)")
    assert done.stdout.endswith("False\n")
    reason, _, rest = done.stderr.partition("\n")
    assert reason.startswith("Running on ") and " kernels. " in reason
    assert rest.strip() in ("", "[cut off at the limit on tokens]")


def test_an_adapter_named_as_the_model_brings_its_template_and_end_token(
    anybit, quantized_llama, tmp_path
):
    from architectures import random_adapter
    from transformers import AutoModelForCausalLM

    from anybit import Engine, EngineConfig, SamplingParams, pipeline

    random_adapter(AutoModelForCausalLM.from_pretrained(quantized_llama), lora := tmp_path / "lora")
    engine = Engine.from_pretrained(quantized_llama, EngineConfig(adapters={"it": lora}))
    (whole,) = engine.generate("Q: Hi A:", SamplingParams(max_tokens=20, adapter="it"))
    end = whole.token_ids[-1]
    (lora / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (lora / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    expected = engine.tokenizer.decode(whole.token_ids[: whole.token_ids.index(end)])
    assert anybit("run", lora, "Hi") == expected + "\n"
    assert "Drop --adapter" in anybit("run", lora, "Hi", "--adapter", lora, fails=True)
    chat = [{"role": "user", "content": "Hi"}]
    assert Engine.from_pretrained(lora).generate(chat)[0].text == expected
    (found,) = pipeline(model=lora, do_sample=False)(chat, return_tensors=True)
    assert found["generated_token_ids"][8:] == whole.token_ids[: whole.token_ids.index(end) + 1]
