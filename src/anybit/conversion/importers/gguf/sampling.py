"""From a GGUF file's `general.sampling.*` to generation_config.json."""

import warnings
from typing import Any

from anybit.conversion.importers.gguf.header import Header

_PREFIX = "general.sampling"
_LACKING = ("mirostat", "xtc_probability")


def read_sampling(h: Header) -> dict[str, Any]:
    """llama.cpp's converter copies them from that file, so what is absent has its defaults."""
    settings: dict[str, Any] = {}
    if (key := f"{_PREFIX}.top_k") in h.values:
        settings["top_k"] = max(0, h.get(key, int))
    for theirs, ours in (("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p")):
        if (key := f"{_PREFIX}.{theirs}") in h.values:
            settings[ours] = 0.0 if h.get(key, float) <= 0 else h.number(key)
            if theirs != "temp" and settings[ours] > 1:
                raise h.damaged(f"{key} is {settings[ours]}")
    # The converter drops `do_sample`, and llama.cpp always samples above a temperature of 0.
    settings = (
        {"do_sample": True, **settings} if settings and settings.get("temperature") != 0 else {}
    )
    if (key := f"{_PREFIX}.penalty_repeat") in h.values and h.values.get(
        f"{_PREFIX}.penalty_last_n"
    ) != 0:
        settings["repetition_penalty"] = h.number(key)
    if banned := h.items("tokenizer.ggml.suppress_tokens", int, []):
        settings["suppress_tokens"] = banned
    for name in _LACKING:
        if h.values.get(f"{_PREFIX}.{name}"):
            warnings.warn(
                f"The file asks for {_PREFIX}.{name}, which anybit samples without.", stacklevel=1
            )
    return settings
