import pytest
import torch
from torch.nn import functional

from anybit.backends.torch.formula import ACTIVATIONS
from anybit.backends.triton import rowwise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_match_torchs_on_columns_of_a_wider_value(kind, device):
    a, b = (torch.randn(2, 2200, device=device) * 8).chunk(2, 1)
    torch.testing.assert_close(rowwise.combine(kind, a, None), ACTIVATIONS[kind](a))
    expected = ACTIVATIONS[kind](a) * b
    torch.testing.assert_close(rowwise.combine(kind, a, b), expected, rtol=1e-5, atol=1e-4)
    assert torch.equal(rowwise.combine("add", a, b), a + b)


def test_norms_match_torchs_over_each_run(device):
    x, (weight, bias) = torch.randn(2, 90, device=device)[:, :60] + 3, torch.randn(2, 20).to(device)
    runs = x.unflatten(1, (3, 20))
    for own, expected in (
        (None, functional.rms_norm(runs, [20], weight, 0.1)),
        (bias, functional.layer_norm(runs, [20], weight, bias, 0.1)),
    ):
        torch.testing.assert_close(rowwise.norm(x, weight, own, 0.1), expected.flatten(1))
