"""From llama.cpp's names for a model's settings and tensors to Transformers'."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.importers.gguf.rope import read_rope, read_sliding_rope
from anybit.conversion.source import unsupported
from anybit.models.settings import MAX_LAYERS

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
_QK_NORMS = {f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# Its first files leave them out.
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_TENSOR_NAME = re.compile(r"(?:blk\.([0-9]{1,4})\.)?(\w+)\.(weight|bias)")


def _experts(module: str, *projections: str) -> dict[str, str]:
    """`{}` stands for the expert's number."""
    pairs = zip(("gate", "up", "down"), projections, strict=True)
    names = {f"ffn_{theirs}_exps": f"{module}.experts.{{}}.{ours}" for theirs, ours in pairs}
    return names | {"ffn_gate_inp": f"{module}.gate"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    names: Mapping[str, str] = field(default_factory=dict)  # beside those of _LAYER

    @property
    def is_gemma(self) -> bool:
        return self.model_type.startswith("gemma")

    def key_of(self, name: str, layers: int) -> str:
        match = _TENSOR_NAME.fullmatch(name)
        layer, module, kind = match.groups() if match else (None, "", "")
        names = _OUTER if layer is None else {**_LAYER, **self.names}
        if module not in names or int(layer or 0) >= layers:
            known = f"the tensors that Transformers' {self.model_type} has"
            raise unsupported(f"the GGUF tensor {name!r}", known)
        return f"{'' if layer is None else f'model.layers.{int(layer)}.'}{names[module]}.{kind}"


_ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM"),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _QK_NORMS),
    "qwen3moe": Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _QK_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", _GEMMA),
    "gemma3": Architecture("gemma3_text", "Gemma3ForCausalLM", _GEMMA | _QK_NORMS),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _PHI3),
}
_MIXTRAL = Architecture(
    "mixtral", "MixtralForCausalLM", _experts("block_sparse_moe", "w1", "w3", "w2")
)


def read_architecture(header: Header) -> tuple[Architecture, dict[str, Any]]:
    """Also returns config.json, but for the tokens' ids."""
    if (kind := header.get("general.type", str, "model")) != "model":
        raise unsupported(f"a GGUF file of type {kind!r}", "models")
    name = header.get("general.architecture", str)
    if name not in _ARCHITECTURES:
        raise unsupported(f"the GGUF architecture {name!r}", ", ".join(_ARCHITECTURES))
    if not header.get(f"{name}.attention.causal", bool, True):
        raise unsupported("a GGUF model whose attention is not causal", "language models")
    is_mixtral = name == "llama" and header.get("llama.expert_count", int, 0)
    architecture = _MIXTRAL if is_mixtral else _ARCHITECTURES[name]
    config = {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    shared = _shared_settings(header, name)
    return architecture, config | shared | _own_settings(header, name, shared)


def _shared_settings(h: Header, name: str) -> dict[str, Any]:
    if "token_embd.weight" not in h.tensors:
        raise h.damaged("it lacks token_embd.weight")
    hidden, heads = h.count(f"{name}.embedding_length"), h.count(f"{name}.attention.head_count")
    head_dim = h.count(f"{name}.attention.key_length", hidden // heads)
    context = h.count(f"{name}.context_length")
    has_bf16 = any(each.kind.name == "BF16" for each in h.tensors.values())
    return {
        # Gemma's activations overflow fp16.
        "dtype": "bfloat16" if has_bf16 or name.startswith("gemma") else "float16",
        "vocab_size": h.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in h.tensors,
        "num_hidden_layers": h.count(f"{name}.block_count", most=MAX_LAYERS),
        "hidden_size": hidden,
        "intermediate_size": h.count(f"{name}.feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": h.count(f"{name}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": h.number(f"{name}.attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": context,
        "rope_parameters": read_rope(h, name, head_dim, context),
    }


def _own_settings(h: Header, name: str, shared: Mapping[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    # Gemma 2's first files left it out.
    window = h.get(f"{name}.attention.sliding_window", int, 4096 * (name == "gemma2")) or None
    if name != "qwen2" and "blk.0.attn_q.bias" in h.tensors:
        own["attention_bias"] = True
    if "blk.0.ffn_down.bias" in h.tensors:
        own["mlp_bias"] = True
    if h.get(f"{name}.expert_count", int, 0):
        count = "num_local_experts" if name == "llama" else "num_experts"
        own[count] = h.count(f"{name}.expert_count")
        own["num_experts_per_tok"] = h.count(f"{name}.expert_used_count")
    if name == "qwen3moe":
        own["moe_intermediate_size"] = h.count(f"{name}.expert_feed_forward_length")
        own["norm_topk_prob"] = True
    if name == "phi3":
        original = f"{name}.rope.scaling.original_context_length"
        own["original_max_position_embeddings"] = h.count(
            original, shared["max_position_embeddings"]
        )
        own["sliding_window"] = window
    if name.startswith("gemma"):
        own |= _gemma_settings(h, name, shared, window)
    return own


def _gemma_settings(
    h: Header, name: str, shared: Mapping[str, Any], window: int | None
) -> dict[str, Any]:
    layers = shared["num_hidden_layers"]
    period, layers_of_27b = (2, 46) if name == "gemma2" else (6, 62)
    period = h.count(f"{name}.attention.sliding_window_pattern", period if window else 1)
    own: dict[str, Any] = {
        "sliding_window": window or shared["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(layers)
        ],
        # The file does not say, and llama.cpp too goes by the model's depth.
        "query_pre_attn_scalar": shared["hidden_size"] // shared["num_attention_heads"]
        if layers == layers_of_27b
        else shared["head_dim"],
    }
    for cap, usual in _GEMMA2_CAPS.items():
        is_capped = h.values.get(f"{name}.{cap}", name == "gemma2")
        own[cap] = h.number(f"{name}.{cap}", usual) if is_capped else None
    if name == "gemma3":
        own["rope_parameters"] = {
            "full_attention": shared["rope_parameters"],
            "sliding_attention": read_sliding_rope(h),
        }
    return own
