"""Each architecture's logits at every position, past its sliding window and past a segment."""

import json
import shutil

import pytest
import torch
import transformers as tf
from oracle import engine_logits, relative_error
from safetensors.torch import load_file, save_file

import anybit
from anybit import Engine, EngineConfig

IDS = torch.randint(101, (300,), generator=torch.Generator().manual_seed(0)).tolist()
BASE = {
    "vocab_size": 101, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
SLIDING = {"sliding_window": 37}
GEMMA = BASE | SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 20}
GPT2 = {
    "vocab_size": 101,
    "n_embd": 72,
    "n_head": 4,
    "n_layer": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "mlp_only_layers": [1],
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 256}
MODELS = {
    "llama": ("llama", BASE | {"tie_word_embeddings": True}),
    "llama-biases": (
        "llama",
        BASE | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "llama-one-kv-head": (
        "llama",
        BASE | {"num_attention_heads": 9, "num_key_value_heads": 1, "hidden_act": "relu"},
    ),
    "llama-linear": ("llama", BASE | rope("linear", factor=3.0)),
    "llama-3": (
        "llama",
        BASE | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "llama-yarn": ("llama", BASE | rope("yarn", factor=4.0, **ORIGINAL)),
    "llama-yarn-tuned": (
        "llama",
        BASE
        | rope(
            "yarn",
            factor=4.0,
            beta_fast=8.0,
            truncate=False,
            mscale=2.0,
            mscale_all_dim=1.0,
            **ORIGINAL,
        ),
    ),
    "mistral": ("mistral", BASE | SLIDING),
    "qwen2": ("qwen2", BASE | SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", BASE | {"head_dim": 128}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", BASE | SLIDING),
    "phi3-longrope": (
        "phi3",
        BASE
        | {"hidden_size": 64, "original_max_position_embeddings": 512}
        | rope(
            "longrope",
            partial_rotary_factor=0.5,
            short_factor=[1.0, 1.5, 2.0, 3.0],
            long_factor=[9.0] * 4,
        ),
    ),
    "gpt2": ("gpt2", GPT2),
    "gpt2-scaled": (
        "gpt2",
        GPT2 | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "mixtral": ("mixtral", BASE | SLIDING | {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", BASE | MOE),
    "qwen3-moe-normalized": (
        "qwen3_moe",
        BASE | MOE | SLIDING | {"norm_topk_prob": True, "use_sliding_window": True},
    ),
}


def random_model(name):
    kind, settings = MODELS[name]
    # Only eager attention applies Gemma's soft cap.
    model = tf.AutoModelForCausalLM.from_config(
        tf.AutoConfig.for_model(kind, **settings), attn_implementation="eager"
    )
    for parameter in model.parameters():  # so that biases and norms matter
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() > 1 else 0.2)
    return model.eval()


def error_of(folder, model, **settings):
    """At the worst position. With experts, a few are excused: rounding can flip a near tie."""
    ours = engine_logits(
        Engine.from_pretrained(folder, EngineConfig(**settings)), IDS, [130, 1, 1, 5, 150]
    )
    theirs = model(torch.tensor([IDS])).logits[0].detach()
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    return errors.quantile(0.97 if hasattr(model.config, "num_experts_per_tok") else 1).item()


@pytest.mark.parametrize("name", MODELS)
def test_float_and_quantized_checkpoints_match_transformers(name, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path / "float")
    assert error_of(tmp_path / "float", model) < 0.005
    anybit.quantize(model, anybit.QuantConfig(activations="float", offsets=True)).save_pretrained(
        tmp_path / "any4"
    )
    assert error_of(tmp_path / "any4", model) < 0.005


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "mixtral"])
@pytest.mark.parametrize("settings", [{}, {"activations": "float"}, {"kv_cache_dtype": "int8"}])
def test_logits_are_the_same_bits_however_the_tokens_are_cut(name, settings, tmp_path):
    config = anybit.QuantConfig(
        overrides={"*.0.*": "int5", "*.1.*": "nf4"}, embedding_format="int8"
    )
    anybit.quantize(random_model(name), config).save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, EngineConfig(**settings))
    whole = engine_logits(engine, IDS, [])
    assert torch.equal(engine_logits(engine, IDS, [1] * 299), whole)
    assert torch.equal(engine_logits(engine, IDS, [3, 7, 13, 230, 9]), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_checkpoints_and_fused_experts(dtype, tmp_path):
    model = random_model("mixtral").to(dtype)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert (
        error_of(tmp_path, tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"))
        < 0.005
    )


def test_int8_activations_and_cache_stay_close(tmp_path):
    model = anybit.quantize(
        random_model("llama"), anybit.QuantConfig(activations="float", overrides={"k_proj": "int8"})
    )
    model.save_pretrained(tmp_path)
    exact = error_of(tmp_path, model)
    assert 2 * exact < error_of(tmp_path, model, activations="int8") < 0.1
    assert 2 * exact < error_of(tmp_path, model, kv_cache_dtype="int8") < 0.06


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_checkpoints_match_transformers(hub, name):
    ids = tf.AutoTokenizer.from_pretrained(hub(name)).encode(
        "The quick brown fox jumps over the lazy dog. " * 4
    )
    theirs = tf.AutoModelForCausalLM.from_pretrained(hub(name), dtype="float32")(
        torch.tensor([ids])
    ).logits[0]
    ours = engine_logits(Engine.from_pretrained(hub(name)), ids, [20, 1])
    assert relative_error(ours.log_softmax(-1), theirs.log_softmax(-1)) < 0.002


def edited(folder, name, changes):
    random_model(name).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: each for key, each in config.items() if each != "gone"})
    )
    return folder


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("llama", {"rope_theta": 300.0, "rope_scaling": {"type": "yarn", "factor": 2.0}}),
        (
            "gemma3",
            {
                "rope_theta": 300.0,
                "rope_local_base_freq": 50.0,
                "layer_types": "gone",
                "sliding_window_pattern": 3,
            },
        ),
        ("gemma2", {"layer_types": "gone", "tie_word_embeddings": "gone"}),
        ("qwen2", {"layer_types": "gone"}),
    ],
)
def test_older_configs_mean_what_they_do_to_transformers(name, older, tmp_path):
    folder = edited(tmp_path, name, older | {"rope_parameters": "gone"})
    assert (
        error_of(
            folder, tf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        )
        < 0.005
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (rope("dynamic", factor=2.0), "rope_type = 'dynamic'"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* 1,024"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"intermediate_size": 96}, "gate_proj.weight' has shape"),
        ({"num_hidden_layers": 4}, "layers.3.* is missing"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(anybit.AnybitError, match=message):
        Engine.from_pretrained(edited(tmp_path, "llama", changes))


def test_queries_that_see_nothing_of_a_segment(tmp_path):
    engine = Engine.from_pretrained(edited(tmp_path, "gemma2", {"sliding_window": 5}))
    whole = engine_logits(engine, IDS, [])
    assert all(torch.equal(engine_logits(engine, IDS, [first]), whole) for first in range(1, 25))


def test_yarn_extends_the_context(tmp_path):
    folder = edited(
        tmp_path, "qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=1024)
    )
    assert Engine.from_pretrained(folder).config.max_seq_len == 4096


def test_quantized_experts(tmp_path):
    random_model("qwen3-moe").save_pretrained(tmp_path / "float")
    stored, state = load_file(tmp_path / "float/model.safetensors"), {}
    for key, weight in stored.items():
        quantized = anybit.quantize_tensor(weight) if ".experts." in key else None
        state |= {key: weight} if quantized is None else quantized._state(key)
        weight.copy_(weight if quantized is None else quantized.dequantize())
    assert any(key.endswith("_spec") for key in state)
    for name, tensors in (("packed", state), ("plain", stored)):
        save_file(
            tensors, shutil.copytree(tmp_path / "float", tmp_path / name) / "model.safetensors"
        )
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert error_of(tmp_path / "packed", model, activations="float") < 0.005
    assert error_of(tmp_path / "packed", model, activations="int8") < 0.1
