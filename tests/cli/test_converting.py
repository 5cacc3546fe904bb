import json
import sys

import pytest
from foreign import GGUF_SETTINGS, gptq_model, write_gguf

import anybit as library


@pytest.fixture
def gptq(tiny_llama, tmp_path):
    return gptq_model(tiny_llama, tmp_path / "gptq")[0]


def test_commands_read_anothers_model_as_its_conversion(anybit, gptq, tmp_path):
    out, text = tmp_path / "out", tmp_path / "text"
    row = anybit("convert", gptq, "-o", out).splitlines()[1].split()
    assert row == ["GPTQ,", "4", "bits", "int4+offsets", "14", "0.1M", "kept", "none"]
    text.write_text("Some words to score.")
    for command, *options in (["run", "Hi", "--max-tokens", 5], ["eval", "--text", text]):
        assert anybit(command, gptq, *options) == anybit(command, out, *options)
    assert "int4+offsets" in anybit("inspect", gptq)
    answers = [
        library.pipeline(model=each)("Hi", max_new_tokens=5, do_sample=False)
        for each in (gptq, out)
    ]
    assert answers[0] == answers[1]
    assert len(list(tmp_path.glob("cache/*/config.json"))) == 1


def test_an_import_is_tuned_and_merged_in_its_own_format(anybit, gptq, tmp_path):
    data, adapter = tmp_path / "data.txt", tmp_path / "adapter"
    data.write_text("One and one make two. " * 40)
    options = "--max-length", 64, "--epochs", 2, "--learning-rate", 1e-2
    anybit("finetune", gptq, "--data", data, "-o", adapter, *options)
    command = "merge", gptq, adapter, "-o", tmp_path / "merged", "--data", data, "--json"
    report = json.loads(anybit(*command))
    assert report["kl_divergence"] < 0.5 * report["kl_divergence_without_adapter"]
    assert "int4+offsets" in anybit("inspect", tmp_path / "merged")


def test_a_refit_is_announced_and_reported(anybit, tiny_llama, tmp_path):
    source, _ = gptq_model(tiny_llama, tmp_path / "gptq", group_size=16)
    with pytest.warns(UserWarning, match=r"became int6, which adds an error of up to \d"):
        library.Engine.from_pretrained(source)
    [change] = json.loads(anybit("convert", source, "-o", tmp_path / "out", "--json"))["changes"]
    assert not change["codes_kept"] and change["error"] > 0.01


def test_mistakes_name_their_fix(anybit, gptq, tiny_llama, quantized_llama, tmp_path):
    out = tmp_path / "out"
    for arguments, fix in [
        (["convert", tiny_llama, "-o", out], "anybit quantize"),
        (["convert", quantized_llama, "-o", out], "--to"),
        (["convert", gptq, "-o", out, "--to", "onnx"], "compressed-tensors"),
        (["convert", gptq, "-o", out, "--dtype", "fp8"], "bfloat16"),
        (["convert", gptq, "-o", quantized_llama], "--force"),
        (["convert", gptq, "-o", gptq, "--force"], "another folder"),
        (["run", gptq, "Hi", "--effort", "best"], "already quantized, by gptq"),
    ]:
        assert fix in anybit(*arguments, fails=True)
    assert not out.exists()


def test_gguf_without_its_package_names_the_extra(anybit, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS, {})
    for name in [each for each in sys.modules if "gguf" in each.split(".")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'anybit[gguf]'" in anybit("inspect", path, fails=True)
