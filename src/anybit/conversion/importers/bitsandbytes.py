"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8()."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Matrix
from anybit.conversion.source import FLOATS, Entry, Tensors, unsupported
from anybit.formats.spec import MAX_SIDE
from anybit.formats.state import damaged

_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 4096
_KNOWN = "nf4, fp4 and row-major int8"


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    for key, _, kind in [name.partition(_STATE) for name in tensors.left if _STATE in name]:
        yield _four_bits(tensors, key, kind)
    for key in tensors.stems(".absmax", ".quant_map"):
        raise damaged(f"{key}.quant_state", "is missing")
    for layer in tensors.stems(".SCB", ".weight_format"):
        yield _eight_bits(tensors, layer)


def _four_bits(tensors: Tensors, key: str, kind: str) -> Coded:
    if kind not in ("nf4", "fp4"):
        raise unsupported(f"bitsandbytes' type {kind!r}", _KNOWN)
    state = _settings(tensors, key + _STATE + kind)
    (rows, cols), block = state["shape"], state["blocksize"]
    # `quant_storage` may give the bytes any dtype.
    packed = tensors.take(key).flatten().view(torch.uint8)
    if len(packed) != -(-rows * cols // 2):
        raise damaged(key, f"has {len(packed):,} bytes, which is not {rows} by {cols} codes")
    codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[: rows * cols]
    table = tensors.take(f"{key}.quant_map", *FLOATS, shape=(16,)).float()
    if not 0 < table.abs().max() <= 1:
        raise damaged(f"{key}.quant_map", "does not lie between -1 and 1")
    sizes = _block_sizes(tensors, key, state, -(-rows * cols // block))
    # Blocks run on across rows, so a group is what every row's blocks have in common.
    width = math.gcd(block, cols)
    return Coded(
        key=key,
        label=kind.upper() + ", double" * ("nested_blocksize" in state),
        format=kind,
        codes=codes.view(rows, cols),
        scales=sizes[torch.arange(0, rows * cols, width) // block].view(rows, -1),
        group_size=width,
        table=table,
        may_refit=False,
    )


def _settings(tensors: Tensors, key: str) -> dict[str, Any]:
    text = tensors.take(key, torch.uint8).flatten()[:_MAX_STATE_BYTES]
    try:
        state: dict[str, Any] = json.loads(text.numpy().tobytes())
        shape = state["shape"]
        counts = [*shape, state["blocksize"], state.get("nested_blocksize", 1)]
        if "nested_blocksize" in state:
            state["nested_offset"] = float(state["nested_offset"])
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise damaged(key, "is not the JSON that bitsandbytes writes") from error
    if not all(type(each) is int and 0 < each <= MAX_SIDE for each in counts):
        raise damaged(key, f"has sizes that are not from 1 to {MAX_SIDE:,}")
    if len(shape) != 2:
        raise unsupported(f"{key}, a tensor of shape {shape}", "matrices")
    return state


def _block_sizes(tensors: Tensors, key: str, state: dict[str, Any], blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return tensors.take(f"{key}.absmax", *FLOATS, shape=(blocks,)).float()
    outer = torch.arange(blocks) // state["nested_blocksize"]
    codes = tensors.take(f"{key}.absmax", torch.uint8, shape=(blocks,))
    table = tensors.take(f"{key}.nested_quant_map", *FLOATS, shape=(256,)).float()
    scales = tensors.take(f"{key}.nested_absmax", *FLOATS, shape=(int(outer[-1]) + 1,)).float()
    offset = torch.tensor(state["nested_offset"], dtype=torch.float64).float()
    return table[codes.int()] * scales[outer] + offset


def _eight_bits(tensors: Tensors, layer: str) -> Coded:
    key, layout = f"{layer}.weight", f"{layer}.weight_format"
    if layout in tensors.left and tensors.take(layout, torch.uint8, shape=()).item():
        raise unsupported(f"bitsandbytes' int8 in the tiles of a GPU ({layout})", _KNOWN)
    rows, _ = tensors.shape(key, 2)
    return Coded(
        key=key,
        label="LLM.int8()",
        format="int8",
        codes=tensors.take(key, torch.int8).view(torch.uint8) ^ 128,
        scales=tensors.take(f"{layer}.SCB", *FLOATS, shape=(rows,)).float()[:, None] / 127,
        group_size=None,
    )
