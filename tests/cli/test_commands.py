import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from anybit.apps import chat


def test_the_main_job_answers_and_then_starts_from_the_cache(hub):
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
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\r\ntwo\n"))
    out = anybit("run", quantized_llama, "--max-tokens", 5, "--system", "Be brief.")
    assert [turn["content"] for turn in seen[1][:2]] == ["Be brief.", "one"] and len(seen) == 2
    assert out.startswith(seen[1][2]["content"] + "\n")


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


def test_quantize_inspect_and_eval(anybit, tiny_llama, tmp_path):
    out = tmp_path / "out"
    anybit(
        "quantize",
        tiny_llama,
        "--effort=fast",
        "-o",
        out,
        "--format",
        "ANY3",
        "--group-size",
        "row",
        "--skip",
        "q_proj",
        "--override",
        "down_proj=int8",
    )
    summary = json.loads(anybit("inspect", out, "--json"))
    formats = {each["name"].split(".")[-2]: each["format"] for each in summary["tensors"]}
    assert [formats[name] for name in ("q_proj", "k_proj", "down_proj", "embed_tokens")] == [
        "float32",
        "any3",
        "int8",
        "int6",
    ]
    assert summary["file_bytes"] == (out / "model.safetensors").stat().st_size
    assert "format version 1" in anybit("inspect", out)
    (tmp_path / "text").write_text("Some words to score. " * 40)
    assert "KL divergence" in anybit(
        "eval", out, "--text", tmp_path / "text", "--reference", tiny_llama
    )
    same = json.loads(
        anybit("eval", out, "--text", tmp_path / "text", "--reference", out, "--json")
    )
    assert (same["kl_divergence"], same["top1_agreement"], same["tokens"]) == (0, 1, 838)


def test_an_existing_output_needs_force(anybit, tiny_llama, quantized_llama):
    before = (quantized_llama / "model.safetensors").read_bytes()
    assert "--force" in anybit(
        "quantize", tiny_llama, "-o", quantized_llama, "--format", "int2", fails=True
    )
    assert (quantized_llama / "model.safetensors").read_bytes() == before
    anybit(
        "quantize",
        tiny_llama,
        "-o",
        quantized_llama,
        "--format",
        "int2",
        "--force",
        "--effort",
        "fast",
    )
    assert (quantized_llama / "model.safetensors").stat().st_size < len(before)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_quantize_leaves_no_model(python, tiny_llama, tmp_path, name):
    code = f"""
import os, signal, sys
from anybit.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
from anybit.integrations.transformers import models
# By now the weights are written.
models.copy_side_files = lambda *paths: os.kill(os.getpid(), signal.{name})
sys.exit(main(["quantize", {str(tiny_llama)!r}, "-o", {str(tmp_path / "out")!r}, "--effort=fast"]))
"""
    done = python(code, check=False)
    assert abs(done.returncode) % 128 == getattr(signal, name) and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
    assert name == "SIGKILL" or os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run {float} ' '", "prompt is empty"),
        ("run {quantized} " + "x" * 600, "limit is 511"),
        ("run {quantized} hi --format int8", "already quantized, with format 'any4'"),
        ("quantize {quantized} -o {tmp}/out", "already quantized"),
        ("quantize {float} -o {float} --force", "would replace"),
        ("quantize {float} -o {tmp}/out --skip nothing", "matches no"),
        ("run {quantized} caf\udce9", "not UTF-8"),
        ("run " + "y" * 300, "neither"),
        ("inspect {tmp}", "no config.json"),
        ("eval {float} --text {tmp}/absent", "Cannot read"),
        ("eval {float} --text {float}/config.json --window 999", "context"),
        ("bench --shape 999999x999999", "at most"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_one_message(
    anybit, tiny_llama, quantized_llama, tmp_path, arguments, message
):
    words = shlex.split(arguments.format(float=tiny_llama, quantized=quantized_llama, tmp=tmp_path))
    error = anybit(*words, fails=True)
    error = error.partition("\n")[2] if error.startswith("Running on ") else error
    assert error.startswith("anybit: error: ") and error.count("\n") == 1 and message in error


def test_bench_reports_figures_that_agree(anybit):
    report = json.loads(
        anybit("bench", "--shape", "512x1024", "--tokens", 3, "--format", "int8", "--json")
    )
    (layer,) = report["layers"]
    assert layer["gigaops_per_second"] == pytest.approx(
        2 * 3 * 512 * 1024 / layer["microseconds"] / 1e3
    )
    assert layer["gigabytes_per_second"] == pytest.approx(
        512 * (1024 + 32 + 4) / layer["microseconds"] / 1e3
    )
    assert list(layer["speedups"]) == ["float32"]


def test_files_with_a_byte_order_mark_read_like_clean_ones(
    anybit, tiny_llama, quantized_llama, tmp_path
):
    source = shutil.copytree(tiny_llama, tmp_path / "float")
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    anybit("quantize", source, "-o", tmp_path / "out", "--effort", "fast")
    ours, clean = (
        (each / "model.safetensors").read_bytes() for each in (tmp_path / "out", quantized_llama)
    )
    assert ours == clean
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [
        7,
        8,
    ]


def test_bench_reports_a_model(anybit, quantized_llama):
    report = json.loads(anybit("bench", quantized_llama, "--tokens", 100, "--json"))
    assert report["first_token_seconds"] == pytest.approx(100 / report["prefill_tokens_per_second"])
    assert list(report["decode_split"]) == ["attention", "mlp", "head"]
    assert sum(report["decode_split"].values()) == pytest.approx(1)
    assert "peak memory" in anybit("bench", quantized_llama)


def test_running_a_quantized_folder_does_not_import_transformers(python, quantized_llama):
    code = f"import sys; from anybit.cli import main; main(['run', {str(quantized_llama)!r}, 'Hi'])"
    done = python(code + "; print('transformers' in sys.modules)")
    assert done.stdout.endswith("False\n")
    reason, _, rest = done.stderr.partition("\n")
    assert reason.startswith("Running on ") and " kernels. " in reason
    assert rest.strip() in ("", "[cut off at the limit on tokens]")
