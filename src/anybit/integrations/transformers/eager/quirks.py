"""The types whose module does not simply go on from its cache. tests/every_route.py finds them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CACHE_KEYS = {"rwkv": "state"}
# Their prompts cannot be cut: a token sees later ones, or the module reads all of them again.
READ_WHOLE = frozenset({"cpmant", "prophetnet", "reformer", "xlm", "xlnet"})
# Given several tokens at once, they forget their recurrent state.
CONTINUE_SINGLY = frozenset({"recurrent_gemma", "zamba"})
# So do these, but for the tokens whose states the cache asks to see.
_SCAN_FROM_ZERO = frozenset({"falcon_mamba", "jamba", "mamba"})
# State that the layers keep themselves. Between steps, it is this attribute of the cache.
_IN_LAYERS = {"recurrent_gemma": ("conv1d_state", "recurrent_states")}
LAYER_STATES = "anybit_layer_states"


@contextmanager
def continuing(module: Any, cache: Any, count: int) -> Iterator[None]:
    """For a pass that adds `count` tokens to the cache. That is 0 if the cache is empty."""
    kind = module.config.model_type
    if kind in _SCAN_FROM_ZERO and count > 1:
        cache.get_recurrent_states_to_keep = lambda layer: count
        try:
            yield
        finally:
            del cache.get_recurrent_states_to_keep
    elif kind in _IN_LAYERS:
        places = [
            (layer, name)
            for layer in module.modules()
            for name in _IN_LAYERS[kind]
            if hasattr(layer, name)
        ]
        states = getattr(cache, LAYER_STATES, [None] * len(places))
        for (layer, name), state in zip(places, states, strict=True):
            setattr(layer, name, state)
        yield
        setattr(cache, LAYER_STATES, [getattr(*each) for each in places])
    else:
        yield
