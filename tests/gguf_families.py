"""What the tests of GGUF share: small models whose settings make each mapping show, and files."""

import json
import string

import gguf
import numpy as np
import torch
import transformers as tf
from foreign import GGUF_SETTINGS, imported, write_gguf
from oracle import engine_logits

from anybit import Engine, EngineConfig
from anybit.conversion.convert import convert
from anybit.integrations.exports.run import open_export, quantize_for

IDS = torch.randint(8, 257, (50,), generator=torch.Generator().manual_seed(0)).tolist()

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
_DELTA = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 6,
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_SLIDING = ["sliding_attention", "full_attention"] * 2
# Transformers' type, and settings.
FAMILIES = {
    "qwen35": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True}),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3next": ("qwen3_next", _DELTA | _SHARED),
    "gemma4": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 32,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _EXPERTS
        | {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_hidden_layers": 2,
            "layer_types": _SLIDING[:2],
            "num_local_experts": 4,
            "rope_parameters": _YARN | {"rope_theta": 150.0, "truncate": False},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 1, 1, 0]}),
    "olmo2": (
        "olmo3",
        {
            "layer_types": _SLIDING,
            "rope_parameters": {
                "full_attention": _YARN | {"rope_theta": 500.0, "attention_factor": 1.2},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "mistral3": (
        "ministral3",
        {
            "rope_parameters": _YARN
            | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"rope_theta": 1e4, "original_max_position_embeddings": 32}
_TWO = {"num_hidden_layers": 2}
_HEADS = {"head_dim": 32}  # llama.cpp needs room for the sections of Qwen3.5's rope
_QWEN2 = _TWO | {"layer_types": None}
# Those that are written by name.
EXPORTED = {
    **{name: FAMILIES[name] for name in ("gemma4", "gemma4-moe", "smollm3", "mistral3")},
    "qwen35": ("qwen3_5_text", FAMILIES["qwen35"][1] | _HEADS),
    "qwen35moe": ("qwen3_5_moe_text", FAMILIES["qwen35moe"][1] | _HEADS),
    "llama": ("llama", _TWO | {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "mistral": ("mistral", _TWO | {"sliding_window": None}),
    "mixtral": ("mixtral", _TWO),
    "qwen2": ("qwen2", _QWEN2 | {"rope_parameters": _YARN | {"rope_theta": 1e4}}),
    "qwen2moe": ("qwen2_moe", _QWEN2 | _SHARED | {"tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        _QWEN2 | {"rope_parameters": _YARN | {"rope_theta": 1e4, "attention_factor": 0.8}},
    ),
    "qwen3moe": ("qwen3_moe", _TWO | _EXPERTS | {"norm_topk_prob": True}),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", {}),
}
# Rows of 256, for the K types. In Qwen3.5, each block then spans value heads that change places.
WIDE = {
    "llama": ("llama", _TWO | {"hidden_size": 256, "intermediate_size": 256}),
    "qwen35": ("qwen3_5_text", _DELTA | _HEADS | {"linear_num_value_heads": 16}),
}
BATCHES = [{"input_ids": torch.tensor([IDS])}]


def quantized(folder, path, calibration=BATCHES, **settings):
    quantize_for(str(folder), open_export("gguf", path, False, settings), calibration)
    return path


def tensor_types(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


def tensor_values(path):
    tensors = gguf.GGUFReader(path).tensors
    return {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in tensors
    }


def small_sentencepiece(kind):
    """In the structure that Transformers gives a tokenizer of that class."""
    merges = [("t", "h"), ("h", "e"), ("th", "e"), ("\u2581", "the"), ("e", "r"), ("\u2581", "o")]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_lowercase]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] + ["".join(each) for each in merges]
    named = {f"{each}_token": f"<{each}>" for each in ("pad", "eos", "bos", "unk")}
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return getattr(tf, kind)(vocab=vocabulary, merges=merges, add_bos_token=True, **named)


def as_floats(path, folder):
    convert(str(path), folder, "float", "float32")
    model, report = tf.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def native_error(path, model, **settings):
    """At the median position, since rounding can flip a near tie between experts."""
    config = EngineConfig(route="native", activations="float", **settings)
    ours = engine_logits(Engine.from_pretrained(path, config), IDS, (37, 1))
    with torch.no_grad():
        theirs = model(torch.tensor([IDS]), use_cache=False).logits[0, :, : ours.shape[1]]
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1))[25:].median().item()


FLOATS = {"token_embd.weight": np.ones((8, 64), np.float32)}


def random_blocks(kind, rows, cols):
    """The package writes few types, but any bytes are a block if its scales are sane."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * cols // block
    blocks = np.random.default_rng(0).integers(256, size=(100 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(largest > 1) & (largest < 1000)][:count].reshape(rows, -1)


def written(tmp_path, name, architecture="llama", **values):
    path = write_gguf(tmp_path / "a.gguf", architecture, GGUF_SETTINGS | values, FLOATS)
    imported(path)
    return json.loads((tmp_path / "out" / name).read_text())
