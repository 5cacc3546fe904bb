"""Our plain fit against ggml's own quantizer, which `.ci/slow llama_cpp` installs."""

import ctypes
from pathlib import Path

import gguf
import pytest
import torch
from llama_programs import program

from anybit.quantization.rounding.foreign.gguf_grids import GGUF_GRIDS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ggml():
    folder = Path(program("llama-quantize")).resolve().parent
    paths = [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")]
    library = ctypes.CDLL(str(paths[0]))
    address, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = ctypes.c_int, *[address] * 2, *[count] * 3, address
    return library


@pytest.mark.parametrize("name", GGUF_GRIDS)
@pytest.mark.parametrize("spread", [0.3, 1.5])
def test_the_weighted_error_is_below_ggmls(ggml, name, spread):
    grid, kind = GGUF_GRIDS[name], gguf.GGMLQuantizationType[name]
    weight = 0.02 * torch.distributions.StudentT(8).sample((128, 1024))
    importance = (spread * torch.randn(1024)).exp()
    ours = grid.blocks(grid.fit(weight, importance))
    theirs = torch.zeros_like(ours)
    addresses = weight.data_ptr(), theirs.data_ptr()
    ggml.ggml_quantize_chunk(kind, *addresses, 0, *weight.shape, importance.data_ptr())

    def loss(blocks):
        errors = weight - torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
        return float((errors.square() @ importance).sum())

    assert 0.4 * loss(theirs) < loss(ours) < loss(theirs)
