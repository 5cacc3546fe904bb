"""Rotary embeddings, and the ways that models stretch them to longer contexts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anybit.errors import CheckpointError
from anybit.ir.formula import Input
from anybit.ir.graph import Graph
from anybit.ir.values import Value
from anybit.models.settings import MAX_COUNT, Settings

# LongRoPE turns all of a sequence by other angles once it is longer than a short context. A step
# marks such a sequence by adding this to its positions along the axes, which makes them negative.
LONG_SHIFT = -(2**30)
_SLOWEST = torch.tensor([2**-31], dtype=torch.float32, device="cpu")  # its sine keeps their sign
_FIRST_AXIS = torch.tensor([0], device="cpu")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # radians a position, for each pair of columns
    factor: float = 1  # on the cosines and sines
    context: int | None = None  # where it is not max_position_embeddings
    short_context: int | None = None
    long_frequencies: Tensor | None = None  # for a sequence that is longer than that

    def angles(self, g: Graph) -> Value:
        """Layers with the same frequencies share them."""
        short = g.angles(self.frequencies, self.factor)
        if self.long_frequencies is None:
            return short
        long = g.angles(self.long_frequencies, self.factor)
        inputs = g.angles(_SLOWEST, 1, _FIRST_AXIS), long, short
        for node in g.nodes:
            if node.inputs == inputs:
                return node.outputs[0]
        sine = Input(0, torch.ones(short.width, dtype=torch.int64, device="cpu"))
        is_long = sine.apply("neg").apply("gt", 0)
        return g.elementwise(is_long.apply("where", Input(1), Input(2)), *inputs)


def rope_settings(s: Settings, own: dict[str, Any] | None = None, **defaults: Any) -> Settings:
    """Gathers the keys that Transformers has kept in several places over time."""
    if own is None:
        own = s.table("rope_scaling") or s.table("rope_parameters")
    values: dict[str, Any] = {
        "original_max_position_embeddings": s.count("max_position_embeddings")
    }
    values |= {key: s.values[key] for key in ("rope_theta", "partial_rotary_factor") if s.has(key)}
    values |= {**defaults, "rope_type": own.get("type", "default"), **own}
    if s.has("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = s.count("original_max_position_embeddings")
    return Settings(values | {"max_position_embeddings": s.count("max_position_embeddings")})


def read_rope(s: Settings, head_dim: int, may_be_partial: bool = False) -> Rope:
    share = s.number("partial_rotary_factor", 1)
    dim = int(head_dim * share)
    s.refuse_if("partial_rotary_factor", share > 1 or (share < 1 and not may_be_partial))
    if dim % 2 or not dim:
        raise CheckpointError(
            f"config.json gives {dim} rotary columns, which is not an even number."
        )
    plain = 1 / s.number("rope_theta") ** (
        torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
    )
    kind = str(s.values["rope_type"])
    s.refuse_if("rope_type", kind not in _SCALINGS)
    return _SCALINGS[kind](s, plain)


def _llama3(s: Settings, plain: Tensor) -> Rope:
    turns = plain * s.count("original_max_position_embeddings") / math.tau
    return Rope(
        _blend(
            plain,
            s.number("factor"),
            turns,
            s.number("low_freq_factor"),
            s.number("high_freq_factor"),
        )
    )


def _yarn(s: Settings, plain: Tensor) -> Rope:
    original, stretch = s.count("original_max_position_embeddings"), _stretch(s)

    def pair_that_turns(turns: float) -> float:
        return (
            len(plain) * math.log(original / (turns * math.tau)) / math.log(s.number("rope_theta"))
        )

    low, high = (
        pair_that_turns(s.number(key) if s.flag(key) else turns)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if s.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    pairs = torch.arange(len(plain), dtype=torch.float32, device="cpu")
    frequencies = _blend(plain, stretch, -pairs, -min(high, 2 * len(plain) - 1), -max(low, 0))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(stretch, 1))

    both = s.flag("mscale") and s.flag("mscale_all_dim")
    factor = gain(s.number("mscale")) / gain(s.number("mscale_all_dim")) if both else gain(1)
    context = max(s.count("max_position_embeddings"), min(int(original * stretch), MAX_COUNT))
    return Rope(frequencies, s.number("attention_factor", factor), context)


def _longrope(s: Settings, plain: Tensor) -> Rope:
    def divided(key: str) -> Tensor:
        if len(divisors := s.items(key, float, int)) != len(plain):
            raise CheckpointError(f"{key} in config.json must have {len(plain)} numbers.")
        return plain / plain.new_tensor(divisors)

    original = s.count("original_max_position_embeddings", least=2)
    short, long = divided("short_factor"), divided("long_factor")
    usual = math.sqrt(1 + math.log(max(_stretch(s), 1)) / math.log(original))
    factor = s.number("attention_factor", usual)
    if short.equal(long):
        return Rope(short, factor)
    return Rope(short, factor, short_context=original, long_frequencies=long)


def _stretch(s: Settings) -> float:
    return s.number(
        "factor", s.count("max_position_embeddings") / s.count("original_max_position_embeddings")
    )


def _blend(plain: Tensor, stretch: float, x: Tensor, low: float, high: float) -> Tensor:
    """Stretched where x is below `low`, unchanged above `high`, and linear in between."""
    kept = 1 - ((high - x) / ((high - low) or 0.001)).clamp(0, 1)
    return torch.lerp(plain / stretch, plain, kept)


_SCALINGS: dict[str, Callable[[Settings, Tensor], Rope]] = {
    "default": lambda s, plain: Rope(plain),
    "linear": lambda s, plain: Rope(plain / s.number("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
