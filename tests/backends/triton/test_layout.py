import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FORMATS, TRELLISES, decode

import anybit
from anybit.backends.triton import layout


@settings(max_examples=60)
@given(
    format=st.sampled_from(FORMATS),
    group_size=st.sampled_from([32, 64, 128, None]),
    offsets=st.booleans(),
    rows=st.integers(1, 40),
    cols=st.integers(1, 300),
    size=st.sampled_from([2.0**-60, 1, 2.0**60]),
)
def test_packing_loses_nothing_and_the_unit_fits_fp16(
    format, group_size, offsets, rows, cols, size
):
    weight = torch.randn(rows, cols, generator=torch.Generator().manual_seed(rows * cols)) * size
    q = anybit.quantize_tensor(weight, format, group_size, offsets=offsets and format[0] in "ai")
    packed = layout.pack(q._spec, q._parts())
    torch.testing.assert_close(layout.unpack(q._spec, packed), q._parts(), rtol=0, atol=0)
    assert len(packed) < q.nbytes + 1024
    largest = decode(q._state("weight")).abs().max() / packed[-4:].view(torch.float32)
    assert 2**8 < largest < 2**15


@settings(max_examples=20)
@given(
    format=st.sampled_from(TRELLISES),
    rows=st.integers(1, 9),
    cols=st.integers(1, 100),
    size=st.sampled_from([0, 2.0**-60, 1, 2.0**60]),
)
def test_packing_a_trellis_loses_nothing(format, rows, cols, size):
    q = anybit.quantize_tensor(torch.randn(rows, cols) * size, format)
    packed = layout.pack(q._spec, q._parts())
    torch.testing.assert_close(layout.unpack(q._spec, packed), q._parts(), rtol=0, atol=0)
    assert len(packed) < q.nbytes + 1024
