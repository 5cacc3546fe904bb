"""Finds a decoder's blocks, attention and MLP by how they are built, whatever they are named."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from torch import nn

from anybit.errors import InputError
from anybit.nn.convert import is_transposed

# Only a part that mixes positions needs to be told about the others.
_SEQUENCE_ARGUMENTS = {"attention_mask", "mask", "past_key_values", "layer_past", "cache_params"}


@dataclass(frozen=True)
class DecoderBlock:
    """Where a block holds its MLP's layers loose, as OPT's does, `mlp` is a Sequential of them."""

    name: str
    module: nn.Module
    attention: nn.Module | None
    mlp: nn.Module | None


def decoder_blocks(model: nn.Module) -> list[DecoderBlock]:
    """In order. Of a model that also sees or hears, those of its language model."""
    if not isinstance(model, nn.Module):
        raise InputError(f"decoder_blocks takes an nn.Module, not {type(model).__name__}.")
    stacks: dict[str, list[DecoderBlock]] = {}
    for name, module in model.named_modules():
        is_nested = any(name.startswith(f"{outer}.") for outer in stacks)
        if isinstance(module, nn.ModuleList) and not is_nested:
            blocks = [_describe(f"{name}.{at}".lstrip("."), each) for at, each in enumerate(module)]
            if any(block.attention is not None for block in blocks):
                stacks[name] = blocks
    if not stacks:
        raise InputError(
            f"{type(model).__name__} has no list of blocks with attention. "
            "Pass a Transformers decoder."
        )
    homes = _token_embedding_names(model)

    def nearness(name: str) -> int:
        return max((_shared_depth(name, each) for each in homes), default=0)

    # Where an encoder is as near, the decoder comes later.
    return stacks[max(reversed(stacks), key=nearness)]


def _shared_depth(first: str, second: str) -> int:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _token_embedding_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    sizes = {name: each.num_embeddings for name, each in modules if isinstance(each, nn.Embedding)}
    vocabulary = max(sizes.values(), default=0)
    with contextlib.suppress(AttributeError, NotImplementedError):
        vocabulary = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    return [name for name, size in sizes.items() if size == vocabulary]


def _describe(name: str, block: nn.Module) -> DecoderBlock:
    parts = list(_parts(block))
    large = [each for each in parts if not _is_linear(each) and _has_matrices(each)]
    attention = next((each for each in large if _mixes_positions(each)), None)
    others = [each for each in large if not _mixes_positions(each)]
    if others:
        return DecoderBlock(name, block, attention, max(others, key=_weight_count))
    loose = [each for each in parts if _is_linear(each)]
    if len(loose) != 2:
        return DecoderBlock(name, block, attention, None)
    activations = [
        each
        for each in parts
        if "activation" in type(each).__module__ and not isinstance(each, nn.MultiheadAttention)
    ]
    return DecoderBlock(name, block, attention, nn.Sequential(loose[0], *activations[:1], loose[1]))


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts(child) if isinstance(child, nn.ModuleList) else [child]


def _is_linear(module: nn.Module) -> bool:
    """PEFT's wrappers too."""
    layer = getattr(module, "base_layer", module)
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def _has_matrices(module: nn.Module) -> bool:
    return any(each.dim() > 1 for each in module.parameters())


def _weight_count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _mixes_positions(module: nn.Module) -> bool:
    takes = inspect.signature(module.forward).parameters
    return isinstance(module, nn.MultiheadAttention) or not _SEQUENCE_ARGUMENTS.isdisjoint(takes)
