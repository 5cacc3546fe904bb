import pytest
import torch
from oracle import decode
from torch import nn

from anybit.formats import Scheme
from anybit.formats.state import to_state
from anybit.quantization.distil.trainable import Trainable
from anybit.quantization.plan import Target, grid_for


def with_gradients(scheme):
    """A matrix after one product and one lookup, and the loss that they stand for."""
    target = Target({"layer": nn.Linear(70, 20)}, grid_for(scheme))
    matrix = Trainable(target, target.grid.fit(torch.randn(20, 70), None))
    matrix.repack()
    x, gradient = torch.randn(9, 70), torch.randn(9, 20)
    indices, looked_up = torch.tensor([3, 7, 3]), torch.randn(3, 70)
    matrix.add_product_gradient(x, gradient)
    matrix.add_lookup_gradient(indices, looked_up)

    def loss():
        values = decode(to_state("weight", matrix.spec, matrix.parts()))
        return (x.double() @ values.T * gradient).sum() + (values[indices] * looked_up).sum()

    return matrix, loss


@pytest.mark.parametrize(
    ("format", "group_size", "offsets"),
    [("any3", 32, True), ("int5", 64, False), ("nf4", None, False)],
)
def test_training_gradients_match_the_change_in_the_decoded_matrix(format, group_size, offsets):
    matrix, loss = with_gradients(Scheme(format, group_size, offsets))
    for name, latent in matrix.latents.items():
        step = -latent.sign() if name != "row_scales" else 1e-4 * torch.randn_like(latent)
        before = loss()
        latent += step
        assert loss() - before == pytest.approx((latent.grad * step).sum().item(), rel=0.05), name
        latent -= step
