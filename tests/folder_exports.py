"""What the tests of `--to mlx` and `--to compressed-tensors` share."""

import shutil

import torch
import transformers as tf
import vision_models
from every_model import save_small_model

from anybit.integrations.exports.run import open_export, quantize_for
from anybit.nn.experts import expert_matrices, fused_names

IDS = torch.randint(20, 257, (50,), generator=torch.Generator().manual_seed(0)).tolist()


def _rope(kind="default", theta=300.0, **more):
    return {"rope_type": kind, "rope_theta": theta, **more}


_LONG = {"factor": 32.0, "original_max_position_embeddings": 16}
_TWO = {"num_hidden_layers": 2, "rope_parameters": _rope()}
_SLIDING = ["sliding_attention", "full_attention"]
_QWEN = _TWO | {"layer_types": ["full_attention"] * 2}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 4}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 96}
_DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_LLAMA3 = _rope("llama3", **_LONG, low_freq_factor=1.0, high_freq_factor=4.0)
_MINISTRAL3 = _rope("yarn", **_LONG, llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0)
_GEMMA3 = {"full_attention": _rope("linear", factor=8.0), "sliding_attention": _rope(theta=50.0)}
_GEMMA4_MOE = {
    "enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
}  # fmt: skip
# Transformers' type, and settings far enough from any default that a lost one shows.
FAMILIES = {
    "llama": ("llama", _TWO | {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "mistral": ("mistral", _TWO | {"sliding_window": None}),
    "ministral": ("ministral", _TWO | {"layer_types": _SLIDING}),
    "ministral3": ("ministral3", _TWO | {"rope_parameters": _MINISTRAL3}),
    "mixtral": ("mixtral", _TWO | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _QWEN | {"rope_parameters": _rope("yarn", **_LONG)}),
    "qwen2_moe": ("qwen2_moe", _QWEN | _SHARED),
    "qwen3": ("qwen3", _QWEN | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _TWO | {"moe_intermediate_size": 64, "mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", _DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "gemma3": ("gemma3_text", {"layer_types": _SLIDING * 2, "rope_parameters": _GEMMA3}),
    "gemma4": ("gemma4_text", {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}),
    "gemma4_moe": ("gemma4_text", _EXPERTS | _GEMMA4_MOE | {"final_logit_softcapping": 5.0}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1, 1], "rope_parameters": _rope()}),
}
SEEING = [f"{each}-vision" for each in ("gemma3", "gemma4", "qwen3_5", "mistral3")]


def save_family(family, folder, **changes):
    """Its vectors are multiples of 1/32, so that neither bfloat16 nor adding 1 rounds them."""
    if family == "mistral3-vision":
        text = save_small_model("ministral3", folder, **FAMILIES["ministral3"][1])
        tower = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 64}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        config = tf.Mistral3Config(text_config=text.config, vision_config=tower)
        model = tf.Mistral3ForConditionalGeneration(config)
        model.get_decoder().load_state_dict(text.model.state_dict())
        model.generation_config = text.generation_config
    elif family in SEEING:
        model, _ = vision_models.build(family.removesuffix("-vision"), folder)
    else:
        kind, settings = FAMILIES.get(family, (family, {}))
        model = save_small_model(kind, folder, **settings | changes)
    for each in model.parameters():
        each.data = (
            (each.data * 32).round() / 32 if each.dim() == 1 else each.data.bfloat16().float()
        )
    model.save_pretrained(folder)
    return model.eval()


def exported(source, to, **settings):
    """The result, in `out` beside the source, and each matrix as the quantizer meant it."""
    shutil.rmtree(output := source.parent / "out", ignore_errors=True)
    export = open_export(to, output, False, {"effort": "fast"} | settings)
    write, meant = export.write, {}

    def noting(targets, fitted, config):
        fitted = list(fitted)
        for target, parts in zip(targets, fitted, strict=True):
            meant[target.key] = target.grid.decode(target.shape, parts)
        write(targets, fitted, config)

    export.write = noting
    return quantize_for(str(source), export), meant


def matrices(model):
    """Views of a float model's weights, with each expert's apart."""
    found = {key: each.data for key, each in model.named_parameters()}
    for name, module in model.named_modules():
        for own in fused_names(module):
            fused = found.pop(f"{name}.{own}")
            for at in range(len(fused)):
                for layer, view in expert_matrices(module, own, fused, at).items():
                    found[f"{name}.{at}.{layer}.weight"] = view
    return found


@torch.no_grad()
def logits_with(model, meant):
    """Changes the model."""
    own = matrices(model)
    for key, values in meant.items():
        own[key].copy_(values)
    return model(torch.tensor([IDS]), use_cache=False).logits[0]
