import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FORMATS, decode

import anybit
from anybit.backends.cpu import kernels as cpu
from anybit.backends.torch import reference
from anybit.formats.codes import pack_codes, unpack_codes


@given(
    format=st.sampled_from(FORMATS),
    group_size=st.sampled_from([32, 64, 128, None]),
    offsets=st.booleans(),
    rows=st.integers(1, 40),
    cols=st.integers(1, 300),
)
def test_backends_and_the_specification_agree(format, group_size, offsets, rows, cols):
    offsets = offsets and format.startswith(("any", "int"))
    weight = torch.randn(rows, cols, generator=torch.Generator().manual_seed(rows * cols))
    q = anybit.quantize_tensor(weight, format, group_size, offsets=offsets)
    state, spec, parts = q._state("weight"), q._spec, q._parts()
    torch.testing.assert_close(q.dequantize().double(), decode(state), rtol=1e-6, atol=1e-6)
    stored = sum(each.nbytes for key, each in state.items() if key != "weight_spec")
    assert q.bits_per_weight == pytest.approx(8 * stored / weight.numel())
    assert state["weight"].shape != weight.shape
    x = torch.randn(3, cols)
    for backend in (cpu, reference):
        packed = backend.pack(spec, parts)
        torch.testing.assert_close(backend.unpack(spec, packed), parts, rtol=0, atol=0)
        assert torch.equal(backend.dequantize(spec, packed, torch.arange(rows)), q.dequantize())
        product = backend.linear(spec, packed, x, None, True)
        torch.testing.assert_close(
            product.double(), x.double() @ decode(state).T, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        ("any4", 4.25 + 160 / 1024),
        ("any3", 3.25 + 96 / 1024),
        ("int5", 5.25 + 32 / 1024),
        ("mx4", 4.25 + 2 / 1024),
    ],
)
def test_memory_holds_little_more_than_the_stated_bits(format, bits):
    q = anybit.quantize_tensor(torch.randn(256, 1024), format)
    assert q.bits_per_weight == pytest.approx(bits)
    assert q._packed.nbytes * 8 / q.numel() < bits + 0.1


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_fill_bytes_from_the_lowest_bit(bits):
    codes = torch.randint(2**bits, (1, 64))
    number = sum(code << bits * index for index, code in enumerate(codes[0].tolist()))
    packed = pack_codes(codes, bits)
    assert packed.numpy().tobytes() == number.to_bytes(8 * bits, "little")
    assert torch.equal(unpack_codes(packed, bits).long(), codes)
