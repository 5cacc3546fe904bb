"""int4 as compressed-tensors' pack-quantized, which is vLLM's W4A16."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit.checkpoint.shards import ShardWriter
from anybit.conversion.exporters.floats import FloatExporter, Outcome
from anybit.conversion.matrices import Coded, Matrix, Stored
from anybit.conversion.source import Source, word_count
from anybit.errors import InputError
from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes

# vLLM packs the linear layers of a model's blocks. It wants embeddings, heads and routers in float.
_IN_A_BLOCK = re.compile(r"\.[0-9]+\.")
_ROUTER = re.compile(r"\.(gate|\w*expert_gate)\.weight$|\.router\.")
_NEVER_PACKED = re.compile(r"embed|relative_attention_bias|(_gate|\.in_proj_[ab])\.weight$")


def is_router(key: str) -> bool:
    return bool(_ROUTER.search(key))


def is_packable(key: str) -> bool:
    return bool(_IN_A_BLOCK.search(key)) and not (is_router(key) or _NEVER_PACKED.search(key))


def packed_tensors(
    key: str, shape: tuple[int, int], words: Tensor, scales: Tensor
) -> dict[str, Tensor]:
    sides = torch.tensor(shape, device="cpu")
    return {f"{key}_packed": words, f"{key}_scale": scales, f"{key}_shape": sides}


def config_group(
    targets: list[str], bits: int, group_size: int | None, symmetric: bool = True
) -> dict[str, Any]:
    weights = {
        "num_bits": bits,
        "type": "int",
        "symmetric": symmetric,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size,
        "dynamic": False,
    }
    return {"targets": targets, "weights": weights, "input_activations": None}


def quantization_config(groups: Sequence[dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{at}": each for at, each in enumerate(groups)},
        "ignore": ignored,
    }


class CompressedTensorsExporter(FloatExporter):
    def __init__(self, source: Source, shards: ShardWriter, dtype: str | None) -> None:
        super().__init__(source, shards, dtype)
        self._ignored = {"lm_head"}  # which a tied checkpoint does not list
        self._first: Stored | None = None

    def add_matrix(self, matrix: Matrix) -> Outcome:
        if not is_packable(matrix.key):
            return super().add_matrix(matrix)
        if not (key := self.experts.separate_key(self.experts.published_key(matrix.key))):
            raise _refusal(f"{matrix.key}, since this model's experts are stored fused")
        stored = matrix.store()
        if stored is None:
            return super().add_matrix(matrix)
        self._check(stored)
        spec, parts = stored.spec, stored.parts
        scales = self.cast(key, parts["scales"] * parts["row_scales"][:, None], self.dtype)
        tensors = packed_tensors(key, spec.shape, _words(parts["codes"], spec.cols), scales)
        if spec.offsets:
            zeros = pad((8 - parts["offsets"]).to(torch.uint8).T, (0, -spec.rows % BLOCK))
            tensors[f"{key}_zero_point"] = _words(pack_codes(zeros, 4), spec.rows).T
        self.shards.add(tensors)
        written = Coded(
            key=key,
            label=matrix.label,
            format="int4",
            codes=unpack_codes(parts["codes"], 4)[:, : spec.cols],
            scales=scales.float(),
            group_size=spec.group_size,
            offsets=scales.float() * parts["offsets"] if spec.offsets else None,
        )
        return Outcome(spec.label, stored.codes_kept, matrix.distance(written.values))

    def add_floats(self, key: str, tensor: Tensor) -> None:
        if tensor.dim() == 2 and key.endswith(".weight"):
            for each in (key, self.experts.published_key(key)):
                self._ignored.add((self.experts.separate_key(each) or each).removesuffix(".weight"))
        super().add_floats(key, tensor)

    def finish(self) -> dict[str, Any]:
        if self._first is None:
            raise _refusal("a model with no int4 layer")
        spec = self._first.spec
        group = config_group(["Linear"], 4, spec.group_size, symmetric=not spec.offsets)
        entry = quantization_config([group], sorted(self._ignored))
        return super().finish() | {"quantization_config": entry}

    def _check(self, stored: Stored) -> None:
        key, spec = stored.key, stored.spec
        first = self._first = self._first or replace(stored, parts={})
        if spec.format != "int4":
            raise _refusal(f"{key}, which is {spec.format}")
        if self.is_conv1d(key):
            raise _refusal(f"{key}, which is a Conv1D and not a linear layer")
        if spec.rank:
            raise _refusal(f"{key}, which holds a merged adapter's low-rank term")
        if spec.permuted:
            raise _refusal(f"{key}, whose columns are permuted")
        if spec.cols % (spec.group_size or 1):
            raise _refusal(f"{key}, whose {spec.cols} columns are not groups of {spec.group_size}")
        if spec.offsets and not (spec.float16_scales and _are_zero_points(stored)):
            raise _refusal(f"{key}, whose offsets are not whole zero points")
        if spec.label != first.spec.label:
            raise _refusal(f"both {spec.label} ({key}) and {first.spec.label} ({first.key})")


def _are_zero_points(stored: Stored) -> bool:
    offsets, parts = stored.parts["offsets"], stored.parts
    is_whole = offsets.equal(offsets.round().clamp(-7, 8))
    return is_whole and parts["row_offsets"].equal(parts["row_scales"])


def _words(packed: Tensor, count: int) -> Tensor:
    """Our stream of codes is theirs too, but for the padding."""
    return packed.flatten(1).view(torch.int32)[:, : word_count(count, 4)]


def _refusal(what: str) -> InputError:
    return InputError(
        f"The export to compressed-tensors cannot hold {what}. It takes linear layers in int4, in "
        "whole groups of one size, as `anybit quantize --format int4` makes. Or use --to float."
    )
