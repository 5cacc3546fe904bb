"""GPT-2."""

from dataclasses import dataclass

from anybit.backends.graph import Graph, Value
from anybit.backends.step import MAX_HEAD_DIM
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
    activation: str
    tied: bool

    def forward(self, g: Graph, w: Weights) -> Value:
        def norm(x: Value, name: str) -> Value:
            weight, bias = (w.vector(f"{name}.{part}", self.hidden) for part in ("weight", "bias"))
            return g.norm(x, weight, self.epsilon, bias)

        def linear(x: Value, name: str, rows: int) -> Value:
            return g.linear(x, w.matrix(name, rows, x.width, bias=True, transposed=True))

        embedding = w.matrix("wte", self.vocabulary, self.hidden)
        x = g.add(
            g.embed(embedding),
            g.embed(w.matrix("wpe", self.context, self.hidden), by_position=True),
        )
        for layer, scale in enumerate(self.attention_scales):
            name = f"h.{layer}"
            g.section = "attention"
            fused = linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", 3 * self.hidden)
            q, k, v = fused.split(self.hidden, self.hidden, self.hidden)
            mixed = g.attention(q, k, v, self.head_dim, scale)
            x = g.add(x, linear(mixed, f"{name}.attn.c_proj", self.hidden))
            g.section = "mlp"
            wide = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", self.inner)
            x = g.add(
                x, linear(g.activate(self.activation, wide), f"{name}.mlp.c_proj", self.hidden)
            )
        return g.linear(norm(g.select_outputs(x), "ln_f"), w.head("wte", embedding, self.tied))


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
