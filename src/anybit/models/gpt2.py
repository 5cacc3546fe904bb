"""GPT-2."""

from dataclasses import dataclass
from functools import partial

from anybit.ir.graph import Graph
from anybit.ir.ops import Activation
from anybit.ir.step import MAX_HEAD_DIM
from anybit.ir.values import Value
from anybit.models.settings import MAX_LAYERS, Settings
from anybit.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Gpt2:
    vocabulary: int
    context: int
    hidden: int
    inner: int
    head_dim: int
    attention_scales: tuple[float, ...]  # one for each layer
    epsilon: float
    activation: Activation
    tied: bool
    short_context: None = None

    @property
    def layers(self) -> int:
        return len(self.attention_scales)

    @property
    def indivisibles(self) -> dict[str, int]:
        return {"attention heads": self.hidden // self.head_dim}

    def embed(self, g: Graph, w: Weights) -> Value:
        return g.add(
            g.embed(w.embedding("wte", self.vocabulary, self.hidden, self.tied)),
            g.embed_positions(w.positions("wpe", self.context, self.hidden)),
        )

    def layer(self, g: Graph, w: Weights, x: Value, layer: int) -> Value:
        name, hidden = f"h.{layer}", self.hidden
        matrix = partial(w.matrix, bias=True, transposed=True)
        g.section = "attention"
        normed = self.norm(g, w, x, f"{name}.ln_1")
        (fused,) = g.linears(normed, matrix(f"{name}.attn.c_attn", [hidden] * 3, hidden))
        q, k, v = g.split(fused, w.partition.sizes(hidden, hidden, hidden))
        mixed = g.attention(f"{name}.attn", q, k, v, self.head_dim, self.attention_scales[layer])
        x = g.add(x, g.linear(mixed, matrix(f"{name}.attn.c_proj", hidden, hidden)))
        g.section = "mlp"
        normed = self.norm(g, w, x, f"{name}.ln_2")
        (wide,) = g.linears(normed, matrix(f"{name}.mlp.c_fc", self.inner, hidden))
        narrow = matrix(f"{name}.mlp.c_proj", hidden, self.inner)
        return g.add(x, g.linear(g.activate(self.activation, wide), narrow))

    def last_norm(self, g: Graph, w: Weights, x: Value) -> Value:
        return self.norm(g, w, x, "ln_f")

    def head(self, g: Graph, w: Weights, x: Value) -> Value:
        return g.linear(x, w.head("wte", self.vocabulary, self.hidden, self.tied))

    def norm(self, g: Graph, w: Weights, x: Value, name: str) -> Value:
        weight, bias = (w.vector(f"{name}.{part}", self.hidden) for part in ("weight", "bias"))
        return g.norm(x, weight, self.epsilon, bias)


def read_gpt2(s: Settings) -> Gpt2:
    hidden = s.count("n_embd")
    head_dim = hidden // s.count("n_head", most=hidden)
    s.refuse_if("n_head", head_dim > MAX_HEAD_DIM)
    scale = head_dim**-0.5 if s.flag("scale_attn_weights", True) else 1
    by_layer = s.flag("scale_attn_by_inverse_layer_idx")
    layers = range(1, s.count("n_layer", most=MAX_LAYERS) + 1)
    return Gpt2(
        vocabulary=s.count("vocab_size"),
        context=s.count("n_positions", 1024),
        hidden=hidden,
        inner=s.count("n_inner", 4 * hidden),
        head_dim=head_dim,
        attention_scales=tuple(scale / layer if by_layer else scale for layer in layers),
        epsilon=s.number("layer_norm_epsilon", 1e-5),
        activation=s.activation("activation_function", "gelu_new"),
        tied=s.flag("tie_word_embeddings", True),
    )
