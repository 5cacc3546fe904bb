"""From a model's config to a GGUF file's settings. What llama.cpp would pass over is refused."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anybit.conversion.importers.gguf.architectures import architecture_of
from anybit.conversion.importers.gguf.settings import GEMMA4_EXPERTS, count_names
from anybit.errors import InputError

Values = dict[str, Any]  # by llama.cpp's keys, less the architecture's name

# Transformers' types, each with the one that llama.cpp treats it as.
_TYPES = {
    **{each: each for each in ("llama", "mixtral", "ministral3", "smollm3", "gemma3_text")},
    **{each: each for each in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")},
    **{each: each for each in ("qwen3_5_text", "qwen3_5_moe_text", "gemma4_text")},
    **dict.fromkeys(("mistral", "ministral"), "llama"),
    "gemma4_unified_text": "gemma4_text",
}
_WITH_TOWERS = ("mistral3", "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")
_LLAMAS = ("llama", "mistral3")  # the architectures that read biases, and a table of frequencies
# Ollama runs these on an engine of its own, which passes over llama.cpp's keys for the same.
_OLLAMAS = {
    "gemma3": {"rope.freq_base_swa": "rope.local.freq_base"},
    "mistral3": {
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    },
}
_NEVER = 1e30  # divides the frequency of a pair that is not rotated


def refusal(what: str) -> InputError:
    return InputError(
        f"llama.cpp's architecture for this model cannot hold {what}, so it would run it wrongly."
    )


class Family:
    def __init__(self, config: Any) -> None:
        self._config = text = config.get_text_config()
        if text.model_type not in _TYPES or config.model_type not in (*_TYPES, *_WITH_TOWERS):
            raise InputError(
                f"anybit does not know GGUF's names for a model of type {config.model_type!r}. It "
                "knows Llama, Mistral, Qwen2, 3 and 3.5, Gemma 3 and 4, SmolLM3 and their "
                "mixtures. For any other, make a float GGUF with llama.cpp's "
                "convert_hf_to_gguf.py, and give it to `anybit quantize` with --like."
            )
        self.name, self.architecture = architecture_of(_TYPES[text.model_type])
        # In Gemma 4, these are of the layers with a window.
        self.sizes: Values = text.to_dict()
        self.sizes["head_dim"] = self._get("head_dim") or self._width // text.num_attention_heads
        self._slides = [each == "sliding_attention" for each in self._get("layer_types") or ()]
        self._check()

    def values(self) -> tuple[Values, Tensor | None]:
        """By their whole keys, and what divides each of the rotary frequencies, if anything."""
        names = count_names(self.architecture.model_type)
        own: Values = {theirs: self._get(ours) for theirs, ours in names.items()} | {
            "block_count": self._get("num_hidden_layers"),
            "attention.head_count_kv": self._get("num_key_value_heads"),
            "attention.layer_norm_rms_epsilon": float(self._get("rms_norm_eps")),
            "attention.key_length": self._get("head_dim"),
            "attention.value_length": self._get("head_dim"),
        }
        if self.name.startswith("gemma"):
            own |= self._gemma3() if self.name == "gemma3" else self._gemma4()
            own["final_logit_softcapping"] = (
                float(self._get("final_logit_softcapping") or 0) or None
            )
        elif self.architecture.tiles_value_heads:
            own |= self._hybrid()
        elif (window := self._window()) and window < own["context_length"]:
            own["context_length"] = window
            warnings.warn(
                f"llama.cpp has no sliding window for this model, so the file's context is one "
                f"window of {window:,} tokens.",
                stacklevel=2,
            )
        if self.architecture.pairs_rotated_rows:
            own["vocab_size"] = self._get("vocab_size")
        rope, divisors = self._rope(own["attention.key_length"])
        own |= rope | {
            theirs: rope.get(ours) for ours, theirs in _OLLAMAS.get(self.name, {}).items()
        }
        if own.get("rope.scaling.mscale_all_dim"):
            own["rope.scaling.mscale"] = 1.0
        return {f"{self.name}.{key}": value for key, value in own.items()}, divisors

    @property
    def _width(self) -> int:
        return int(self._config.hidden_size)

    def _get(self, name: str) -> Any:
        return self.sizes.get(self._config.attribute_map.get(name, name))

    def _require(self, name: str, *allowed: Any) -> None:
        if (value := self._get(name)) is not None and value not in allowed:
            raise refusal(f"{name} = {value!r}")

    def _check(self) -> None:
        name, layers = self.name, range(self._get("num_hidden_layers"))
        self._require("hidden_act", "silu", "swish")
        self._require("hidden_activation", "gelu_pytorch_tanh")
        self._require("is_causal", True)
        self._require("use_bidirectional_attention", False, "vision")
        self._require("attn_logit_softcapping")
        self._require("mlp_only_layers", [])
        self._require("decoder_sparse_step", 1)
        if name not in _LLAMAS:
            self._require("attention_bias", False)
            self._require("mlp_bias", False)
        if name in ("qwen2moe", "qwen3moe"):
            self._require("norm_topk_prob", name == "qwen3moe")
        if name in ("qwen2", "qwen2moe"):
            self._require("head_dim", self._width / self._get("num_attention_heads"))
        if name == "smollm3":
            self._require("no_rope_layers", [int(layer % 4 != 3) for layer in layers])
        if name == "gemma3":  # llama.cpp tells the 27B by its depth
            of_27b = self._width // self._get("num_attention_heads")
            scalar = of_27b if len(layers) == 62 else self._get("head_dim")
            self._require("query_pre_attn_scalar", scalar)
        if name == "gemma4" and self._get("hidden_size_per_layer_input"):
            self._require("vocab_size_per_layer_input", self._get("vocab_size"))
        if name == "gemma4":  # the last two with a cache of their own serve those that share
            first = len(layers) - self._get("num_kv_shared_layers")
            if first < 2 or (first < len(layers) and self._slides[first - 2 : first] != [1, 0]):
                raise refusal("this order of layers")
        if self.architecture.tiles_value_heads:
            self._require("linear_value_head_dim", self._get("linear_key_head_dim"))

    def _window(self) -> int | None:
        has_one = (
            any(self._slides) if self._slides else self._get("use_sliding_window") is not False
        )
        return self._get("sliding_window") if has_one else None

    def _gemma3(self) -> Values:
        period = [*self._slides, False].index(False) + 1
        if self._slides != [(layer + 1) % period != 0 for layer in range(len(self._slides))]:
            raise refusal("this order of layers")  # older releases pass over a list
        return {
            "attention.sliding_window": self._get("sliding_window") if period > 1 else None,
            "attention.sliding_window_pattern": None if period in (1, 6) else period,
        }

    def _gemma4(self) -> Values:
        layers = [self._config.per_layer_config[at] for at in range(len(self._slides))]
        widths = {slides: each.head_dim for slides, each in zip(self._slides, layers, strict=True)}
        full, sliding, shared = widths[False], widths.get(True), self._get("num_kv_shared_layers")
        doubled = shared if self._get("use_double_wide_mlp") else 0
        inner = [self._get("intermediate_size")] * len(layers)
        inner[len(layers) - doubled :] = [2 * inner[0]] * doubled
        heads = [each.num_key_value_heads for each in layers]
        own = {
            "feed_forward_length": inner if doubled else inner[0],
            "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
            "attention.sliding_window_pattern": self._slides,
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": self._get("hidden_size_per_layer_input") or 0,
            "rope.dimension_count_swa": sliding or full,
        }
        for each in ("key", "value"):
            own[f"attention.{each}_length"] = full
            own[f"attention.{each}_length_swa"] = sliding or full
        experts = GEMMA4_EXPERTS if self._get("enable_moe_block") else {}
        return own | {theirs: self._get(ours) for theirs, ours in experts.items()}

    def _hybrid(self) -> Values:
        recurrent = [each == "linear_attention" for each in self._get("layer_types")]
        sections = self._get("rope_parameters").get("mrope_section") or [11, 11, 10]
        return {
            "ssm.inner_size": self._get("linear_num_value_heads")
            * self._get("linear_key_head_dim"),
            "attention.recurrent_layers": recurrent,
            "full_attention_interval": [*recurrent, False].index(False) + 1,  # for older readers
            "rope.dimension_sections": [*sections, 0][:4],
        }

    def _rope(self, head_dim: int) -> tuple[Values, Tensor | None]:
        stated = self._get("rope_parameters")
        rope, sliding = stated.get("full_attention", stated), stated.get("sliding_attention")
        kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor") or 1
        own: Values = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": head_dim,
        }
        if sliding:
            if sliding["rope_type"] != "default" or sliding.get("partial_rotary_factor", 1) != 1:
                raise refusal("a scaled rope in layers with a window")
            own["rope.freq_base_swa"] = float(sliding["rope_theta"])
        if beta := rope.get("llama_4_scaling_beta"):
            own["attention.temperature_scale"] = float(beta)
            own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if self.name == "gemma4":
            if kind != "proportional" or rope.get("factor", 1) != 1:
                raise refusal(f"a {kind} rope with these settings")
            is_rotated = torch.arange(head_dim // 2) < int(share * head_dim // 2)
            return own, torch.where(is_rotated, 1, _NEVER)
        if self.architecture.tiles_value_heads:
            own["rope.dimension_count"] = int(head_dim * share)
        elif share != 1:
            raise refusal("a rope over part of each head")
        if kind in ("linear", "yarn"):
            return own | self._scaling(rope), None
        if kind != "default" and self.name not in _LLAMAS:
            raise refusal(f"a {kind} rope")
        return own, None if kind == "default" else _divisors(rope, head_dim)

    def _scaling(self, rope: Mapping[str, Any]) -> Values:
        original = rope.get("original_max_position_embeddings")
        factor = float(rope["factor"] or self._get("max_position_embeddings") / original)
        own: Values = {"type": rope["rope_type"], "factor": factor}
        if rope["rope_type"] == "yarn":
            own["original_context_length"] = original
            for name, usual in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
                if rope.get(name) not in (usual, None):
                    raise refusal(f"a yarn rope with {name} = {rope[name]}")
            step = 0.1 * math.log(max(factor, 1))
            gain, top, bottom = map(rope.get, ("attention_factor", "mscale", "mscale_all_dim"))
            if gain is None and top == 1 and bottom and self.name == "mistral3":
                own["yarn_log_multiplier"] = float(bottom)
            elif gain is not None or (top and bottom):
                gain = (
                    (1 + step * (top or 0)) / (1 + step * (bottom or 0)) if gain is None else gain
                )
                own["attn_factor"] = gain / (1 + step)  # llama.cpp multiplies the usual one by it
        return {f"rope.scaling.{key}": value for key, value in own.items()}


def _divisors(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    kind = rope["rope_type"]
    # That is how a GGUF file's table is imported.
    is_table = kind == "longrope" and rope["short_factor"] == rope["long_factor"]
    if is_table and rope.get("attention_factor") == 1:
        return torch.tensor(rope["short_factor"], dtype=torch.float32)
    if kind != "llama3":
        raise refusal(f"a {kind} rope")
    periods = 2 * math.pi * rope["rope_theta"] ** (torch.arange(0, head_dim, 2).double() / head_dim)
    turns = rope["original_max_position_embeddings"] / periods
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).nan_to_num(1).clamp(0, 1)
    divisors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return divisors.float()
