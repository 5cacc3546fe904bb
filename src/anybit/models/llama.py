"""Llama, and the models that differ from it in details: Mistral, Qwen2, Qwen3 and Phi-3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anybit.errors import CheckpointError
from anybit.ir.graph import Graph
from anybit.ir.ops import Activation
from anybit.ir.step import MAX_HEAD_DIM
from anybit.ir.values import Value
from anybit.models.rope import Rope, read_rope, rope_settings
from anybit.models.settings import MAX_LAYERS, Settings
from anybit.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Llama:
    vocabulary: int
    context: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    activation: Activation
    tied: bool
    windows: tuple[int | None, ...]  # one for each layer
    rope: Rope
    attention_scale: float
    attention_softcap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    fused: bool = False  # q, k and v in one weight, and gate and up in another

    @property
    def short_context(self) -> int | None:
        return self.rope.short_context

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def indivisibles(self) -> dict[str, int]:
        return {"attention heads": self.heads, "key-value heads": self.kv_heads}

    def embed(self, g: Graph, w: Weights) -> Value:
        return g.embed(w.embedding("embed_tokens", self.vocabulary, self.hidden, self.tied))

    def layer(self, g: Graph, w: Weights, x: Value, layer: int) -> Value:
        g.section = "attention"
        normed = self.norm(g, w, x, f"layers.{layer}.input_layernorm")
        x = g.add(x, self.attention(g, w, normed, layer, self.rope))
        g.section = "mlp"
        normed = self.norm(g, w, x, f"layers.{layer}.post_attention_layernorm")
        return g.add(x, self.mlp(g, w, normed, layer))

    def last_norm(self, g: Graph, w: Weights, x: Value) -> Value:
        return self.norm(g, w, x, "norm")

    def head(self, g: Graph, w: Weights, x: Value) -> Value:
        return g.linear(x, w.head("embed_tokens", self.vocabulary, self.hidden, self.tied))

    def norm(self, g: Graph, w: Weights, x: Value, name: str, size: int | None = None) -> Value:
        return g.norm(x, w.vector(f"{name}.weight", size or x.width), self.epsilon)

    def attention(self, g: Graph, w: Weights, x: Value, layer: int, rope: Rope) -> Value:
        name, angles = f"layers.{layer}.self_attn", rope.angles(g)
        widths = [count * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]
        if self.fused:
            (fused,) = g.linears(x, w.matrix(f"{name}.qkv_proj", widths, self.hidden))
            q, k, v = g.split(fused, w.partition.sizes(*widths))
        else:
            parts = zip("qkv", widths, strict=True)
            q, k, v = g.linears(
                x,
                *(
                    w.matrix(f"{name}.{part}_proj", width, self.hidden, self.qkv_bias)
                    for part, width in parts
                ),
            )
        if self.qk_norm:
            q = self.norm(g, w, q, f"{name}.q_norm", self.head_dim)
            k = self.norm(g, w, k, f"{name}.k_norm", self.head_dim)
        q, k = g.rope(q, angles, self.head_dim), g.rope(k, angles, self.head_dim)
        mixed = g.attention(
            name,
            q,
            k,
            v,
            self.head_dim,
            self.attention_scale,
            self.windows[layer],
            self.attention_softcap,
        )
        return g.linear(mixed, w.matrix(f"{name}.o_proj", self.hidden, widths[0], self.output_bias))

    def mlp(self, g: Graph, w: Weights, x: Value, layer: int) -> Value:
        name, inner = f"layers.{layer}.mlp", self.inner
        if self.fused:
            (fused,) = g.linears(x, w.matrix(f"{name}.gate_up_proj", (inner, inner), self.hidden))
            gate, up = g.split(fused, w.partition.sizes(inner, inner))
        else:
            gate, up = g.linears(
                x,
                *(
                    w.matrix(f"{name}.{part}_proj", inner, self.hidden, self.mlp_bias)
                    for part in ("gate", "up")
                ),
            )
        return g.linear(
            g.activate(self.activation, gate, up),
            w.matrix(f"{name}.down_proj", self.hidden, inner, self.mlp_bias),
        )


def shared_fields(
    s: Settings,
    slides: Callable[[int], bool] = lambda layer: True,
    rope: Settings | None = None,
    partial_rope: bool = False,
) -> dict[str, Any]:
    """`slides` says which layers use `sliding_window`, where the config has one."""
    s = s.with_defaults(rope_theta=10_000, rms_norm_eps=1e-6)
    hidden, heads = s.count("hidden_size"), s.count("num_attention_heads")
    head_dim = s.count("head_dim", hidden // heads)
    s.refuse_if("head_dim", head_dim > MAX_HEAD_DIM)
    window = s.count("sliding_window") if s.has("sliding_window") else None
    rotary = read_rope(rope or rope_settings(s), head_dim, partial_rope)
    return {
        "vocabulary": s.count("vocab_size"),
        "context": rotary.context or s.count("max_position_embeddings"),
        "hidden": hidden,
        "inner": s.count("intermediate_size"),
        "heads": heads,
        "kv_heads": s.count("num_key_value_heads", heads),
        "head_dim": head_dim,
        "epsilon": s.number("rms_norm_eps"),
        "activation": s.activation("hidden_act", "silu"),
        "tied": s.flag("tie_word_embeddings"),
        "windows": tuple(
            window if slides(layer) else None
            for layer in range(s.count("num_hidden_layers", most=MAX_LAYERS))
        ),
        "rope": rotary,
        "attention_scale": head_dim**-0.5,
    }


def sliding_layers(s: Settings, default: Callable[[int], bool]) -> Callable[[int], bool]:
    kinds = s.items("layer_types", str)
    s.refuse_if("layer_types", not set(kinds) <= {"full_attention", "sliding_attention"})
    if kinds and len(kinds) != s.count("num_hidden_layers"):
        raise CheckpointError("layer_types in config.json must have one entry for each layer.")
    return (lambda layer: kinds[layer] == "sliding_attention") if kinds else default


def attention_biases(s: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), s.flag("attention_bias"))


def read_llama(s: Settings) -> Llama:
    s = s.with_defaults(max_position_embeddings=2048)
    return Llama(
        **shared_fields(s, lambda layer: False), **attention_biases(s), mlp_bias=s.flag("mlp_bias")
    )


def read_mistral(s: Settings) -> Llama:
    s = s.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return Llama(**shared_fields(s, sliding_layers(s, lambda layer: True)))


def _qwen_fields(s: Settings) -> dict[str, Any]:
    s = s.with_defaults(sliding_window=4096)
    slides = sliding_layers(s, lambda layer: layer >= s.count("max_window_layers", 28, least=0))
    return shared_fields(s, lambda layer: s.flag("use_sliding_window") and slides(layer))


def read_qwen2(s: Settings) -> Llama:
    return Llama(**_qwen_fields(s), qkv_bias=True)


def read_qwen3(s: Settings) -> Llama:
    return Llama(**_qwen_fields(s.with_defaults(head_dim=128)), **attention_biases(s), qk_norm=True)


def read_phi3(s: Settings) -> Llama:
    s = s.with_defaults(rms_norm_eps=1e-5, rope_theta=10_000, original_max_position_embeddings=4096)
    rope = rope_settings(s)
    if rope.values["rope_type"] in ("su", "yarn"):  # its older names for LongRoPE
        rope = Settings({**rope.values, "rope_type": "longrope"})
    return Llama(**shared_fields(s, rope=rope, partial_rope=True), fused=True)
