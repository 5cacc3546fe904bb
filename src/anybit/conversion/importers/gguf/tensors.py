"""From a GGUF file's tensors to Transformers', undoing what llama.cpp's converter did to them.

Rows and columns move with their codes and scales, so nothing is rounded on the way.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from anybit.conversion.importers.gguf.architectures import Architecture, split_name
from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES, read_matrix, read_values
from anybit.conversion.importers.gguf.header import Header, Place
from anybit.conversion.importers.gguf.rearranged import Joined, with_columns
from anybit.conversion.importers.gguf.rope import ROPE_TENSORS
from anybit.conversion.importers.gguf.swaps import Swap, Swaps
from anybit.conversion.matrices import Matrix

# The ends of Transformers' keys.
_NORMS = ("norm.weight", "norm_1.weight", "norm_2.weight")
_VECTORS = (*_NORMS, ".bias", "A_log", "dt_bias", "sinks", "scale", "layer_scalar")
_NEVER_CODED = (*_VECTORS, "conv1d.weight", "_proj_bias", "shared_expert_gate.weight")
# Those of a layer that reads another's cache, which some checkpoints keep all the same.
_KEYS_AND_VALUES = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


class ModelTensors:
    """`places` has the parts in the file of each tensor, under Transformers' key."""

    def __init__(self, header: Header, architecture: Architecture, config: Mapping[str, Any]):
        self._header, self._architecture, self._config = header, architecture, config
        self._swaps = Swaps(architecture, config)
        parts: dict[str, dict[str, Place]] = defaultdict(dict)
        for name, place in header.tensors.items():
            for own, expert, part in self._separated(name, place):
                if not self._is_unused(own):
                    key = architecture.key_of(own, config["num_hidden_layers"])
                    leaf, found = split_name(own)[1], parts[key.format(expert)]
                    if ("{}" in key) == (expert is None) or leaf in found:
                        raise header.damaged(f"{name} does not fit the other tensors")
                    found[leaf] = part
        self.places = {key: self._in_order(key, own) for key, own in parts.items()}

    def read(self, key: str) -> Matrix | Tensor:
        place, *others = self.places[key]
        if others:
            return self._joined(key, place, *others)
        rows = columns = None
        if swap := self._swaps.of_rows(key):
            rows = self._sources(key, swap, place.shape[0])
        if swap := self._swaps.of_columns(key):
            columns = self._sources(key, swap, place.shape[1])
        if place.kind.name in FLOAT_TYPES or key.endswith(_NEVER_CODED):
            values = _values(place) if rows is None else _values(place)[rows]
            return self._restored(key, values if columns is None else values[:, columns])
        data = place.read() if rows is None else place.read()[rows]
        matrix = read_matrix(key, place.kind, data, place.shape[1])
        return matrix if columns is None else with_columns(matrix, columns)

    def _separated(self, name: str, place: Place) -> Iterator[tuple[str, int | None, Place]]:
        """Each expert apart, and what the converter may fuse under the names of its parts."""
        if name.endswith("_exps.weight"):
            count = self._config.get("num_local_experts") or self._config.get("num_experts")
            if len(place.shape) != 3 or place.shape[0] != count:
                raise self._misshapen(name, place)
            for expert, slab in enumerate(place.split([1] * place.shape[0])):
                for own, part in self._unfused(name, replace(slab, shape=slab.shape[1:])):
                    yield own, expert, part
        else:
            yield from ((own, None, part) for own, part in self._unfused(name, place))

    def _unfused(self, name: str, place: Place) -> list[tuple[str, Place]]:
        layer, leaf = split_name(name)
        (module, _, kind), rows = leaf.rpartition("."), place.shape[0]
        attention, recurrence = (
            self._header.tensors.get(f"blk.{layer}.{each}.weight")
            for each in ("attn_output", "ssm_out")
        )
        model_type = self._architecture.model_type
        if module == "attn_qkv" and attention and model_type != "phi3":
            is_gated = "linear_num_key_heads" in self._config
            queries = attention.shape[-1] * (1 + is_gated)
            keys = (rows - queries) // 2
            sizes = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        elif module == "attn_qkv_gate" and recurrence:
            sizes = {"attn_qkv": rows - recurrence.shape[-1], "attn_gate": recurrence.shape[-1]}
        elif module == "ssm_beta_alpha":
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
        elif module == "ffn_gate_up_exps" and model_type != "gpt_oss":  # whose rows may alternate
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
        else:
            return [(name, place)]
        has_rows = len(place.shape) > 1 or place.kind.name in FLOAT_TYPES
        if min(sizes.values()) < 1 or sum(sizes.values()) != rows or not has_rows:
            raise self._misshapen(name, place)
        names = [f"blk.{layer}.{each}.{kind}" for each in sizes]
        return list(zip(names, place.split(list(sizes.values())), strict=True))

    def _is_unused(self, name: str) -> bool:
        (layer, leaf), layers = split_name(name), self._config["num_hidden_layers"]
        if layer is None:
            return name in ROPE_TENSORS
        if layer >= layers:
            return layer < self._header.count(f"{self._header.architecture}.block_count")
        is_sharing = layer >= layers - self._config.get("num_kv_shared_layers", 0)
        return is_sharing and leaf in _KEYS_AND_VALUES

    def _in_order(self, key: str, parts: Mapping[str, Place]) -> list[Place]:
        for place in parts.values():
            is_one_row = key.endswith("shared_expert_gate.weight") and len(place.shape) == 1
            if len(place.shape) != (1 if is_one_row or key.endswith(_VECTORS) else 2):
                raise self._misshapen(key, place)
        if key.endswith("in_proj_qkvz.weight") and list(parts) != ["ssm_in.weight"]:
            names = ["attn_qkv.weight", "attn_gate.weight"]
        elif key.endswith("gate_up_proj_bias"):
            names = ["ffn_gate_exps.bias", "ffn_up_exps.bias"]
        else:
            return list(parts.values())
        if parts.keys() != set(names):
            raise self._header.damaged(f"it lacks {' or '.join(names)} for {key}")
        return [parts[each] for each in names]

    def _sources(self, key: str, swap: Swap, count: int) -> Tensor:
        if swap.size != count:
            raise self._header.damaged(f"{key} has a side of {count}, which does not fit its heads")
        return swap.sources()

    def _restored(self, key: str, values: Tensor) -> Tensor:
        if key.endswith("A_log"):  # the file has -exp(A_log)
            if not ((values < 0) & values.isfinite()).all():
                raise self._header.damaged(f"{key} is of a decay that is not negative")
            return values.double().neg().log().float()
        if key.endswith("conv1d.weight"):
            return values[:, None]
        if key.endswith("shared_expert_gate.weight"):
            return values.view(1, -1)
        return values.float() - 1 if self._architecture.adds_one_to(key) else values

    def _joined(self, key: str, first: Place, second: Place) -> Matrix | Tensor:
        if key.endswith("gate_up_proj_bias"):
            if first.shape != second.shape:
                raise self._misshapen(key, second)
            return torch.stack([_values(first).float(), _values(second).float()], -1).flatten(1)
        # Qwen3-Next has each key head's q, k, v and z together, where the file has all of each.
        config, groups = self._config, self._config["linear_num_key_heads"]
        keys = groups * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        if (first.shape, second.shape[0]) != ((2 * keys + values, second.shape[1]), values):
            raise self._misshapen(key, first)
        ends = list(accumulate([keys, keys, values]))
        runs = torch.arange(ends[-1] + values).tensor_split(ends)
        rows = torch.cat([each.view(groups, -1) for each in runs], 1).flatten()
        if {first.kind.name, second.kind.name} & FLOAT_TYPES.keys():
            return torch.cat([_values(first), _values(second)])[rows]
        cols = first.shape[1]
        if first.kind == second.kind:
            return read_matrix(
                key, first.kind, torch.cat([first.read(), second.read()])[rows], cols
            )
        parts = [read_matrix(key, each.kind, each.read(), cols) for each in (first, second)]
        return Joined(key=key, label="+".join(each.label for each in parts), parts=parts, rows=rows)

    def _misshapen(self, name: str, place: Place) -> Exception:
        return self._header.damaged(f"{name} would have shape {list(place.shape)}")


def _values(place: Place) -> Tensor:
    return read_values(place.kind, place.read()).view(place.shape)
