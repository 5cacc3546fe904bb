"""From a GGUF file's settings to config.json."""

from collections.abc import Callable, Mapping
from typing import Any

from anybit.conversion.importers.gguf.architectures import Architecture
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.importers.gguf.rope import read_rope, read_sliding_rope
from anybit.conversion.source import unsupported
from anybit.models.settings import MAX_LAYERS

Config = dict[str, Any]

# Whole numbers, from llama.cpp's names to Transformers'.
_SIZES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "context_length": "max_position_embeddings",
}
_MLP = {"feed_forward_length": "intermediate_size"}
_MIXTRAL = _MLP | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA_RULE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GEMMA4 = {"attention.key_length": "global_head_dim", "attention.key_length_swa": "head_dim"}
GEMMA4_EXPERTS = _QWEN_EXPERTS | {"expert_used_count": "top_k_experts"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
# Its first files leave them out.
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def read_config(h: Header, architecture: Architecture) -> Config:
    """But for the tokens' ids."""
    name, config = h.architecture, _counts(h, _SIZES)
    if "token_embd.weight" not in h.tensors:
        raise h.damaged("it lacks token_embd.weight")
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    head_dim = h.count(f"{name}.attention.key_length", config["hidden_size"] // heads)
    has_bf16 = any(each.kind.name == "BF16" for each in h.tensors.values())
    config |= {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_name],
        "dtype": "bfloat16" if has_bf16 or architecture.overflows_fp16 else "float16",
        "vocab_size": h.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in h.tensors,
        "num_hidden_layers": _layer_count(h),
        "head_dim": head_dim,
        "rms_norm_eps": h.number(f"{name}.attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(h, head_dim, context),
    }
    if name != "gemma4":
        config["num_key_value_heads"] = h.count(f"{name}.attention.head_count_kv", heads)
    if name not in ("qwen2", "qwen2moe") and any(
        each.endswith(("attn_q.bias", "attn_qkv.bias")) for each in h.tensors
    ):
        config["attention_bias"] = True
    if "blk.0.ffn_down.bias" in h.tensors:
        config["mlp_bias"] = True
    counts, own = _FAMILIES.get(architecture.model_type, (_MLP, None))
    config |= _counts(h, counts)
    return config | (own(h, config) if own else {})


def count_names(model_type: str) -> dict[str, str]:
    """A type's whole numbers, from llama.cpp's names to Transformers'."""
    return {**_SIZES, **_FAMILIES.get(model_type, (_MLP, None))[0]}


def _counts(h: Header, names: Mapping[str, str]) -> Config:
    return {ours: h.count(f"{h.architecture}.{theirs}") for theirs, ours in names.items()}


def _layer_count(h: Header) -> int:
    """Without the last ones, which only draft tokens."""
    blocks = h.count(f"{h.architecture}.block_count", most=MAX_LAYERS)
    drafting = h.get(key := f"{h.architecture}.nextn_predict_layers", int, 0)
    if not 0 <= drafting < blocks:
        raise h.damaged(f"{key} is {drafting}")
    if drafting and not any(each.startswith("blk.0.") for each in h.tensors):
        raise unsupported("a GGUF file of only the layers that draft tokens (MTP)", "whole models")
    return blocks - drafting


def _pattern(h: Header, own: str, layers: int, period: int) -> list[bool]:
    """A flag for each layer, or a period whose last layer alone is unflagged."""
    if isinstance(h.values.get(key := f"{h.architecture}.{own}"), list):
        return h.for_each_layer(key, bool, layers)
    period = h.count(key, period)
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _layer_types(h: Header, config: Config, period: int) -> list[str]:
    slides = _pattern(h, "attention.sliding_window_pattern", config["num_hidden_layers"], period)
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _two_ropes(h: Header, config: Config, usual_base: float) -> Config:
    full, sliding = config["rope_parameters"], read_sliding_rope(h, usual_base)
    return {"full_attention": full, "sliding_attention": sliding}


def _cap(h: Header, own: str, usual: float | None = None) -> float | None:
    key = f"{h.architecture}.{own}"
    return h.number(key, usual) if h.values.get(key, usual) else None


def _gemma(h: Header, config: Config) -> Config:
    name = h.architecture
    is_gemma2 = name == "gemma2"
    # Gemma 2's first files left it out.
    window = h.get(f"{name}.attention.sliding_window", int, 4096 * is_gemma2)
    period, layers_of_27b = (2, 46) if is_gemma2 else (6, 62)
    own: Config = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(h, config, period if window else 1),
        # The file does not say, and llama.cpp too goes by the model's depth.
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if config["num_hidden_layers"] == layers_of_27b
        else config["head_dim"],
        **{cap: _cap(h, cap, usual if is_gemma2 else None) for cap, usual in _GEMMA2_CAPS.items()},
    }
    return own if is_gemma2 else own | {"rope_parameters": _two_ropes(h, config, 1e4)}


def _gemma4(h: Header, config: Config) -> Config:
    layers, kinds = config["num_hidden_layers"], _layer_types(h, config, 6)
    shared = h.get("gemma4.attention.shared_kv_layers", int, 0)
    if kinds[-1] != "full_attention" or not 0 <= shared < layers:
        raise unsupported("a GGUF gemma4 with this order of layers", "those that Transformers has")
    if h.count(key := "gemma4.rope.dimension_count_swa", config["head_dim"]) != config["head_dim"]:
        raise unsupported(f"a GGUF model whose {key} is part of a head", "those with a whole one")
    first_full = kinds.index("full_attention")
    keys_are_values = not any(
        f"blk.{first_full}.{each}.weight" in h.tensors for each in ("attn_v", "attn_qkv")
    )
    heads, full_heads = _two_counts(
        h, "attention.head_count_kv", [keys_are_values and k == "full_attention" for k in kinds]
    )
    width, shared_width = _two_counts(
        h, "feed_forward_length", [layer >= layers - shared for layer in range(layers)]
    )
    if shared_width not in (width, 2 * width):
        raise unsupported("a GGUF gemma4 with these feed_forward_lengths", "one, or its double")
    own: Config = {
        "layer_types": kinds,
        "rope_parameters": _two_ropes(h, config, 1e4),
        "final_logit_softcapping": _cap(h, "final_logit_softcapping"),
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": keys_are_values,
        "num_key_value_heads": heads,
        "num_global_key_value_heads": full_heads,
        "intermediate_size": width,
        "use_double_wide_mlp": shared_width != width,
        "hidden_size_per_layer_input": 0,
    }
    if table := h.tensors.get("per_layer_token_embd.weight"):
        own["hidden_size_per_layer_input"] = h.count("gemma4.embedding_length_per_layer_input")
        own["vocab_size_per_layer_input"] = table.shape[0]
    if h.get("gemma4.expert_count", int, 0):
        own |= _counts(h, GEMMA4_EXPERTS) | {"enable_moe_block": True}
    return own


def _two_counts(h: Header, own: str, flags: list[bool]) -> tuple[int, int]:
    """Of the layers without a flag, and of those with one."""
    if not isinstance(h.values.get(key := f"{h.architecture}.{own}"), list):
        return h.count(key), h.count(key)
    values = h.for_each_layer(key, int, len(flags))
    counts = dict(zip(flags, values, strict=True))
    if [counts[each] for each in flags] != values or min(values) < 1:
        raise unsupported(f"a GGUF model whose {key} varies so", "one value for each kind of layer")
    return counts.get(False, values[0]), counts.get(True, values[0])


def _hybrid(h: Header, config: Config) -> Config:
    name, heads = h.architecture, config["linear_num_value_heads"]
    width = h.count(f"{name}.ssm.inner_size")
    if width % heads or heads % config["linear_num_key_heads"]:
        raise h.damaged(f"{name}.ssm.time_step_rank is {heads}")
    return {
        "linear_value_head_dim": width // heads,
        # Converters have stated this in three ways, or not at all.
        "layer_types": [
            "linear_attention" if f"blk.{layer}.ssm_out.weight" in h.tensors else "full_attention"
            for layer in range(config["num_hidden_layers"])
        ],
    }


def _olmo3(h: Header, config: Config) -> Config:
    ropes = _two_ropes(h, config, config["rope_parameters"]["rope_theta"])
    return {"layer_types": _layer_types(h, config, 4), "rope_parameters": ropes}


def _smollm3(h: Header, config: Config) -> Config:
    rotates = _pattern(h, "attention.rope_pattern", config["num_hidden_layers"], 4)
    return {"no_rope_layers": [int(each) for each in rotates]}


def _ministral3(h: Header, config: Config) -> Config:
    scaling = {
        "llama_4_scaling_beta": h.number("mistral3.attention.temperature_scale"),
        "original_max_position_embeddings": h.count(
            "mistral3.rope.scaling.original_context_length"
        ),
    }
    return {"rope_parameters": config["rope_parameters"] | scaling}


def _phi3(h: Header, config: Config) -> Config:
    return {
        "original_max_position_embeddings": h.count(
            "phi3.rope.scaling.original_context_length", config["max_position_embeddings"]
        ),
        "sliding_window": h.get("phi3.attention.sliding_window", int, 0) or None,
    }


# By Transformers' type: its whole numbers, and what reads the rest. The others have only `_MLP`.
_FAMILIES: dict[str, tuple[Mapping[str, str], Callable[[Header, Config], Config] | None]] = {
    "mixtral": (_MIXTRAL, None),
    "ministral3": (_MLP, _ministral3),
    "smollm3": (_MLP, _smollm3),
    "qwen2_moe": (_MLP | _QWEN_EXPERTS | _SHARED_EXPERT, None),
    "qwen3_moe": (_MLP | _QWEN_EXPERTS, lambda h, config: {"norm_topk_prob": True}),
    "qwen3_next": (_DELTA_RULE | _QWEN_EXPERTS | _SHARED_EXPERT, _hybrid),
    "qwen3_5_text": (_DELTA_RULE | _MLP, _hybrid),
    "qwen3_5_moe_text": (_DELTA_RULE | _QWEN_EXPERTS | _SHARED_EXPERT, _hybrid),
    "gemma2": (_MLP, _gemma),
    "gemma3_text": (_MLP, _gemma),
    "gemma4_text": (_GEMMA4 | _WINDOW, _gemma4),
    "gpt_oss": (_MIXTRAL | _WINDOW, lambda h, config: {"layer_types": _layer_types(h, config, 2)}),
    "olmo3": (_MLP | _WINDOW, _olmo3),
    "phi3": (_MLP, _phi3),
}
