"""A small random model of each architecture, and the engine's distance from Transformers on it."""

import copy
import shutil
import warnings

import torch
import transformers as tf
from oracle import engine_logits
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


def random_model(name, layers=None):
    kind, settings = MODELS[name]
    settings = settings | ({"num_hidden_layers": layers} if layers else {})
    # Only eager attention applies Gemma's soft cap.
    model = tf.AutoModelForCausalLM.from_config(
        tf.AutoConfig.for_model(kind, **settings), attn_implementation="eager"
    )
    for parameter in model.parameters():  # so that biases and norms matter
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() > 1 else 0.2)
    return model.eval()


def random_adapter(model, folder, vocabulary=None, save_embedding_layers=False, **settings):
    """Saves one, and returns PEFT's model with it. `model` is left as it was."""
    import peft

    settings = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "r": 5} | settings
    config = peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **settings)
    model = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore"):  # about tied heads and saved embeddings
        if vocabulary:  # rows that are not saved can only be the mean again
            model.resize_token_embeddings(vocabulary, mean_resizing=not save_embedding_layers)
        adapted = peft.get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * 0.1
        adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.eval()


def error_of(folder, model, ids=IDS, steps=(130, 1, 1, 5, 150), adapter=None, **settings):
    """At the worst position. With experts, a few are excused: rounding can flip a near tie."""
    config = EngineConfig(adapters={"it": adapter} if adapter else {}, route="native", **settings)
    ours = engine_logits(Engine.from_pretrained(folder, config), ids, steps, len(config.adapters))
    theirs = model(torch.tensor([ids])).logits[0].detach()
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    return errors.quantile(0.97 if hasattr(model.config, "num_experts_per_tok") else 1).item()


def with_quantized_experts(name, folder, layers=None):
    """Returns a checkpoint's folder, and Transformers' model of the same values in float."""
    random_model(name, layers).save_pretrained(folder / "float")
    stored, state = load_file(folder / "float/model.safetensors"), {}
    for key, weight in stored.items():
        quantized = anybit.quantize_tensor(weight) if ".experts." in key else None
        state |= {key: weight} if quantized is None else quantized._state(key)
        weight.copy_(weight if quantized is None else quantized.dequantize())
    assert any(key.endswith("_spec") for key in state)
    for kind, tensors in (("packed", state), ("plain", stored)):
        save_file(tensors, shutil.copytree(folder / "float", folder / kind) / "model.safetensors")
    return folder / "packed", tf.AutoModelForCausalLM.from_pretrained(folder / "plain")
