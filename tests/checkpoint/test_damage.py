"""Each damaged checkpoint is refused by name, by every reader."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from anybit import AnybitError, Engine
from anybit.checkpoint.summary import summarize
from anybit.integrations.transformers.models import load_model

KEY = "model.layers.1.mlp.up_proj.weight"

readers = pytest.mark.parametrize(
    "read", [AutoModelForCausalLM.from_pretrained, summarize, load_model, Engine.from_pretrained]
)


def edit_tensors(folder, edit):
    state = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    edit(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def text(value):
    return torch.tensor(list(value), dtype=torch.uint8)


@readers
@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("", lambda t: t[:-1].clone(), "has shape"),
        ("", lambda t: t.float(), "has dtype"),
        ("", None, "is missing"),
        ("_scales", lambda t: t.T.contiguous(), "has shape"),
        ("_scales", None, "is missing"),
        ("_table", lambda t: t.fill_(64), "leaves the range"),
        ("_row_scales", lambda t: t.fill_(torch.nan), "holds nan"),
        ("_spec", None, "is missing"),
        ("_spec", lambda t: text(b"[" * 1000), "cannot be read"),
        (
            "_spec",
            lambda t: text(bytes(t.tolist()).replace(b"any4", b"any9")),
            "cannot .* known formats",
        ),
    ],
)
def test_a_damaged_tensor(quantized_llama, read, suffix, change, message):
    key = KEY + suffix
    edit_tensors(
        quantized_llama, lambda s: s.update({key: change(s[key])}) if change else s.pop(key)
    )
    with pytest.raises(AnybitError, match=f"'{key}' {message}"):
        read(quantized_llama)


@readers
def test_a_lost_layer(quantized_llama, read):
    edit_tensors(quantized_llama, lambda s: [s.pop(key) for key in list(s) if key.startswith(KEY)])
    with pytest.raises(AnybitError, match=r"counts 15 .* hold 14"):
        read(quantized_llama)


@readers
@pytest.mark.parametrize("keep", [0, 100, -1])
def test_a_truncated_file(quantized_llama, read, keep):
    path = quantized_llama / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(AnybitError, match=r"model\.safetensors is truncated"):
        read(quantized_llama)


@readers
@pytest.mark.parametrize(
    ("version", "message"), [(3, "format_version 3.* Upgrade"), ("1", "format_version")]
)
def test_an_unknown_version(quantized_llama, read, version, message):
    edit_config(quantized_llama, lambda c: c["quantization_config"].update(format_version=version))
    with pytest.raises(AnybitError, match=message):
        read(quantized_llama)


def test_weights_of_another_model(quantized_llama):
    edit_config(quantized_llama, lambda c: c.update(intermediate_size=128))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(quantized_llama)
    with pytest.raises(AnybitError, match=r"does not match its config\.json: .*down_proj"):
        load_model(quantized_llama)


def test_commands_do_not_fill_a_lost_norm(quantized_llama):
    edit_tensors(quantized_llama, lambda s: s.pop("model.norm.weight"))
    with pytest.raises(AnybitError, match=r"model\.norm\.weight is missing"):
        load_model(quantized_llama)


def test_commands_never_unpickle(quantized_llama):
    (quantized_llama / "model.safetensors").rename(quantized_llama / "pytorch_model.bin")
    with pytest.raises(AnybitError, match="never unpickles"):
        load_model(quantized_llama)


def test_an_index_cannot_point_outside_its_folder(quantized_llama):
    (quantized_llama / "model.safetensors").rename(quantized_llama.parent / "outside.safetensors")
    index = {"weight_map": {KEY: "../outside.safetensors"}}
    (quantized_llama / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(AnybitError, match="its own folder"):
        summarize(quantized_llama)


@readers
def test_a_nan_in_a_float_tensor(quantized_llama, read):
    edit_tensors(quantized_llama, lambda s: s["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(AnybitError, match=r"model\.norm\.weight'? holds NaN"):
        read(quantized_llama)
