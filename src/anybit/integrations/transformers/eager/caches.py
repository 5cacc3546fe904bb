"""Copies, shortens and measures Transformers' caches.

Full attention only ever appends to its keys and values, and does so in a new tensor. So copies
share those, and a shorter cache is a slice. Any other state must be copied when it is current.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from transformers import cache_utils as kinds

from anybit.integrations.transformers.eager.quirks import LAYER_STATES

_APPENDING = (kinds.DynamicLayer, kinds.LinearAttentionAndFullAttentionLayer)


def holds_only_keys(cache: Any, windows: bool = False) -> bool:
    """And values: whether all its layers have full attention, or with `windows` either kind."""
    plain = [kinds.DynamicLayer, kinds.DummyLayer] + [kinds.DynamicSlidingWindowLayer] * windows
    is_usual = type(cache) is kinds.DynamicCache and not hasattr(cache, LAYER_STATES)
    return is_usual and all(type(each) in plain for each in cache.layers)


def can_crop(cache: Any, length: int) -> bool:
    """A sliding window can be cropped until it begins to slide."""
    return holds_only_keys(cache, windows=True) and all(
        each.keys.shape[-2] == length for each in _attending(cache)
    )


def cropped(cache: Any, removed: int) -> Any:
    """A copy without that many of its last tokens."""
    shared = {id(each): each for layer in _attending(cache) for each in (layer.keys, layer.values)}
    copy = deepcopy(cache, shared)
    for layer in _attending(copy):
        layer.crop(-removed)
    return copy


def snapshot(cache: Any, length: int) -> Any:
    """A copy without what `restored` can take from a later state of the same cache."""
    layers = [
        each
        for each in _attending(cache)
        if type(each) in _APPENDING and each.keys.shape[-2] == length
    ]
    return deepcopy(cache, {id(each): None for own in layers for each in (own.keys, own.values)})


def restored(saved: Any, length: int, later: Any) -> Any:
    cache = deepcopy(saved)
    for layer, source in zip(_layers(cache), _layers(later), strict=True):
        if type(layer) in _APPENDING and layer.is_initialized and layer.keys is None:
            layer.keys, layer.values = source.keys[..., :length, :], source.values[..., :length, :]
    return cache


def cache_bytes(cache: Any) -> int:
    storages = (each.untyped_storage() for each in _tensors(cache, set()))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _layers(cache: Any) -> list[Any]:
    return list(getattr(cache, "layers", ()))


def _attending(cache: Any) -> list[Any]:
    layers = [each for each in _layers(cache) if getattr(each, "keys", None) is not None]
    return [each for each in layers if each.keys.dim() > 1]


def _tensors(holder: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif id(holder) not in seen and not isinstance(holder, nn.Module | type):
        seen.add(id(holder))
        own = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for each in holder if isinstance(holder, list | tuple) else own.values():
            yield from _tensors(each, seen)
