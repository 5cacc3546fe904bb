import json
import shutil
import signal

import pytest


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
from anybit.integrations.transformers import folder
# By now the weights are written.
folder.copy_side_files = lambda *paths: os.kill(os.getpid(), signal.{name})
sys.exit(main(["quantize", {str(tiny_llama)!r}, "-o", {str(tmp_path / "out")!r}, "--effort=fast"]))
"""
    done = python(code, check=False)
    assert abs(done.returncode) % 128 == getattr(signal, name) and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
    assert name == "SIGKILL" or {each.name for each in tmp_path.iterdir()} <= {"cache"}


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
