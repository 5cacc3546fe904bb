"""The architectures that the engine runs. Each reads config.json, then writes itself as a Graph."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from anybit.errors import UnsupportedModelError
from anybit.ir.graph import Graph
from anybit.ir.values import Value
from anybit.models import gemma, gpt2, llama, mixtral
from anybit.models.settings import Settings
from anybit.models.weights import Weights


class Architecture(Protocol):
    """A model is `embed`, each `layer`, `last_norm`, and then `head`, which gives the logits."""

    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def short_context(self) -> int | None:
        """Past it, LongRoPE turns all of a sequence by other angles."""

    @property
    def hidden(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def indivisibles(self) -> Mapping[str, int]:
        """Counts of the things that processes must share out whole, such as heads."""

    def embed(self, g: Graph, w: Weights) -> Value: ...

    def layer(self, g: Graph, w: Weights, x: Value, layer: int) -> Value: ...

    def last_norm(self, g: Graph, w: Weights, x: Value) -> Value: ...

    def head(self, g: Graph, w: Weights, x: Value) -> Value: ...


ARCHITECTURES: Mapping[str, Callable[[Settings], Architecture]] = MappingProxyType(
    {
        "llama": llama.read_llama,
        "mistral": llama.read_mistral,
        "qwen2": llama.read_qwen2,
        "qwen3": llama.read_qwen3,
        "phi3": llama.read_phi3,
        "gemma2": gemma.read_gemma2,
        "gemma3_text": gemma.read_gemma3,
        "gpt2": gpt2.read_gpt2,
        "mixtral": mixtral.read_mixtral,
        "qwen3_moe": mixtral.read_qwen3_moe,
    }
)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise UnsupportedModelError(f"The model_type {kind!r} has a graph only if it is traced.")
    settings = Settings(config)
    for name in settings.items("architectures", str):
        if not name.endswith(("ForCausalLM", "LMHeadModel")):
            raise UnsupportedModelError(f"The engine runs causal language models, not {name}.")
    for key in ("use_bidirectional_attention", "add_cross_attention", "per_layer_config"):
        settings.refuse_if(key, bool(config.get(key)))
    settings.refuse_if("is_causal", config.get("is_causal") is False)
    return ARCHITECTURES[kind](settings)
