"""Transformers' own `fp8`, as DeepSeek, Qwen and Mistral ship it: a scale for each block."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.conversion.matrices import Coded, Foreign, Matrix, powers_of_two
from anybit.conversion.source import FLOATS, Entry, Tensors, group_count, unpack_stream, unsupported
from anybit.errors import CheckpointError
from anybit.formats import BLOCK
from anybit.formats.state import damaged

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_ACTIVATION_SUFFIXES = ("activation_scale", ".input_scale", ".qscale_act", ".k_scale", ".v_scale")

Block = tuple[int, int]  # rows and columns


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    block = entry.get("weight_block_size") or [128, 128]
    if not isinstance(block, list) or [type(each) is int and each > 0 for each in block] != [1, 1]:
        raise CheckpointError(
            f"The weight_block_size in config.json is {block!r}, not two positive whole numbers. "
            "Repair it, or download the model again."
        )
    for key in list(tensors.left):
        if key in tensors.left and tensors.files.dtype(key) in (*FP8, torch.int8):
            scales = _take_scales(tensors, key)
            yield from _matrices(tensors, key, scales, (block[0], block[1]))
    tensors.drop(*[key for key in tensors.left if key.endswith(_ACTIVATION_SUFFIXES)])


def _take_scales(tensors: Tensors, key: str) -> Tensor:
    stem = key.removesuffix(".weight")
    names = f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight"
    name = next((each for each in names if each in tensors.left), names[0])
    return as_factors(tensors.take(name, *FLOATS, *_EXPONENTS))


def as_factors(scales: Tensor) -> Tensor:
    """In fp32. Those of one byte are exponents."""
    return powers_of_two(scales.view(torch.uint8)) if scales.dtype in _EXPONENTS else scales.float()


def _matrices(tensors: Tensors, key: str, scales: Tensor, block: Block) -> Iterator[Matrix]:
    data = tensors.take(key)
    if data.dim() == 2:
        yield matrix(key, data, scales, block)
    elif data.dim() == 3 and scales.shape[:1] == data.shape[:1]:
        for expert, own in enumerate(zip(data, scales, strict=True)):
            yield from tensors.experts.split(matrix(key, *own, block), expert)
    else:
        raise damaged(key, f"has shape {list(data.shape)}, which its scales do not fit")


def matrix(key: str, data: Tensor, scales: Tensor, block: Block) -> Matrix:
    """`data` is FP8, or pairs of FP4 in bytes."""
    if data.dtype not in FP8:
        return _mxfp4(key, data, scales)
    scaled = _Scaled.of(key, data, scales, block)
    return Foreign(key=key, label="FP8", size=(len(data), data.shape[1]), bits=8, read=scaled.read)


@dataclass(frozen=True)
class _Scaled:
    data: Tensor
    scales: Tensor
    row_blocks: Tensor
    col_blocks: Tensor

    @classmethod
    def of(cls, key: str, data: Tensor, scales: Tensor, block: Block) -> "_Scaled":
        """The scales' shape tells the blocks, since one checkpoint may have several sizes."""
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        if scales.dim() != 2 or not scales.numel():
            raise damaged(key, f"has scales of shape {list(scales.shape)}")
        blocks = []
        for length, count, stated in zip(data.shape, scales.shape, block, strict=True):
            if count != group_count(length, stated) and length % count:
                raise damaged(key, f"has shape {list(data.shape)}, which its scales do not fit")
            size = stated if count == group_count(length, stated) else length // count
            blocks.append(torch.arange(length) // size)
        return cls(data, scales, *blocks)

    def read(self, rows: slice) -> Tensor:
        return self.data[rows].float() * self.scales[self.row_blocks[rows]][:, self.col_blocks]


def _mxfp4(key: str, data: Tensor, scales: Tensor) -> Matrix:
    rows, cols = len(data), 2 * data.shape[1]
    is_power = scales.equal(scales.log2().round().exp2())
    if scales.shape != (rows, group_count(cols, BLOCK)) or not is_power:
        raise unsupported(f"the bytes of {key}", "FP8, and FP4 with an exponent for each 32")
    codes = unpack_stream(data, 4, cols)
    return Coded(key=key, label="MXFP4", format="mx4", codes=codes, scales=scales, group_size=BLOCK)
