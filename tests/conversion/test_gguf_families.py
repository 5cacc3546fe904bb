"""Files of the newer families, written here as llama.cpp's converter and Ollama's write them.

tests/test_llama_cpp.py puts the same models through the real converter.
"""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from every_model import small_model
from foreign import GGUF_SETTINGS, as_llama_cpp_writes, imported, write_gguf
from gguf import GGMLQuantizationType as Type
from gguf_families import FAMILIES, FLOATS, IDS, native_error, random_blocks, written
from oracle import relative_error

import anybit
from anybit.conversion.convert import convert
from anybit.engine.text.tokenizer import Tokenizer

DELTA = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 192,
    "rope.dimension_count": 4,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
SHARED = EXPERTS | {"expert_shared_feed_forward_length": 64}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 16,
}
WINDOW = {"attention.sliding_window": 20}
PATTERN = WINDOW | {"attention.sliding_window_pattern": [True, False] * 2}
GEMMA4 = PATTERN | {"attention.key_length": 32, "attention.key_length_swa": 16}
SETTINGS = {
    "qwen35": DELTA | {"block_count": 3, "nextn_predict_layers": 1},
    "qwen35moe": DELTA | SHARED | {"rope.dimension_sections": [1, 1, 0, 0]},
    "qwen3next": DELTA | SHARED,
    "gemma4": GEMMA4
    | {
        "attention.shared_kv_layers": 2,
        "feed_forward_length": [96, 96, 192, 192],
        "embedding_length_per_layer_input": 32,
        "final_logit_softcapping": 5.0,
    },
    "gemma4-moe": GEMMA4 | EXPERTS | {"attention.head_count_kv": [2, 1] * 2},
    "gpt-oss": EXPERTS | WINDOW | YARN | {"rope.freq_base": 150.0},
    "smollm3": {"rope.freq_base": 2e6},
    "olmo2": PATTERN | YARN | {"rope.freq_base": 500.0, "rope.scaling.yarn_attn_factor": 1.2},
    "mistral3": YARN
    | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.5},
}
# What the converter renames before it asks the package's table.
RENAMED = {
    r"dt_bias$": "dt_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}


def tiled(tensor, first=0):
    """Six value heads, from [key head, its three] to [three, key head]."""
    heads = tensor[first:].unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)
    return torch.cat([tensor[:first], heads])


def converted(architecture, key, tensor):
    """The tensors that llama.cpp's converter makes of one."""
    if architecture.startswith("qwen"):
        if key.endswith("norm.weight") and "linear_attn" not in key:
            tensor = tensor + 1
        tensor = -tensor.exp() if key.endswith("A_log") else tensor.squeeze()
    if architecture.startswith("qwen35") and re.search(r"linear_attn\.(?!norm)", key):
        first = 128 if "qkv" in key or "conv" in key else 0
        tensor = tiled(tensor.T).T if "out_proj" in key else tiled(tensor, first)
    if architecture in ("smollm3", "mistral3") and re.search(r"[qk]_proj", key):
        tensor = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    if "qkvz" in key:
        q, k, v, z = (
            each.flatten(0, 1) for each in tensor.view(2, 256, -1).split([32, 32, 96, 96], 1)
        )
        return {key.replace("qkvz", "qkv"): torch.cat([q, k, v]), key.replace("qkvz", "z"): z}
    if architecture == "gpt-oss" and ".experts." in key:
        tensor = tensor.transpose(1, -1)
        if "gate_up" in key:
            return {
                key.replace("gate_up", each): tensor[:, at::2]
                for at, each in enumerate(("gate", "up"))
            }
    return {key: tensor}


def as_converted(name):
    """The model, and its file's architecture, settings and tensors."""
    (kind, settings), architecture = FAMILIES[name], name.removesuffix("-moe")
    model, tensors = small_model(kind, **settings), {}
    model.set_attn_implementation("eager")
    known = "qwen35moe" if name == "qwen3next" else architecture  # whose qkv and z are named so
    [known] = [key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == known]
    names = gguf.get_tensor_name_map(known, 4)
    for whole in model.state_dict().items():
        for key, tensor in converted(architecture, *whole).items():
            for pattern, new in RENAMED.items():
                key = re.sub(pattern, new, key)
            own = names.get_name(key, (".weight", ".bias", ".scale"))
            own = "blk.0.ssm_ba.weight" if "in_proj_ba" in key else own
            tensors[own] = tensor.contiguous().numpy()
    if model.config.tie_word_embeddings:
        del tensors["output.weight"]
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1] * 4 + [1e30] * 12, np.float32)
        tensors.setdefault("blk.3.attn_k_norm.weight", np.ones(32, np.float32))
    if name == "qwen35":
        tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
    values = {
        "block_count": model.config.num_hidden_layers,
        "context_length": 512,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
    }
    return model, architecture, values | SETTINGS[name], tensors


