"""Mixtures of experts: Mixtral and Qwen3-MoE."""

from dataclasses import dataclass

from anybit.ir.graph import Graph
from anybit.ir.values import Value
from anybit.models.experts import ExpertLayout
from anybit.models.llama import Llama, attention_biases, shared_fields
from anybit.models.settings import Settings
from anybit.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Mixtral(Llama):
    experts: int
    experts_per_token: int
    expert_inner: int
    renormalize: bool
    dense_layers: frozenset[int] = frozenset()

    @property
    def indivisibles(self) -> dict[str, int]:
        return super().indivisibles | {"experts": self.experts}

    def mlp(self, g: Graph, w: Weights, x: Value, layer: int) -> Value:
        if layer in self.dense_layers:
            return super().mlp(g, w, x, layer)
        name, count = f"layers.{layer}.mlp", self.experts
        logits = g.linear(x, w.whole(f"{name}.gate", count, self.hidden))
        choices, shares = g.route(logits, self.experts_per_token, self.renormalize)
        experts = w.experts(f"{name}.experts", ExpertLayout(count, self.expert_inner), self.hidden)
        return g.experts(
            x, choices, shares, experts, self.activation, w.partition.rows(count).start
        )


def read_mixtral(s: Settings) -> Mixtral:
    fields = shared_fields(
        s.with_defaults(rope_theta=1_000_000, rms_norm_eps=1e-5, num_key_value_heads=8)
    )
    return Mixtral(
        **fields,
        experts=s.count("num_local_experts", 8),
        experts_per_token=s.count("num_experts_per_tok", 2),
        expert_inner=fields["inner"],
        renormalize=True,
    )


def read_qwen3_moe(s: Settings) -> Mixtral:
    fields = shared_fields(
        s.with_defaults(sliding_window=4096), lambda layer: s.flag("use_sliding_window")
    )
    step = s.count("decoder_sparse_step", 1)
    between = {layer for layer in range(len(fields["windows"])) if (layer + 1) % step}
    return Mixtral(
        **fields,
        **attention_biases(s),
        qk_norm=True,
        experts=s.count("num_experts", s.values.get("num_local_experts", 128)),
        experts_per_token=s.count("num_experts_per_tok", 8),
        expert_inner=s.count("moe_intermediate_size"),
        renormalize=s.flag("norm_topk_prob"),
        dense_layers=frozenset(between | set(s.items("mlp_only_layers", int))),
    )
