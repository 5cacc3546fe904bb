import json
import zlib

import pytest
import torch
from foreign import gptq_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from anybit import AnybitError, Engine
from anybit.checkpoint.safetensors_file import SafetensorsFile
from anybit.checkpoint.summary import summarize
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.conversion.convert import convert
from anybit.integrations.transformers.models import load_model
from anybit.store import verified

KEY = "model.layers.1.mlp.up_proj.weight_row_scales"


def export(folder):
    convert(str(folder), folder.parent / "export", "float", force=True)


READERS = [
    AutoModelForCausalLM.from_pretrained,
    load_model,
    Engine.from_pretrained,
    summarize,
    export,
]


def change_a_row_scale(folder):
    """By a factor of four, which no other check can tell from a sound one."""
    path = TensorFiles(weight_files(folder)).path(KEY)
    data = bytearray(path.read_bytes())
    data[SafetensorsFile(path).slots[KEY].start + 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("read", READERS)
def test_one_changed_byte_is_found_by_every_reader(quantized_llama, read):
    read(quantized_llama)
    change_a_row_scale(quantized_llama)
    with pytest.raises(AnybitError, match=f"'{KEY}' does not match its checksum"):
        read(quantized_llama)


@pytest.mark.parametrize("writer", ["convert", "save_pretrained"])
def test_every_writer_stores_checksums(tiny_llama, quantized_llama, tmp_path, writer):
    out = tmp_path / "out"
    if writer == "convert":
        convert(str(gptq_model(tiny_llama, tmp_path / "gptq")[0]), out)
    else:
        load_model(quantized_llama).save_pretrained(out, max_shard_size="30KB")
        assert len(weight_files(out)) > 1
    assert summarize(out).checksums
    change_a_row_scale(out)
    with pytest.raises(AnybitError, match="checksum"):
        summarize(out)


def test_checksums_are_as_the_format_says(quantized_llama):
    with safe_open(quantized_llama / "model.safetensors", "np") as file:
        listed, keys = file.metadata()["anybit_checksums"], file.keys()
        pairs = {(zlib.crc32(key.encode()), zlib.crc32(file.get_tensor(key))) for key in keys}
    found = [listed[start : start + 16] for start in range(0, len(listed), 16)]
    assert sorted(found) == sorted(f"{key:08x}{data:08x}" for key, data in pairs)


def test_only_a_first_load_reads_everything(quantized_llama, monkeypatch):
    checked, verify = [], verified.verify
    monkeypatch.setattr(verified, "verify", lambda path: checked.append(path) or verify(path))
    for read in READERS[:3]:
        read(quantized_llama)
    assert checked == [quantized_llama / "model.safetensors"]


@pytest.mark.parametrize("keeps_metadata", [False, True])
def test_a_folder_that_was_sharded_anew_opens(quantized_llama, keeps_metadata):
    path, ids = quantized_llama / "model.safetensors", torch.arange(8)[None]
    expected, state = load_model(quantized_llama)(ids).logits, load_file(path)
    metadata = SafetensorsFile(path).metadata if keeps_metadata else {"format": "pt"}
    places = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(state)}
    for name in set(places.values()):
        part = {key: state[key] for key in state if places[key] == name}
        save_file(part, quantized_llama / name, metadata)
    path.unlink()
    index = {"metadata": {}, "weight_map": places}
    (quantized_llama / "model.safetensors.index.json").write_text(json.dumps(index))
    assert load_model(quantized_llama)(ids).logits.equal(expected)
    assert summarize(quantized_llama).checksums == keeps_metadata
    Engine.from_pretrained(quantized_llama)
