"""Ollama's own converter spells some things otherwise. This gives a header llama.cpp's spelling."""

import re

from anybit.conversion.importers.gguf.header import Header

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
# Its files hold a model's towers for images and sound, and the layers that draft tokens.
_OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")

# By Ollama's name of the architecture.
_DELTA_RULE = {"ssm_dt": "ssm_dt.bias"}
_TENSORS = {
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _DELTA_RULE),
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gptoss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
}
_YARN = {f"rope.scaling.beta_{each}": f"rope.scaling.yarn_beta_{each}" for each in ("fast", "slow")}
_SETTINGS = {
    "gemma3": _YARN
    | {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
    "mistral3": _YARN
    | {
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
    "olmo3": {"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"},
}
# Where a file leaves its pre-tokenizer unnamed.
_SPLITTINGS = {"gptoss": "gpt-4o", "mistral3": "tekken"}


def respell(h: Header) -> None:
    theirs = h.architecture
    name = h.values["general.architecture"] = _ARCHITECTURES.get(theirs, theirs)
    for key in [each for each in h.values if each.startswith(f"{theirs}.")]:
        own = key.removeprefix(f"{theirs}.")
        h.values[f"{name}.{_SETTINGS.get(theirs, {}).get(own, own)}"] = h.values.pop(key)
    leaves = _TENSORS.get(theirs, {})
    has_other_parts = any(each.startswith(_OTHER_PARTS) for each in h.tensors)
    h.tensors = {
        re.sub(r"(?<=[0-9]\.).+", lambda leaf: leaves.get(leaf[0], leaf[0]), each): place
        for each, place in h.tensors.items()
        if not each.startswith(_OTHER_PARTS)
    }
    if theirs in _SPLITTINGS and h.values.get("tokenizer.ggml.pre") in (None, "", "default"):
        h.values["tokenizer.ggml.pre"] = _SPLITTINGS[theirs]
    if leaves is _DELTA_RULE:
        _respell_hybrid(h, name)
    elif name == "gemma3":
        _complete_gemma3(h, has_other_parts)
    elif name == "gemma4" and h.values.get("tokenizer.ggml.model") == "llama":
        h.values["tokenizer.ggml.model"] = "gemma4"
    elif name == "gpt-oss":
        h.values.setdefault("gpt-oss.rope.scaling.type", "yarn")


def _respell_hybrid(h: Header, name: str) -> None:
    if isinstance(h.values.get(key := f"{name}.attention.head_count_kv"), list):
        counts = set(h.items(key, int)) - {0}  # which stands for a recurrent layer
        if len(counts) == 1:
            h.values[key] = counts.pop()


def _complete_gemma3(h: Header, has_tower: bool) -> None:
    h.values.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    # Each size that sees images stretches its context so, which the first files do not state.
    if has_tower and h.count("gemma3.context_length") >= 2**17:
        h.values.setdefault("gemma3.rope.scaling.factor", 8.0)
    if embedding := h.tensors.get("token_embd.weight"):
        for own in ("tokens", "scores", "token_type"):  # the images' tokens may have no rows
            if isinstance(values := h.values.get(f"tokenizer.ggml.{own}"), list):
                del values[embedding.shape[0] :]
