"""From a GGUF file's settings of the rotary embedding to Transformers' `rope_parameters`."""

import math
from typing import Any

from anybit.conversion.importers.gguf.blocks import read_values
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.source import unsupported

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# `scale_linear` is llama.cpp's older name for the factor. `global` and `local` are Ollama's.
_BASE, _FACTOR = ("freq_base", "global.freq_base"), ("scaling.factor", "scale_linear")
_SLIDING_BASE = ("freq_base_swa", "local.freq_base")
_KEYS = (
    *(*_BASE, *_FACTOR, "dimension_count", "scaling.type", "scaling.attn_factor"),
    *("scaling.original_context_length", "scaling.finetuned", "scaling.yarn_truncate"),
    *("scaling.yarn_beta_fast", "scaling.yarn_beta_slow", "scaling.yarn_attn_factor"),
)
# Known only at the values at which they change nothing.
_NEUTRAL = {
    "scaling.alpha": (0,),
    "scaling.yarn_log_multiplier": (0,),
    "scaling.yarn_ext_factor": (-1, 1),
}


def read_rope(h: Header, name: str, head_dim: int, context: int) -> dict[str, Any]:
    _check_keys(h, name)
    usual = 1e6 if name == "gemma3" else 1e4
    rope: dict[str, Any] = {"rope_theta": h.number(_stated(h, name, _BASE), usual)}
    columns = h.count(f"{name}.rope.dimension_count", head_dim, most=head_dim)
    if columns != head_dim:
        if name != "phi3":
            raise unsupported(f"a GGUF {name} that rotates part of each head", "that of phi3")
        rope["partial_rotary_factor"] = columns / head_dim
    scaling, factor_key = f"{name}.rope.scaling", _stated(h, name, _FACTOR)
    original = h.count(f"{scaling}.original_context_length", context)
    gain = h.number(f"{scaling}.attn_factor", 1.0)
    if factors := [_factors(h, each, columns // 2) for each in ROPE_TENSORS if each in h.tensors]:
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE's form.
        return rope | {
            "rope_type": "longrope",
            "short_factor": factors[0],
            "long_factor": factors[-1],
            "factor": context / original,
            "attention_factor": gain,
            "original_max_position_embeddings": original,
        }
    kind = h.get(f"{scaling}.type", str, "linear")
    factor = h.number(factor_key) if h.values.get(factor_key) else 1.0
    if kind == "yarn":
        return (
            rope | _yarn(h, scaling, factor, gain) | {"original_max_position_embeddings": original}
        )
    if kind not in ("none", "linear"):
        raise unsupported(f"GGUF's rope scaling {kind!r}", "linear, yarn and tables of factors")
    if gain != 1:
        raise unsupported(
            f"{scaling}.attn_factor with {kind} scaling", "yarn and tables of factors"
        )
    if kind == "none" or factor == 1:
        return rope | {"rope_type": "default"}
    return rope | {"rope_type": "linear", "factor": factor}


def read_sliding_rope(h: Header) -> dict[str, Any]:
    """Of Gemma 3's layers with a window, which are never scaled."""
    return {
        "rope_type": "default",
        "rope_theta": h.number(_stated(h, "gemma3", _SLIDING_BASE), 1e4),
    }


def _check_keys(h: Header, name: str) -> None:
    """One that is passed over would put every token at the wrong angle."""
    known, prefix = _KEYS + _SLIDING_BASE * (name == "gemma3"), f"{name}.rope."
    for key, value in h.values.items():
        own = key.removeprefix(prefix)
        if key.startswith(prefix) and own not in known and value not in _NEUTRAL.get(own, ()):
            raise unsupported(f"a GGUF model with {key[:80]}", "linear, yarn and tables of factors")


def _stated(h: Header, name: str, spellings: tuple[str, ...]) -> str:
    keys = [f"{name}.rope.{each}" for each in spellings]
    return next((each for each in keys if each in h.values), keys[0])


def _yarn(h: Header, scaling: str, factor: float, gain: float) -> dict[str, Any]:
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    yarn["truncate"] = h.get(f"{scaling}.yarn_truncate", bool, True)
    for theirs in ("beta_fast", "beta_slow", "attn_factor"):
        if (key := f"{scaling}.yarn_{theirs}") in h.values:
            yarn[theirs.replace("attn", "attention")] = h.number(key)
    if gain != 1:
        usual = 1 + 0.1 * math.log(max(factor, 1))
        yarn["attention_factor"] = gain * yarn.get("attention_factor", usual)
    return yarn


def _factors(h: Header, name: str, count: int) -> list[float]:
    place = h.tensors[name]
    if place.shape != (count,):
        raise h.damaged(f"{name} does not hold {count} numbers")
    values = read_values(place.kind, place.read())[0]
    if not (values.isfinite() & (values > 0)).all():
        raise h.damaged(f"{name} holds a factor that is not positive")
    return values.tolist()
