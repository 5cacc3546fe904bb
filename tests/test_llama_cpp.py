"""GGUF files that llama.cpp itself wrote, against what llama.cpp computes from them.

`.ci/slow llama_cpp` puts its programs, and its convert_hf_to_gguf.py, on the PATH.
"""

import json
import math
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
from every_model import save_small_model
from gguf_families import FAMILIES, IDS, as_floats, native_error
from llama_programs import add_drafting_layer, convert_all, llama, program
from oracle import engine_logits, relative_error
from safetensors.torch import load_file, save_file

from anybit import Engine, EngineConfig, SamplingParams
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.importers.gguf.tokenizer import Vocabulary
from anybit.engine.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
WINDOW, WINDOWS = 128, 4


@pytest.fixture(scope="module")
def floats(hub, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    converter = [sys.executable, program("convert_hf_to_gguf.py")]
    subprocess.run([*converter, hub(NAME), "--outtype", "f16", "--outfile", path], check=True)
    return path


def token_ids(path):
    listed = llama("llama-tokenize", "-m", path, "-f", TEXT, "--ids", "--log-disable").stdout
    return json.loads(listed)


def perplexity(path, ids):
    """As llama-perplexity has it: over the second half of each window."""
    engine, losses = Engine.from_pretrained(path, EngineConfig(activations="float")), []
    for window in torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW):
        logits = engine_logits(engine, window.tolist(), [])[WINDOW // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, window[WINDOW // 2 + 1 :]))
    return math.exp(sum(losses) / WINDOWS)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS", "Q3_K_M"])
def test_a_quantized_file_has_llama_cpps_perplexity(floats, kind, tmp_path):
    llama("llama-quantize", floats, path := tmp_path / "model.gguf", kind)
    done = llama("llama-perplexity", "-m", path, "-f", TEXT, "-c", WINDOW, "--chunks", WINDOWS)
    theirs = float(re.search(r"PPL = ([0-9.]+)", done.stdout + done.stderr)[1])
    # llama.cpp rounds activations to 8 bits.
    assert perplexity(path, token_ids(path)) == pytest.approx(theirs, rel=0.02)


def test_a_split_file_reads_text_and_chats_as_the_original_does(floats, hub, tmp_path):
    llama("llama-gguf-split", "--split-max-tensors", 150, floats, tmp_path / "part")
    imported = Engine.from_pretrained(tmp_path / "part-00001-of-00002.gguf")
    assert imported.tokenizer.encode(TEXT.read_text("utf-8"))[:1000] == token_ids(floats)[:1000]
    chat, params = [{"role": "user", "content": "What is 12 + 30?"}], SamplingParams(temperature=0)
    (ours,) = imported.generate(chat, params)
    assert ours.finish_reason == "stop"
    assert ours.text == Engine.from_pretrained(hub(NAME)).generate(chat, params)[0].text


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.4],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 9.0, 16.0],
}
MODELS = FAMILIES | {
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    ),
    "gpt-oss-mxfp4": FAMILIES["gpt-oss"],
    "qwen35moe-fused": FAMILIES["qwen35moe"],
    # Wide enough for the K types.
    "qwen3next-wide": ("qwen3_next", FAMILIES["qwen3next"][1] | {"hidden_size": 256}),
    "qwen35-wide": ("qwen3_5_text", FAMILIES["qwen35"][1] | {"linear_num_value_heads": 8}),
}


def pack_in_mxfp4(folder, model):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, draw = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [each for each in tensors if each.endswith("_proj")]:
        count, cols, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (count, rows, cols // 32, 16), generator=draw).byte()
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=draw).byte()
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, folder / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """Each one's model, and its file in float32."""
    root, found = tmp_path_factory.mktemp("families"), {}
    for name, (kind, settings) in MODELS.items():
        model = save_small_model(kind, root / name, **settings)
        model.set_attn_implementation("eager")
        if name.startswith("qwen"):
            add_drafting_layer(root / name, model)
        if name.endswith("mxfp4"):
            pack_in_mxfp4(root / name, model)
        found[name] = model, root / f"{name}.gguf"
    convert_all(root / each for each in MODELS)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_the_originals_logits(families, name, tmp_path):
    (model, path), ids = families[name], torch.tensor([IDS])
    ours = as_floats(path, tmp_path / "float")(ids, use_cache=False).logits
    theirs = model(ids, use_cache=False).logits[..., : ours.shape[-1]]
    assert relative_error(ours, theirs) < 1e-4
    assert native_error(path, model, max_seq_len=64) < 0.01


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35-wide", "Q4_K_M --tensor-type ssm_out=q4_k"),
        ("qwen35-wide", "Q4_0 --tensor-type ssm_out=q6_k"),
        ("qwen3next-wide", "Q4_K_M --tensor-type attn_qkv=q5_k"),
        ("qwen3next-wide", "IQ4_NL --tensor-type attn_qkv=q6_k"),
        *((each, "Q5_0") for each in ("qwen35moe-fused", "gemma4", "gemma4-moe", "gpt-oss")),
    ],
)
def test_each_family_runs_as_llama_cpp_quantized_it(families, name, options, tmp_path):
    """Against the values that llama.cpp reads back from the file."""
    (kind, *options), path, back = options.split(), tmp_path / "a.gguf", tmp_path / "back.gguf"
    llama("llama-quantize", *options, families[name][1], path, kind, 1)
    llama("llama-quantize", "--allow-requantize", path, back, "F32", 1)
    model, ours = as_floats(back, tmp_path / "back"), as_floats(path, tmp_path / "float")
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    assert native_error(path, model) < 0.03


@pytest.mark.parametrize("name", ["qwen35", "gemma-4"])
def test_a_vocabulary_gives_llama_cpps_ids(name, tmp_path):
    """llama.cpp's source has them, with texts and their ids."""
    stem = Path(program("convert_hf_to_gguf.py")).resolve().parent / f"models/ggml-vocab-{name}"
    Vocabulary(Header(Path(f"{stem}.gguf"))).write(tmp_path)
    texts = Path(f"{stem}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines, tokenizer = Path(f"{stem}.gguf.out").read_text().splitlines(), Tokenizer(tmp_path)
    start = tokenizer.encode("")
    assert len(texts) >= len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        ids = [int(each) for each in line.split()]
        assert tokenizer.decode(ids) == text
        # Qwen's own tokenizer composes accents first, which llama.cpp does not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text) == start + ids
