"""From a GGUF file's settings of the rotary embedding to Transformers' `rope_parameters`."""

import math
from typing import Any

from anybit.conversion.importers.gguf.blocks import read_values
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.source import unsupported

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# `scale_linear` is llama.cpp's older name for the factor.
_FACTOR = ("scaling.factor", "scale_linear")
_KEYS = (
    *("freq_base", *_FACTOR, "dimension_count", "scaling.type", "scaling.attn_factor"),
    *("scaling.original_context_length", "scaling.finetuned", "scaling.yarn_truncate"),
    *("scaling.yarn_beta_fast", "scaling.yarn_beta_slow", "scaling.yarn_attn_factor"),
)
# The axes of an image's positions, which are all alike in text.
_AXES = ("dimension_sections", "mrope_section", "mrope_interleaved")
_OWN_KEYS = {
    **dict.fromkeys(("gemma3", "olmo2"), ("freq_base_swa",)),
    "gemma4": ("freq_base_swa", "dimension_count_swa"),
    "mistral3": ("scaling.yarn_log_multiplier",),
    **dict.fromkeys(("qwen35", "qwen35moe"), _AXES),
}
_PARTIAL = ("phi3", "qwen3next", "qwen35", "qwen35moe")
# Known only at the values at which they change nothing.
_NEUTRAL = {
    "scaling.alpha": (0,),
    "scaling.mscale": (1,),
    "scaling.yarn_log_multiplier": (0,),
    "scaling.yarn_ext_factor": (-1, 1),
}


def read_rope(h: Header, head_dim: int, context: int) -> dict[str, Any]:
    _check_keys(h, name := h.architecture)
    usual = 1e6 if name in ("gemma3", "gemma4") else 1e4
    rope: dict[str, Any] = {"rope_theta": h.number(f"{name}.rope.freq_base", usual)}
    columns = h.count(f"{name}.rope.dimension_count", head_dim, most=head_dim)
    if name in _PARTIAL:
        rope["partial_rotary_factor"] = columns / head_dim
    elif columns != head_dim:
        known = f"those of {', '.join(_PARTIAL)}"
        raise unsupported(f"a GGUF {name} that rotates part of each head", known)
    if sections := h.items(f"{name}.rope.dimension_sections", int, [])[:3]:
        rope |= {"mrope_section": sections, "mrope_interleaved": True}
    scaling, factor_key = f"{name}.rope.scaling", _stated(h, name, _FACTOR)
    if name == "gemma4":
        return rope | _proportional(h, head_dim, factor_key)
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


def read_sliding_rope(h: Header, usual_base: float) -> dict[str, Any]:
    """Of layers with a window, which are never scaled."""
    base = h.number(f"{h.architecture}.rope.freq_base_swa", usual_base)
    return {"rope_type": "default", "rope_theta": base}


def _proportional(h: Header, head_dim: int, factor_key: str) -> dict[str, Any]:
    """Gemma 4 leaves its slowest pairs unrotated, which the file states by huge divisors."""
    if "rope_freqs.weight" not in h.tensors:
        raise h.damaged("it lacks rope_freqs.weight")
    divisors = _factors(h, "rope_freqs.weight", head_dim // 2)
    rotated = divisors.count(1)
    if any(each < 1e20 for each in divisors[rotated:]) or h.values.get(factor_key, 0) not in (0, 1):
        raise unsupported("a GGUF gemma4 whose rope is scaled", "its proportional rope")
    return {"rope_type": "proportional", "partial_rotary_factor": 2 * rotated / head_dim}


def _check_keys(h: Header, name: str) -> None:
    """One that is passed over would put every token at the wrong angle."""
    known, prefix = _KEYS + _OWN_KEYS.get(name, ()), f"{name}.rope."
    for key, value in h.values.items():
        own = key.removeprefix(prefix)
        if key.startswith(prefix) and own not in known and value not in _NEUTRAL.get(own, ()):
            raise unsupported(f"a GGUF model with {key[:80]}", "linear, yarn and tables of factors")


def _stated(h: Header, name: str, spellings: tuple[str, ...]) -> str:
    keys = [f"{name}.rope.{each}" for each in spellings]
    return next((each for each in keys if each in h.values), keys[0])


def _yarn(h: Header, scaling: str, factor: float, gain: float) -> dict[str, Any]:
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    # Older files do not say, and gpt-oss is the one model that does not truncate.
    yarn["truncate"] = h.get(f"{scaling}.yarn_truncate", bool, h.architecture != "gpt-oss")
    for theirs in ("beta_fast", "beta_slow", "attn_factor"):
        if (key := f"{scaling}.yarn_{theirs}") in h.values:
            yarn[theirs.replace("attn", "attention")] = h.number(key)
    step = 0.1 * math.log(max(factor, 1))
    if h.values.get(key := f"{scaling}.yarn_log_multiplier"):  # Transformers' mscale_all_dim
        yarn.setdefault("attention_factor", (1 + step) / (1 + step * h.number(key)))
    if gain != 1:
        yarn["attention_factor"] = gain * yarn.get("attention_factor", 1 + step)
    return yarn


def _factors(h: Header, name: str, count: int) -> list[float]:
    place = h.tensors[name]
    if place.shape != (count,):
        raise h.damaged(f"{name} does not hold {count} numbers")
    values = read_values(place.kind, place.read())[0]
    if not (values.isfinite() & (values > 0)).all():
        raise h.damaged(f"{name} holds a factor that is not positive")
    return values.tolist()
