"""A small random model of every causal type in Transformers.

Each type's default config is shrunk by the names of its settings. It keeps one layer of each kind,
and its windows are short enough for a prompt of 50 tokens to pass them.
"""

import dataclasses
import re
import zlib

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LAYERS, WINDOW, CONTEXT = 320, 4, 20, 512
TEXT_IDS = range(8, 257)  # which no config takes for a special token

_DEPTH = r"(n|num)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|num_blocks"
# The most that each setting may be. The first match counts.
_CEILINGS = {
    r".*vocab_size.*|encoder_hash_byte_group_vocab": VOCABULARY,
    _DEPTH: LAYERS,
    r"depth|\w+_num_hidden_layers|num_global_layers|num_layers_per_stack": 2,
    r"max_(position_embeddings|seq_len|target_positions)|n_(positions|ctx)|context_length": CONTEXT,
    r"original_max_position_embeddings": CONTEXT // 2,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size": WINDOW,
    r"local_attention(_window_len)?|floor_scale|log_scaling_n_floor": WINDOW,
    r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|linear_num_key_heads": 2,
    r"index(er)?_n_heads": 16,  # with few, the indexer's scores tie at zero
    r"mamba_(n|num)_heads|.*_heads_per_ngram": 8,
    r"(\w+_)?(heads|n_head)|num_query_groups": 4,
    r"qk_rope_head_dim|rotary_dim|.*state_size|mamba_d_state|(time_step|mamba_dt)_rank": 8,
    r"qk_head_dim": 24,
    r".*head_?dim|.*d_head|dim_head|kv_channels|attention_head_size|query_pre_attn_scalar": 16,
    r".*chunk_size|.*chunk_length|index_topk|indexer_budget|hidden_size_per_layer_input": 16,
    r".*_rank|hc_lowrank|router_hidden_size|block_multiple_of": 32,
    r"(moe_|shared_|expert_).*(intermediate|hidden)_size": 48,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|dim_ff|dff|d_inner|mlp_dim": 96,
    r"feed_forward_size": 96,
    r"mamba_d_ssm": 128,
    r".*hidden_size.*|d_model|n_embd|emb_dim|.*embedding_(size|dim)|.*embed(_proj)?_dim": 64,
    r"lru_width|vision_output_dim|projector_\w+_dim|adapter_\w+_(dim|size)": 64,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|num_kv_shared_layers": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"n_groups?|num_expert_group|o_groups|max_window_layers": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
}
# What the names do not tell: settings that depend on each other, or have no usable default.
_HYBRID = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
_GEMMA4 = {"global_head_dim": 32, "layer_types": _SLIDING, "num_kv_shared_layers": 2}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS,
    "doge": {"keep_window_size": CONTEXT},  # past it, repeated tokens tie for a place
    "dory": {
        "initializer_range": 1.0,  # by which it divides its scales, and so their noise
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "num_hidden_layers": 4,
        "layer_types": None,
    },
    "dots1": _EXPERTS,
    "dots3_note_text": {
        **{f"swa_{key}_lora_rank": 32 for key in ("q", "kv")},
        **{f"swa_num_{key}_heads": 4 for key in ("attention", "key_value")},
        **{f"swa_{key}_head_dim": 16 for key in ("qk_nope", "v")},
        "swa_head_dim": 24,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"layer_types": _SLIDING},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        **dict.fromkeys(("layer_types", "index_layers", "kv_source_layers", "mlp_only_layers")),
        "num_hidden_layers": 5,
        "index_num_heads": 2,
        "index_num_local_tokens": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "moshi": {"sliding_window": CONTEXT},  # as released; Transformers' mask ignores it
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": {"nemo_conv_channels": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "qwen4_moe_text": {"indexer_n_heads": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
}


def small_config(kind, **settings):
    """`settings` replace ours. For a model of several parts, give a dict for a part's config."""
    return _shrunk(tf.CONFIG_MAPPING[kind], settings)


def small_model(kind, **settings):
    """In float32 and the same at each call, with weights so random that a wrong operation shows."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(kind.encode()))
        model = tf.AutoModelForCausalLM.from_config(
            small_config(kind, **settings), dtype=torch.float32
        )
        for each in model.parameters():
            if each.is_floating_point():
                each.data += torch.randn_like(each) * (0.1 if each.dim() > 1 else 0.2)
        for name, each in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                each += torch.randn_like(each) * 0.1
    return model.eval()


def save_small_model(kind, folder, **settings):
    """With a tokenizer of bytes, whose end token is 0, and a chat template. Returns the model."""
    model = small_model(kind, **settings)
    model.generation_config = tf.GenerationConfig(eos_token_id=0)
    model.save_pretrained(folder)
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return model


def _shrunk(kind, settings, default=None):
    settings = _OVERRIDES.get(kind.model_type, {}) | settings
    default = default or kind()
    values = default.to_dict()
    names = {each.name for each in dataclasses.fields(kind)} | set(kind.attribute_map.values())
    kept = _kept_layers(values)
    special = iter(range(VOCABULARY - 1, 0, -1))
    small = {}
    for key, value in values.items():
        part = getattr(default, key, None) if key in kind.sub_configs else None
        if isinstance(part, tf.PreTrainedConfig):
            small[key] = _shrunk(type(part), settings.pop(key, {}), part)
        elif key not in names:
            continue
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            is_small = isinstance(value, int) and value < TEXT_IDS.start
            small[key] = value if is_small else next(special)
        elif type(value) is int:
            small[key] = _lowered(key, value)
        elif _is_per_layer(values, value):
            small[key] = [_lowered(key.removesuffix("_per_layer"), value[each]) for each in kept]
        elif key == "rope_parameters":
            small[key] = _lowered(key, value)
        elif key == "is_decoder":
            small[key] = True
        elif value is not None and key != "per_layer_config":
            small[key] = getattr(default, key)
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "encoder_layers" in small:
        small["encoder_layers"] = small["decoder_layers"]
    return kind(**small | settings)


def _lowered(key, value):
    if isinstance(value, dict):
        return {name: _lowered(name, each) for name, each in value.items()}
    most = next((most for name, most in _CEILINGS.items() if re.fullmatch(name, key)), None)
    return min(value, most) if most and type(value) is int else value


def _is_per_layer(values, value):
    depths = [each for key, each in values.items() if re.fullmatch(_DEPTH, key)]
    return isinstance(value, list | tuple) and len(value) > LAYERS and len(value) in depths


def _kept_layers(values):
    """The first of each kind, and then the last ones."""
    layers = list(zip(*(each for each in values.values() if _is_per_layer(values, each))))  # noqa: B905
    firsts = [layers.index(each) for each in layers]
    return sorted(list(dict.fromkeys([*firsts, *reversed(range(len(layers)))]))[:LAYERS])
