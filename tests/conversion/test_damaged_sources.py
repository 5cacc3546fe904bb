"""Whatever is wrong with a source, the result is a sound checkpoint or an error of ours."""

import json
import random
import shutil

import gguf
import numpy as np
import pytest
import torch
from foreign import (
    GGUF_SETTINGS,
    bitsandbytes_layer,
    compressed,
    gptq_entry,
    gptq_layer,
    write_folder,
    write_gguf,
)

import anybit
from anybit.checkpoint.summary import summarize
from anybit.conversion.convert import convert

ODD_VALUES = [None, True, -1, 0, 3, 7, 2**40, 1.5, 1e999, "", "x", [], [0, 0], {}, {"a": 1}]
DTYPES = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bool]


def sound_source(name):
    weight = torch.randn(32, 64)
    if name == "gptq":
        return gptq_layer("layer", weight)[0], gptq_entry(dynamic=None, meta={})
    if name == "awq":
        shapes = {"layer.qweight": (64, 4), "layer.qzeros": (2, 4)}
        tensors = {key: torch.randint(2**31, shape).int() for key, shape in shapes.items()}
        entry = {"quant_method": "awq", "bits": 4, "group_size": 32}
        return tensors | {"layer.scales": torch.rand(2, 32)}, entry
    if name == "bitsandbytes":
        tensors, _ = bitsandbytes_layer(weight, compress_statistics=True)
        int8 = {"other.weight": weight.to(torch.int8), "other.SCB": torch.rand(32)}
        int8["other.weight_format"] = torch.tensor(0, dtype=torch.uint8)
        return tensors | int8, {"quant_method": name}
    if name == "mxfp4":
        blocks = torch.randint(256, (2, 8, 2, 16), dtype=torch.uint8)
        tensors = {"blocks": blocks, "scales": torch.full((2, 8, 2), 120, dtype=torch.uint8)}
        return {f"experts.down_proj_{k}": v for k, v in tensors.items()}, {"quant_method": name}
    if name == "fp8":
        return compressed(weight, "float-quantized", type="float", strategy="channel")[:2]
    return compressed(weight, "pack-quantized", num_bits=4, group_size=32, symmetric=False)[:2]


def spoiled_json(value, draw):
    if not isinstance(value, dict) or not value:
        return draw.choice(ODD_VALUES)
    key = draw.choice(list(value))
    if draw.random() < 0.2:
        return {name: each for name, each in value.items() if name != key}
    return value | {key: spoiled_json(value[key] if draw.random() < 0.8 else None, draw)}


def spoiled_tensor(key, tensor, draw):
    if "quant_state" in key and draw.random() < 0.7:
        state = spoiled_json(json.loads(bytes(tensor.tolist())), draw)
        return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    noise = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8)
    flat = tensor.flatten()
    return draw.choice(
        [
            noise.view(tensor.dtype).view(tensor.shape),
            torch.zeros_like(tensor),
            tensor.to(draw.choice(DTYPES)),
            torch.atleast_1d(tensor)[1:],
            torch.atleast_1d(tensor)[..., 1:],
            *(tensor[None], flat, flat[:0], flat[0]),
        ]
    ).clone()


def is_refused(source, output, to="anybit"):
    try:
        convert(str(source), output, to)
    except anybit.AnybitError:
        assert not output.exists()
        return True
    summarize(output)
    shutil.rmtree(output)
    return False


@pytest.mark.parametrize("name", ["gptq", "awq", "bitsandbytes", "mxfp4", "fp8", "packed"])
def test_a_damaged_folder(tmp_path, name):
    (tensors, entry), draw, refusals = sound_source(name), random.Random(0), 0
    assert not is_refused(write_folder(tmp_path / "sound", tensors, entry), tmp_path / "out")
    for key in tensors.keys() - {"layer.g_idx", "other.weight_format"}:
        others = {name: each for name, each in tensors.items() if name != key}
        assert is_refused(write_folder(tmp_path / key, others, entry), tmp_path / "out"), key
    for trial in range(150):
        key = draw.choice(sorted(tensors))
        if trial % 3:
            spoiled = tensors | {key: spoiled_tensor(key, tensors[key], draw)}, entry
        else:
            spoiled = tensors, spoiled_json(entry, draw)
        source = write_folder(tmp_path / str(trial), *spoiled)
        refusals += is_refused(source, tmp_path / "out", "anybit" if trial % 5 else "float")
    assert refusals > 50


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama"])
def test_a_damaged_gguf_file(tmp_path, tokenizer):
    kind, draw, refusals = gguf.GGMLQuantizationType.Q4_1, random.Random(0), 0
    weight = torch.randn(64, 64).numpy()
    values = GGUF_SETTINGS | {
        "tokenizer.ggml.model": tokenizer,
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": ["<s>", "a", "b", "ab"],
        "tokenizer.ggml.token_type": [3, 1, 1, 1],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
    }
    tensors = {
        "token_embd.weight": weight[:4].astype(np.float16),
        "output_norm.weight": weight[0],
        "rope_freqs.weight": np.ones(8, np.float32),
        "blk.0.attn_q.weight": (gguf.quantize(weight, kind), kind),
    }
    path = write_gguf(tmp_path / "a.gguf", "llama", values, tensors)
    sound, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    assert not is_refused(path, tmp_path / "out")
    for length in draw.sample(range(len(sound)), 30):
        path.write_bytes(sound[:length])
        assert is_refused(path, tmp_path / "out")
    for trial in range(500):
        spoiled = bytearray(sound)
        at = draw.randrange(header if trial % 10 else len(sound))
        spoiled[at] = draw.choice([0, 1, 2, 8, 9, 127, 255, draw.randrange(256)])
        path.write_bytes(spoiled)
        refusals += is_refused(path, tmp_path / "out")
    assert refusals > 200
