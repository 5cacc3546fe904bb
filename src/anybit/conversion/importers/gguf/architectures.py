"""llama.cpp's architectures: their types in Transformers, and their tensors' names there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.source import unsupported

# From llama.cpp's names to Transformers'. A module's name serves its weight and its bias, and any
# other entry is a whole name. `{}` stands for an expert's number. Names that share a target are
# its parts.
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
_LLAMA = _LAYER | {"ffn_norm": "post_attention_layernorm"}
_POST_NORM = _LAYER | {"post_attention_norm": "post_attention_layernorm"}
_QK_NORMS = {f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"}
_POST_NORMS = _POST_NORM | {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA = _POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_PHI3 = _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_TENSOR_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,3})\.)?(.*)", re.DOTALL)
_KEY = re.compile(r"(?:model\.layers\.([0-9]+)\.)?(.*)", re.DOTALL)


def _experts(experts: str, router: str, *projections: str) -> dict[str, str]:
    ours = projections or ("gate_proj", "up_proj", "down_proj")
    pairs = zip(("gate", "up", "down"), ours, strict=True)
    names = {f"ffn_{theirs}_exps": f"{experts}.{{}}.{own}" for theirs, own in pairs}
    return names | {"ffn_gate_inp": router}


_QWEN_EXPERTS = _experts("mlp.experts", "mlp.gate")
_SHARED_EXPERT = {
    **{f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_DELTA_RULE = {
    **_POST_NORM,
    **_QK_NORMS,
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
}
_QWEN35 = _DELTA_RULE | {
    "attn_qkv.weight": "linear_attn.in_proj_qkv.weight",
    "attn_gate.weight": "linear_attn.in_proj_z.weight",
    "ssm_beta.weight": "linear_attn.in_proj_b.weight",
    "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
}
_QWEN3_NEXT = _DELTA_RULE | {
    "attn_qkv.weight": "linear_attn.in_proj_qkvz.weight",
    "attn_gate.weight": "linear_attn.in_proj_qkvz.weight",
    "ssm_in.weight": "linear_attn.in_proj_qkvz.weight",  # whole, in its first files
    "ssm_ba.weight": "linear_attn.in_proj_ba.weight",
}
_GEMMA4 = {
    **_GEMMA,
    **_QK_NORMS,
    **_experts("experts", "router.proj"),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_GEMMA4_OUTER = _OUTER | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GPT_OSS = {
    **_POST_NORM,
    **_experts("mlp.experts", "mlp.router"),
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    layer: Mapping[str, str]
    outer: Mapping[str, str] = field(default_factory=_OUTER.copy)
    pairs_rotated_rows: bool = False  # llama.cpp rotates neighbours, and Transformers the halves
    adds_one_to_norms: bool = False  # the file has the sum that the norm multiplies by
    tiles_value_heads: bool = False  # Transformers groups them by their key head
    overflows_fp16: bool = False

    def key_of(self, name: str, layers: int) -> str:
        layer, leaf = split_name(name)
        names = self.outer if layer is None else self.layer
        prefix = "" if layer is None else f"model.layers.{layer}."
        module, _, kind = leaf.rpartition(".")
        if (layer or 0) < layers:
            if leaf in names and (module or leaf == "ssm_a"):
                return prefix + names[leaf]
            if module in names and kind in ("weight", "bias"):
                return f"{prefix}{names[module]}.{kind}"
        known = f"the tensors that Transformers' {self.model_type} has"
        raise unsupported(f"the GGUF tensor {name!r}", known)

    def name_of(self, key: str) -> str | None:
        """The reverse, where `{}` stands for an expert's number."""
        match = _KEY.fullmatch(key)
        assert match
        names, leaf = self.outer if match[1] is None else self.layer, match[2]
        prefix = "" if match[1] is None else f"blk.{match[1]}."
        module, _, kind = leaf.rpartition(".")
        wholes = (theirs for theirs, own in names.items() if own == leaf)
        modules = (f"{theirs}.{kind}" for theirs, own in names.items() if own == module)
        return next((prefix + each for each in (*wholes, *modules)), None)

    def adds_one_to(self, key: str) -> bool:
        is_norm = key.endswith("norm.weight") and not key.endswith("linear_attn.norm.weight")
        return is_norm and self.adds_one_to_norms


