import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FORMATS, decode

from anybit.backends.cpu import kernels as cpu
from anybit.backends.torch import reference
from anybit.formats.spec import Spec
from anybit.formats.state import from_state, to_state
from anybit.tensor.fit import fit

FITTED = [name for name in FORMATS if name.startswith(("any", "int"))]


def restored(backend, spec, weight, importance):
    parts = spec.empty_parts()
    backend.fit(spec, weight, importance, parts)
    state = to_state("weight", spec, parts)
    from_state("weight", state)  # refuses values that a checkpoint may not hold
    return decode(state)


@pytest.mark.parametrize("format", FITTED)
@pytest.mark.parametrize(("group_size", "offsets"), [(32, False), (128, True), (None, False)])
def test_it_is_as_accurate_as_the_native_fit(format, group_size, offsets):
    spec = Spec(format, group_size, offsets, 24, 1000)
    weight, importance = torch.distributions.StudentT(5).sample(spec.shape), torch.randn(1000).exp()
    ours, native = (
        ((restored(each, spec, weight, importance) - weight).square() * importance).sum().sqrt()
        for each in (reference, cpu)
    )
    assert ours < 1.002 * native


@pytest.mark.parametrize("format", ["any4", "int6", "nf4", "mx4"])
def test_fitting_stays_on_the_weights_device_and_never_waits_for_it(format):
    """A meta tensor can neither be read nor be mixed with the CPU's."""
    spec = Spec(format, 64, format in FITTED, 20, 100)
    parts = fit(spec, torch.empty(spec.shape, device="meta"), torch.ones(100))
    assert {name: (tuple(each.shape), each.dtype) for name, each in parts.items()} == spec.parts
    assert all(each.is_meta for each in parts.values())


@settings(max_examples=25)
@given(
    format=st.sampled_from(FITTED),
    group_size=st.sampled_from([32, 64, 128, None]),
    offsets=st.booleans(),
    cols=st.integers(1, 150),
    size=st.sampled_from([1, 2.0**-80, 2.0**80]),
)
def test_degenerate_rows_of_any_size_are_kept(format, group_size, offsets, cols, size):
    weight = torch.zeros(4, cols)
    weight[1], weight[2, cols // 2], weight[3] = 2 * size, -4 * size, 1e-42
    spec = Spec(format, group_size, offsets, 4, cols)
    values = restored(reference, spec, weight, torch.ones(cols))
    torch.testing.assert_close(values, weight.double(), rtol=0.02, atol=0.02 * size)
    assert not values[0].any()
