"""A GGUF file, from which the config and the tokenizer come too."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from anybit.checkpoint.shards import write_json
from anybit.conversion.importers.gguf.architectures import Architecture, read_architecture
from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES, read_matrix, read_values
from anybit.conversion.importers.gguf.header import Header, Place
from anybit.conversion.importers.gguf.rope import ROPE_TENSORS
from anybit.conversion.importers.gguf.sampling import read_sampling
from anybit.conversion.importers.gguf.tokenizer import Vocabulary
from anybit.conversion.source import Item, Source

_ROTATED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def open_gguf(path: Path) -> Source:
    header = Header(path)
    architecture, config = read_architecture(header)
    vocabulary = Vocabulary(header)
    generation = vocabulary.special_ids | read_sampling(header)
    places: list[tuple[str, Place]] = []
    for name, place in header.tensors.items():
        if name not in ROPE_TENSORS:
            key = architecture.key_of(name, config["num_hidden_layers"])
            places += _each_expert(header, key, place, config)
    total, done = sum(place.bytes for _, place in places), 0

    def items() -> Iterator[Item]:
        nonlocal done
        for key, place in places:
            done += place.bytes
            yield _item(header, architecture, config, key, place)

    def write_side_files(folder: Path) -> None:
        write_json(folder / "generation_config.json", generation)
        vocabulary.write(folder)

    return Source(
        "gguf",
        config | vocabulary.special_ids,
        items(),
        lambda: done / total,
        write_side_files,
        sum(math.prod(place.shape) for _, place in places),
    )


def _each_expert(
    header: Header, key: str, place: Place, config: Mapping[str, Any]
) -> list[tuple[str, Place]]:
    is_vector = key.endswith(("norm.weight", ".bias"))
    count = config.get("num_local_experts") or config.get("num_experts")
    if "{}" not in key and len(place.shape) == (1 if is_vector else 2):
        return [(key, place)]
    if "{}" not in key or len(place.shape) != 3 or place.shape[0] != count:
        raise header.damaged(f"{key} would have shape {list(place.shape)}")
    first = replace(place, shape=place.shape[1:])
    return [
        (key.format(expert), replace(first, start=first.start + expert * first.bytes))
        for expert in range(place.shape[0])
    ]


def _item(
    header: Header, architecture: Architecture, config: Mapping[str, Any], key: str, place: Place
) -> Item:
    is_coded = len(place.shape) == 2 and place.kind.name not in FLOAT_TYPES
    data = place.read() if is_coded else read_values(place.kind, place.read()).view(place.shape)
    heads = _ROTATED.get(key.split(".")[-2])
    if heads and architecture.model_type in ("llama", "mixtral"):
        if len(data) != config[heads] * config["head_dim"] or config["head_dim"] % 2:
            raise header.damaged(f"{key} would have {len(data)} rows, which do not fit its heads")
        data = _unpaired(data, config[heads])
    if is_coded:
        return read_matrix(key, place.kind, data, place.shape[1])
    # Gemma's norms multiply by one more than their weights, and llama.cpp stores that sum.
    return key, data.float() - 1 if architecture.is_gemma and key.endswith("norm.weight") else data


def _unpaired(rows: Tensor, heads: int) -> Tensor:
    """In a Llama's head, llama.cpp rotates neighbouring rows, and Transformers the two halves."""
    return rows.view(heads, -1, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