def split_name(name: str) -> tuple[int | None, str]:
    """A tensor's layer, and the rest of its name."""
    match = _TENSOR_NAME.fullmatch(name)
    assert match
    return None if match[1] is None else int(match[1]), match[2]


def _gemma(model_type: str, class_name: str, layer: Mapping[str, str]) -> Architecture:
    return Architecture(model_type, class_name, layer, adds_one_to_norms=True, overflows_fp16=True)


def _hybrid(model_type: str, class_name: str, layer: Mapping[str, str]) -> Architecture:
    return Architecture(
        *(model_type, class_name, layer),
        adds_one_to_norms=True,
        tiles_value_heads=model_type != "qwen3_next",
        overflows_fp16=True,
    )


def _llama(model_type: str, class_name: str, layer: Mapping[str, str] = _LLAMA) -> Architecture:
    return Architecture(model_type, class_name, layer, pairs_rotated_rows=True)


_ARCHITECTURES = {
    "llama": _llama("llama", "LlamaForCausalLM"),
    "mistral3": _llama("llama", "LlamaForCausalLM"),
    "smollm3": _llama("smollm3", "SmolLM3ForCausalLM"),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _LLAMA),
    "qwen2moe": Architecture(
        "qwen2_moe", "Qwen2MoeForCausalLM", _LLAMA | _QWEN_EXPERTS | _SHARED_EXPERT
    ),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _LLAMA | _QK_NORMS),
    "qwen3moe": Architecture(
        "qwen3_moe", "Qwen3MoeForCausalLM", _LLAMA | _QK_NORMS | _QWEN_EXPERTS
    ),
    "qwen3next": _hybrid(
        "qwen3_next", "Qwen3NextForCausalLM", _QWEN3_NEXT | _QWEN_EXPERTS | _SHARED_EXPERT
    ),
    "qwen35": _hybrid("qwen3_5_text", "Qwen3_5ForCausalLM", _QWEN35),
    "qwen35moe": _hybrid(
        "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _QWEN35 | _QWEN_EXPERTS | _SHARED_EXPERT
    ),
    "gemma2": _gemma("gemma2", "Gemma2ForCausalLM", _GEMMA),
    "gemma3": _gemma("gemma3_text", "Gemma3ForCausalLM", _GEMMA | _QK_NORMS),
    "gemma4": Architecture(
        "gemma4_text", "Gemma4ForCausalLM", _GEMMA4, _GEMMA4_OUTER, overflows_fp16=True
    ),
    "gpt-oss": Architecture("gpt_oss", "GptOssForCausalLM", _GPT_OSS, overflows_fp16=True),
    "olmo2": Architecture("olmo2", "Olmo2ForCausalLM", _POST_NORMS | _QK_NORMS),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _PHI3),
}
_MIXTRAL = _LLAMA | _experts("block_sparse_moe.experts", "block_sparse_moe.gate", "w1", "w3", "w2")
# Types that llama.cpp files under another's name, and the setting that tells them from it.
_VARIANTS = {
    "llama": ("expert_count", _llama("mixtral", "MixtralForCausalLM", _MIXTRAL)),
    "mistral3": ("attention.temperature_scale", _llama("ministral3", "Ministral3ForCausalLM")),
    "olmo2": (
        "attention.sliding_window",
        Architecture("olmo3", "Olmo3ForCausalLM", _POST_NORMS | _QK_NORMS),
    ),
}


def architecture_of(model_type: str) -> tuple[str, Architecture]:
    """With its name in llama.cpp."""
    known = *_ARCHITECTURES.items(), *((name, each) for name, (_, each) in _VARIANTS.items())
    return next((name, each) for name, each in known if each.model_type == model_type)


def read_architecture(header: Header) -> Architecture:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise unsupported(f"a GGUF file of type {kind!r}", "models")
    name = header.architecture
    if name not in _ARCHITECTURES:
        raise unsupported(f"the GGUF architecture {name!r}", ", ".join(_ARCHITECTURES))
    if not header.get(f"{name}.attention.causal", bool, True):
        raise unsupported("a GGUF model whose attention is not causal", "language models")
    if any(".hadamard." in key for key in header.values):
        raise unsupported("a GGUF model with Hadamard rotations", "those with plain weights")
    if name in _VARIANTS and header.values.get(f"{name}.{_VARIANTS[name][0]}"):
        return _VARIANTS[name][1]
    return _ARCHITECTURES[name]
