"""Rotary embeddings whose frequencies depend on a sequence's length, which no trace can follow."""

import math
from dataclasses import dataclass
from typing import Any

import transformers

from anybit.integrations.tracing.dataflow import UntraceableError

_UNKNOWN = "it has a variant of LongRoPE that the engine lacks"


@dataclass(frozen=True)
class LongRope:
    short_context: int
    frequencies: dict[float, float]  # of longer sequences, by those of short ones

    def add_to(self, steps: list[dict[str, Any]], arrays: list[list[float]]) -> None:
        """Gives the angles of a short sequence's trace their other frequencies."""
        for settings in (step["settings"] for step in steps if step["op"] == "angles"):
            short = arrays[settings["frequencies"]]
            if settings["axes"] is not None or not {*map(abs, short)} <= self.frequencies.keys():
                raise UntraceableError(_UNKNOWN)
            settings["long_frequencies"] = len(arrays)
            arrays.append([math.copysign(self.frequencies[abs(each)], each) for each in short])


def hold_frequencies(model: Any) -> LongRope | None:
    """Keeps them as they are for a short sequence. Dynamic ones change only past the context."""
    lengths, pairs = set(), set[tuple[float, float]]()
    for module in model.modules():
        if (kind := getattr(module, "rope_type", None)) == "longrope":
            length = module.config.rope_parameters["original_max_position_embeddings"]
            long, _ = transformers.ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=length + 1)
            lengths.add(length)
            pairs.update(zip(module.inv_freq.tolist(), long.tolist(), strict=True))
        if kind in ("longrope", "dynamic"):
            module.rope_type = "default"
    if all(short == long for short, long in pairs):
        return None
    if len(lengths) > 1 or len(dict(pairs)) < len(pairs):
        raise UntraceableError(_UNKNOWN)
    return LongRope(lengths.pop(), dict(pairs))