def write(folder, architecture, values, tensors):
    values = GGUF_SETTINGS | {f"{{}}.{key}": value for key, value in values.items()}
    return write_gguf(folder / "a.gguf", architecture, values, tensors)


def assert_imports_as(path, model):
    convert(str(path), path.parent / "out", dtype="float32")
    again, report = tf.AutoModelForCausalLM.from_pretrained(
        path.parent / "out", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    ours, theirs = (each(torch.tensor([IDS]), use_cache=False).logits for each in (again, model))
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_of_floats_becomes_the_original(tmp_path, name):
    model, *file = as_converted(name)
    assert_imports_as(write(tmp_path, *file), model)


def test_olmo_without_a_window_is_olmo_2(tmp_path):
    model = small_model("olmo2")
    values, tensors = as_llama_cpp_writes(model, tmp_path / "float", "olmo2")
    assert_imports_as(write_gguf(tmp_path / "a.gguf", "olmo2", values, tensors), model)


def test_fused_and_quantized_tensors_run_natively(tmp_path):
    model, architecture, values, tensors = as_converted("qwen35")
    for fused, parts in {
        "blk.0.attn_qkv_gate": ("blk.0.attn_qkv", "blk.0.attn_gate"),
        "blk.0.ssm_beta_alpha": ("blk.0.ssm_beta", "blk.0.ssm_alpha"),
        "blk.1.attn_qkv": ("blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"),
        "blk.0.ssm_out": ("blk.0.ssm_out",),
    }.items():
        whole = np.concatenate([tensors.pop(f"{each}.weight") for each in parts])
        tensors[f"{fused}.weight"] = gguf.quantize(whole, Type.Q8_0), Type.Q8_0
    assert native_error(write(tmp_path, architecture, values, tensors), model) < 0.03


@pytest.mark.parametrize(
    ("name", "architecture", "respelled", "more"),
    [
        ("qwen35moe", "qwen35moe", {"ssm_dt.bias": "ssm_dt"}, {"attention.head_count_kv": [0, 2]}),
        ("gemma4-moe", "gemma4", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
        (
            "gpt-oss",
            "gptoss",
            {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"},
            {"rope.scaling.type": None},
        ),
        ("olmo2", "olmo3", {"yarn_attn_factor": "attn_factor"}, {}),
        (
            "mistral3",
            "mistral3",
            {
                "yarn_log_multiplier": "mscale_all_dim",
                "attention.temperature_scale": "rope.scaling_beta",
            },
            {"rope.scaling.beta_fast": 32.0, "rope.scaling.mscale": 1.0},
        ),
    ],
)
def test_ollamas_spelling_gives_the_same_model(tmp_path, name, architecture, respelled, more):
    model, _, values, tensors = as_converted(name)
    tensors |= dict.fromkeys(("v.blk.0.ln1.weight", "mtp.norm.weight"), np.ones(4, np.float32))
    for old, new in respelled.items():
        values, tensors = (
            {key.replace(old, new): value for key, value in each.items()}
            for each in (values, tensors)
        )
    values = {key: value for key, value in (values | more).items() if value is not None}
    assert_imports_as(write(tmp_path, architecture, values, tensors), model)


def test_ollamas_gemma3_gets_what_it_leaves_out(tmp_path):
    values = {key: value for key, value in GGUF_SETTINGS.items() if "epsilon" not in key}
    values |= {"{}.context_length": 2**17, "tokenizer.ggml.model": "llama"}
    values["tokenizer.ggml.tokens"] = list("abcdefghi")
    tensors = FLOATS | {"mm.soft_emb_norm.weight": np.ones(4, np.float32)}
    imported(write_gguf(tmp_path / "a.gguf", "gemma3", values, tensors))
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_parameters"]["full_attention"]["factor"] == 8
    assert len(tf.AutoTokenizer.from_pretrained(tmp_path / "out")) == config["vocab_size"] == 8


def decoded(tensors):
    return [torch.from_numpy(gguf.dequantize(*each)) for each in tensors.values()]


@pytest.mark.parametrize(
    ("kinds", "target", "error"),
    [
        (("Q4_0", "Q4_0"), "int4", 0),
        (("Q5_0", "Q4_0"), "int5", 0),
        (("Q8_0", "IQ4_NL"), "int8", 0),
        (("Q4_0", "MXFP4"), "int5", 2**-11),
        (("Q5_K", "Q4_K"), "int5+offsets", 2**-11),
        (("Q6_K", "Q4_0"), "int8", 0.01),
    ],
)
def test_a_matrix_whose_parts_differ_in_type_keeps_their_values(tmp_path, kinds, target, error):
    tensors = {
        f"blk.0.{name}.weight": (random_blocks(Type[kind], rows, 256), Type[kind])
        for name, kind, rows in zip(("attn_qkv", "attn_gate"), kinds, (320, 192), strict=True)
    }
    report, values = imported(write(tmp_path, "qwen3next", DELTA | SHARED, FLOATS | tensors))
    key = "model.layers.0.linear_attn.in_proj_qkvz.weight"
    ours = torch.cat(list(converted("qwen3next", key, values[key]).values()))
    assert relative_error(ours, torch.cat(decoded(tensors))) <= error
    [change] = report.changes
    assert (change.target, change.codes_kept) == (target, error < 0.001)


@pytest.mark.parametrize(
    ("kind", "width", "error"), [("Q4_0", 16, 0), ("Q4_K", 128, 2**-11), ("Q6_K", 128, 0.01)]
)
def test_value_heads_columns_move_with_their_scales(tmp_path, kind, width, error):
    tensors = {"blk.0.ssm_out.weight": (random_blocks(Type[kind], 8, 6 * width), Type[kind])}
    settings = DELTA | {"ssm.inner_size": 6 * width}
    _, values = imported(write(tmp_path, "qwen35", settings, FLOATS | tensors))
    ours = tiled(values["model.layers.0.linear_attn.out_proj.weight"].T).T
    assert relative_error(ours, *decoded(tensors)) <= error


@pytest.mark.parametrize(
    ("name", "values", "tensors", "message"),
    [
        ("qwen35", {"prism.hadamard.version": 1}, {}, "Hadamard"),
        ("qwen35", {"ssm.time_step_rank": 5}, {}, "time_step_rank"),
        ("qwen35", {"ssm.state_size": 16}, {}, "does not fit its heads"),
        ("qwen35", {}, {"blk.0.ssm_a": np.zeros(6, np.float32)}, "A_log"),
        ("qwen35", {}, {"blk.3.attn_norm.weight": np.ones(64, np.float32)}, "blk.3"),
        ("qwen35", {}, {"blk.0.ssm_beta_alpha.weight": np.ones((12, 64), "f4")}, "ssm_beta_alpha"),
        ("qwen3next", {}, {"blk.0.attn_gate.weight": None}, "lacks .*attn_gate"),
        ("gemma4", {"feed_forward_length": [96, 64, 192, 192]}, {}, "feed_forward_length"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, {}, "each layer"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "rope is scaled"),
        ("gpt-oss", {}, {"blk.0.ffn_gate_up_exps.weight": np.ones((4, 2, 64), "f4")}, "gate_up"),
        ("gpt-oss", {"expert_count": 5}, {}, "would have shape"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, name, values, tensors, message):
    _, architecture, own_values, own_tensors = as_converted(name)
    tensors = {key: each for key, each in (own_tensors | tensors).items() if each is not None}
    with pytest.raises(anybit.AnybitError, match=message):
        imported(write(tmp_path, architecture, own_values | values, tensors))


def test_a_file_of_only_drafting_layers_is_refused(tmp_path):
    with pytest.raises(anybit.AnybitError, match="MTP"):
        imported(write(tmp_path, "qwen35", SETTINGS["qwen35"], FLOATS))


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|endoftext|>", "<|end|>", "<|call|>", "<|return|>"], {0, 2, 3}),
        (["<|endoftext|>", "<|end|>", "<|call|>"], {0, 1}),
        (["<eos>", "<|turn>", "<turn|>", "<|tool_response>"], {0, 2, 3}),
    ],
)
def test_a_reply_ends_where_its_family_ends_it(tmp_path, tokens, ends):
    values = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    assert set(written(tmp_path, "generation_config.json", **values)["eos_token_id"]) == ends


def test_gemma4_merges_as_listed_and_its_markers_are_special(tmp_path):
    tokens = ["<bos>", "<|channel>", "▁", "a", "b", "▁a", "ab", "<0x21>"]
    values = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 4, 1, 1, 1, 1, 1, 6],
        "tokenizer.ggml.merges": ["a b", "▁ a"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.suppress_tokens": [4],
    }
    assert written(tmp_path, "generation_config.json", **values)["suppress_tokens"] == [4]
    tokenizer = Tokenizer(tmp_path / "out")
    assert tokenizer.encode("a ab!<|channel>") == [0, 3, 2, 6, 7, 1]
    assert "<|channel>" in tokenizer.special_tokens


def test_qwen35_keeps_a_letters_marks_in_its_word(tmp_path):
    values = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": ["x", "Ì", "ģ", "xÌ"],
        "tokenizer.ggml.merges": ["x Ì"],
    }
    written(tmp_path, "config.json", **values)
    assert Tokenizer(tmp_path / "out").encode("x\u0301") == [3, 2]
