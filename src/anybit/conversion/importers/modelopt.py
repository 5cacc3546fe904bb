"""NVIDIA's Model Optimizer: NVFP4 and FP8. A layer's tensors tell which it is."""

from collections.abc import Iterator

import torch
from torch import Tensor

from anybit.conversion.importers import fp8
from anybit.conversion.matrices import Coded, Foreign, Matrix
from anybit.conversion.source import FLOATS, Entry, Tensors, unpack_stream, unsupported
from anybit.formats.state import damaged

_ALGORITHMS = (
    *("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MIXED_PRECISION"),
)
_ACTIVATION_SUFFIXES = (
    *("input_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale", ".k_bias", ".v_bias"),
)
_FP8_BLOCK = 128, 128


def read(entry: Entry, tensors: Tensors) -> Iterator[Matrix]:
    layers = entry.get("quantized_layers")
    for each in (entry, *(layers.values() if isinstance(layers, dict) else ())):
        algorithm = each.get("quant_algo") if isinstance(each, dict) else each
        if str(algorithm).upper() not in _ALGORITHMS:
            raise unsupported(f"ModelOpt's quant_algo {algorithm!r}", ", ".join(_ALGORITHMS))
    for stem in tensors.stems("weight_scale", "weight_scale_2"):
        # A layer's scales are LAYER.weight_scale, and those of fused experts NAME_weight_scale.
        key = f"{stem}weight" if stem.endswith(".") else stem.removesuffix("_")
        if key in tensors.left and len(tensors.files.shape(key)) > 2:
            raise unsupported(f"{key}, which has over two sides", "a matrix for each expert")
        yield _with_input_scales(tensors, stem, _layer(tensors, key))
    tensors.drop(*[key for key in tensors.left if key.endswith(_ACTIVATION_SUFFIXES)])


def _layer(tensors: Tensors, key: str) -> Matrix:
    rows, width = tensors.shape(key, 2)
    data, scales = tensors.take(key, torch.uint8, *fp8.FP8), tensors.take(f"{key}_scale")
    if scales.dtype != torch.float8_e4m3fn:
        if scales.dim() == 4:  # [row blocks, 1, column blocks, 1]
            scales = scales.squeeze((1, 3))
        return fp8.matrix(key, data, fp8.as_factors(scales), _FP8_BLOCK)
    factor = tensors.take(f"{key}_scale_2", *FLOATS)
    groups = scales.shape[-1] if scales.shape[:-1] == (rows,) else 0
    if data.dtype != torch.uint8 or factor.numel() != 1 or not groups or 2 * width % groups:
        raise damaged(key, "and its scales do not have NVFP4's shapes")
    return Coded(
        key=key,
        label="NVFP4",
        format="fp4",
        codes=unpack_stream(data, 4, 2 * width),
        scales=scales.float() * factor.float().view(()),
        group_size=2 * width // groups,
    )


def _with_input_scales(tensors: Tensors, stem: str, matrix: Matrix) -> Matrix:
    """AWQ multiplies a layer's input by a factor for each column."""
    if (name := f"{stem}pre_quant_scale") not in tensors.left:
        return matrix
    factors = tensors.take(name, *FLOATS, shape=matrix.shape[1:]).float()

    def scaled(rows: slice) -> Tensor:
        return matrix.values(rows) * factors

    bits = 8 if matrix.label == "FP8" else 4
    return Foreign(key=matrix.key, label=matrix.label, size=matrix.shape, bits=bits, read=scaled)
