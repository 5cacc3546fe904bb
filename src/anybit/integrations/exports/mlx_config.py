"""config.json as mlx-lm reads it.

Its models take Transformers' older names, have defaults of their own, and pass over what they do
not know. So every setting is spelt out, and one that would be ignored is refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from anybit.errors import InputError

Settings = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SCALED = ("default", "linear", "dynamic", "llama3", "yarn")
_SILU = {"hidden_act": "silu"}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "attn_logit_softcapping": None,
}
_QWEN3 = _SILU | {"attention_bias": False}
_QWEN2_MOE = _SILU | {
    "qkv_bias": True,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "tie_word_embeddings": False,
}
# A path of the user's, and code for mlx-lm to run.
_DROPPED = ("_name_or_path", "model_file", "quantization_config", "torch_dtype")


@dataclass(frozen=True)
class _Family:
    spell: Callable[[Any], Settings]  # what mlx-lm needs besides Transformers' own settings
    assumed: Mapping[str, Any] = field(default_factory=lambda: _SILU)
    ropes: tuple[str, ...] = _SCALED
    wrapper: str | None = None  # the only type under which mlx-lm knows it


def mlx_config(config: Any) -> Settings:
    """From Transformers' config. Of a model that sees, only the language model is described."""
    text = config.get_text_config()
    kind, is_wrapped = config.model_type, text is not config
    if text.model_type not in (_WRAPPERS.get(kind, ()) if is_wrapped else _FAMILIES):
        name = f"{kind!r} around {text.model_type!r}" if kind in _WRAPPERS else repr(kind)
        raise InputError(
            f"--to mlx does not cover the model_type {name}. It covers "
            f"{', '.join(sorted({*_FAMILIES, *_WRAPPERS}))}. For another, use mlx_lm.convert."
        )
    family, settings = _FAMILIES[text.model_type], _cleaned(text)
    for key, value in family.assumed.items():
        if key in settings and settings[key] != value and (settings[key] or value):
            raise _ignored(key, settings[key])
    ropes = text.rope_parameters
    for rope in [ropes] if "rope_type" in ropes else ropes.values():
        _check_rope(rope, family.ropes)
    settings |= family.spell(text)
    if not is_wrapped and not family.wrapper:
        return settings
    outer = _cleaned(config) if is_wrapped else {"model_type": family.wrapper}
    outer = {key: each for key, each in outer.items() if key not in config.sub_configs}
    return outer | {"vocab_size": text.vocab_size, "text_config": settings}


def _cleaned(config: Any) -> Settings:
    return {key: each for key, each in config.to_dict().items() if key not in _DROPPED}


def _ignored(
    key: str, value: object, advice: str = "Use --to gguf, or run it with anybit."
) -> InputError:
    return InputError(
        f"mlx-lm would not follow this model's {key} of {value!r}, and so give wrong results. "
        + advice
    )


def _check_rope(rope: Settings, known: tuple[str, ...]) -> None:
    if rope["rope_type"] not in known:
        raise _ignored("rope_type", rope["rope_type"])
    if rope["rope_type"] == "yarn":
        for key, usual in {"attention_factor": None, "truncate": True}.items():
            if rope.get(key, usual) != usual:
                raise _ignored(key, rope[key])
        # Transformers heeds these only together, and mlx-lm each by itself.
        if bool(rope.get("mscale_all_dim")) != bool(rope.get("mscale")):
            raise _ignored("mscale", rope.get("mscale"))


def _rope(rope: Settings) -> Settings:
    scaling = {key: each for key, each in rope.items() if key != "rope_theta" and each is not None}
    is_scaled = rope["rope_type"] != "default"
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling if is_scaled else None}


def _layer_types(text: Any) -> list[str]:
    """A window that the context never fills counts as none."""
    window = getattr(text, "sliding_window", None)
    if not window or window >= text.max_position_embeddings or text.model_type == "llama":
        return [_FULL] * int(text.num_hidden_layers)
    return list(getattr(text, "layer_types", None) or [_SLIDING] * text.num_hidden_layers)


def _window_refusal(text: Any) -> InputError:
    advice = "If prompts and replies will stay within it, set it to null in config.json."
    return _ignored("sliding_window", text.sliding_window, advice)


def _period(text: Any, other: str) -> int:
    """mlx-lm knows only a full layer after each run of others."""
    types = list(text.layer_types)
    period = types.index(_FULL) + 1 if _FULL in types else 0
    if not period or types != [other if (at + 1) % period else _FULL for at in range(len(types))]:
        raise _ignored("layer_types", types)
    return period


def _llama(text: Any) -> Settings:
    if _FULL not in (types := _layer_types(text)):
        raise _window_refusal(text)
    kind = "mistral" if text.model_type == "ministral" else text.model_type
    has_types = _SLIDING in types or hasattr(text, "layer_types")
    return (
        _rope(text.rope_parameters)
        | {"model_type": kind}
        | ({"layer_types": types} if has_types else {})
    )


def _unwindowed(text: Any) -> Settings:
    if _SLIDING in _layer_types(text):
        raise _window_refusal(text)
    return _rope(text.rope_parameters)


def _even_heads(text: Any) -> Settings:
    size = text.hidden_size // text.num_attention_heads
    if (getattr(text, "head_dim", None) or size) != size:
        raise _ignored("head_dim", text.head_dim)
    return _unwindowed(text)


def _qwen3_moe(text: Any) -> Settings:
    size = getattr(text, "head_dim", text.hidden_size // text.num_attention_heads)
    return _unwindowed(text) | {"num_experts": text.num_experts, "head_dim": size}


def _qwen3_5(text: Any) -> Settings:
    return {"full_attention_interval": _period(text, "linear_attention")}


def _gemma3(text: Any) -> Settings:
    local = text.rope_parameters[_SLIDING]
    _check_rope(local, ("default",))
    pattern = {"sliding_window_pattern": _period(text, _SLIDING)}
    return (
        _rope(text.rope_parameters[_FULL]) | pattern | {"rope_local_base_freq": local["rope_theta"]}
    )


def _gemma4(text: Any) -> Settings:
    if text.use_bidirectional_attention == "all":
        raise _ignored("use_bidirectional_attention", "all")
    full = text.per_layer_config[_FULL]
    return {
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.num_key_value_heads,
    }


_GEMMA3 = _GEMMA | {"final_logit_softcapping": None, "use_bidirectional_attention": False}
_FAMILIES: Mapping[str, _Family] = MappingProxyType(
    {
        **dict.fromkeys(
            ("llama", "mistral", "ministral", "ministral3", "smollm3"), _Family(_llama)
        ),
        "mixtral": _Family(_even_heads, ropes=("default",)),
        "qwen2": _Family(_even_heads),
        "qwen2_moe": _Family(_even_heads, _QWEN2_MOE, ("default",)),
        "qwen3": _Family(_unwindowed, _QWEN3),
        "qwen3_moe": _Family(_qwen3_moe, _QWEN3, ("default",)),
        "qwen3_5_text": _Family(_qwen3_5, wrapper="qwen3_5"),
        "qwen3_5_moe_text": _Family(
            _qwen3_5, _SILU | {"norm_topk_prob": True}, wrapper="qwen3_5_moe"
        ),
        "gemma3_text": _Family(_gemma3, _GEMMA3),
        "gemma4_text": _Family(_gemma4, _GEMMA, (*_SCALED, "proportional")),
    }
)
# The language models that each may hold.
_WRAPPERS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "mistral3": ("mistral", "ministral3"),
        **{kind: (f"{kind}_text",) for kind in ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")},
    }
)
