"""Gemma 2, and the text models of Gemma 3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anybit.ir.graph import Graph
from anybit.ir.values import Value
from anybit.models.llama import Llama, attention_biases, shared_fields, sliding_layers
from anybit.models.rope import Rope, read_rope, rope_settings
from anybit.models.settings import Settings
from anybit.models.weights import Weights

_DEFAULTS = {
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
}


@dataclass(frozen=True, kw_only=True)
class Gemma(Llama):
    local_rope: Rope  # for the layers with a window
    final_softcap: float | None

    def embed(self, g: Graph, w: Weights) -> Value:
        table = w.embedding("embed_tokens", self.vocabulary, self.hidden, self.tied)
        return g.embed(table, self.hidden**0.5)

    def layer(self, g: Graph, w: Weights, x: Value, layer: int) -> Value:
        name, rope = f"layers.{layer}", self.local_rope if self.windows[layer] else self.rope
        g.section = "attention"
        mixed = self.attention(g, w, self.norm(g, w, x, f"{name}.input_layernorm"), layer, rope)
        x = g.add(x, self.norm(g, w, mixed, f"{name}.post_attention_layernorm"))
        g.section = "mlp"
        mixed = self.mlp(g, w, self.norm(g, w, x, f"{name}.pre_feedforward_layernorm"), layer)
        return g.add(x, self.norm(g, w, mixed, f"{name}.post_feedforward_layernorm"))

    def head(self, g: Graph, w: Weights, x: Value) -> Value:
        logits = super().head(g, w, x)
        return g.soft_cap(logits, self.final_softcap) if self.final_softcap else logits

    def norm(self, g: Graph, w: Weights, x: Value, name: str, size: int | None = None) -> Value:
        return g.norm(x, 1 + w.vector(f"{name}.weight", size or x.width), self.epsilon)


def _gemma_fields(
    s: Settings, slides: Callable[[int], bool], rope: Settings | None = None
) -> dict[str, Any]:
    fields = shared_fields(
        Settings({**s.values, "hidden_act": None}), sliding_layers(s, slides), rope
    )
    return (
        fields
        | attention_biases(s)
        | {
            "activation": s.activation("hidden_activation", "gelu_pytorch_tanh"),
            "attention_scale": s.number("query_pre_attn_scalar", 256) ** -0.5,
            "final_softcap": _cap(s, "final_logit_softcapping"),
        }
    )


def _cap(s: Settings, key: str) -> float | None:
    return s.number(key) if s.has(key) else None


def read_gemma2(s: Settings) -> Gemma:
    s = s.with_defaults(**_DEFAULTS, final_logit_softcapping=30, attn_logit_softcapping=50)
    fields = _gemma_fields(s, lambda layer: layer % 2 == 0)
    return Gemma(
        **fields, local_rope=fields["rope"], attention_softcap=_cap(s, "attn_logit_softcapping")
    )


def read_gemma3(s: Settings) -> Gemma:
    s = s.with_defaults(**_DEFAULTS, rope_theta=1_000_000, max_position_embeddings=131_072)
    s.refuse_if("attn_logit_softcapping", s.has("attn_logit_softcapping"))
    kinds = Settings(s.table("rope_parameters"))
    far = rope_settings(s, kinds.table("full_attention") | s.table("rope_scaling"))
    near = rope_settings(
        s, kinds.table("sliding_attention"), rope_theta=s.number("rope_local_base_freq", 10_000)
    )
    near.refuse_if("rope_type", near.values["rope_type"] == "longrope")
    fields = _gemma_fields(
        s, lambda layer: (layer + 1) % s.count("sliding_window_pattern", 6) > 0, far
    )
    return Gemma(**fields, local_rope=read_rope(near, fields["head_dim"]), qk_norm=True)
