"""The type that `llama-quantize` gives each tensor, for each name that it takes.

Where its choice depends on more than is known here, this is the smaller one.
"""

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from anybit.conversion.importers.gguf.architectures import split_name
from anybit.formats import BLOCK
from anybit.integrations.exports.gguf.layout import Layout

UNIFORM = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL")
MIXES = (
    *("Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS"),
    *("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"),
)
SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are no multiple of 256.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_OF_OUTPUTS = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
_KEEP_OUTPUTS_OF_8_EXPERTS = ("Q2_K_S", "Q3_K_L", "Q5_K_S", "Q5_K_M", "Q6_K")


def usual_types(label: str, layout: Layout) -> dict[str, str]:
    """For the slots that can be quantized."""
    names = (n for n, each in layout.slots.items() if not (each.type or each.shape[-1] % BLOCK))
    own = sorted(names, key=lambda name: split_name(name)[0] or 0)
    values = [name for name in own if name.endswith(_VALUES)]
    heads = ("output.weight",) if "output.weight" in layout.slots else _EMBEDDINGS
    base, types = label[:4] if "_K_" in label else label, {}
    for name in own:
        kind: str | None = None
        if name in heads:
            kind = "Q8_0" if label == "Q8_0" else "Q6_K"
        elif label in UNIFORM or layout.values["general.architecture"][0] == "falcon":
            pass
        elif name in values:
            kind = _of_values(label, layout, values.index(name), len(values))
        elif "ffn_down" in name:
            kind = _of_down(label, split_name(name)[0] or 0, layout.setting("block_count"))
        elif layout.setting("expert_count") != 8:
            kind = _OF_OUTPUTS.get(label) if name.endswith("attn_output.weight") else None
        elif name.endswith("attn_k.weight"):
            kind = "Q8_0"
        elif name.endswith("attn_output.weight") and label not in _KEEP_OUTPUTS_OF_8_EXPERTS:
            kind = "Q5_K"
        kind = kind or base
        types[name] = kind
        if layout.slots[name].shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            types[name] = _FALLBACKS[kind]
    return types


def _gets_more(at: int, count: int) -> bool:
    """The first and last eighths of the layers do, and every third between."""
    return not count // 8 <= at < 7 * count // 8 or (at - count // 8) % 3 == 2


def _of_values(label: str, layout: Layout, at: int, count: int) -> str | None:
    if layout.setting("expert_count") == 8:
        return "Q8_0"
    heads = layout.setting("attention.head_count", 0)
    counts = heads, layout.setting("attention.head_count_kv", heads)
    queries, keys = (each[0] if isinstance(each, list) else each for each in counts)
    is_shared = 0 < 4 * keys <= queries
    return {
        "Q2_K_S": "Q4_K" if is_shared else None,
        "Q2_K": "Q4_K" if is_shared else "Q3_K",
        "Q3_K_M": "Q5_K" if at < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "IQ4_XS": "Q5_K" if is_shared else None,
        "Q4_K_S": "Q5_K" if at < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more(at, count) else None),
    }.get(label)


def _of_down(label: str, layer: int, layers: int) -> str | None:
    return {
        "Q2_K_S": "Q4_K" if layer < layers // 8 else None,
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if layer < layers // 8 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more(layer, layers) else None),
    }.get(label)
