import pytest
import torch
from oracle import decode

from anybit.formats import Scheme
from anybit.formats.state import to_state
from anybit.quantization.distil.trainable import Trainable
from anybit.quantization.rounding.table_grid import TableGrid


@pytest.mark.parametrize(
    ("format", "group_size", "offsets"),
    [("any3", 32, True), ("int5", 64, False), ("nf4", None, False)],
)
def test_training_gradients_match_the_change_in_the_decoded_matrix(format, group_size, offsets):
    grid = TableGrid(Scheme(format, group_size, offsets))
    matrix = Trainable(grid.spec((20, 70)), grid.fit(torch.randn(20, 70), None))
    x, gradient = torch.randn(9, 70), torch.randn(9, 20)
    indices, looked_up = torch.tensor([3, 7, 3]), torch.randn(3, 70)
    matrix.add_product_gradient(x, gradient)
    matrix.add_lookup_gradient(indices, looked_up)

    def loss():
        values = decode(to_state("weight", matrix.spec, matrix.parts()))
        return (x.double() @ values.T * gradient).sum() + (values[indices] * looked_up).sum()

    for name, latent in matrix.latents.items():
        step = -latent.sign() if name != "row_scales" else 1e-4 * torch.randn_like(latent)
        before = loss()
        latent += step
        assert loss() - before == pytest.approx((latent.grad * step).sum().item(), rel=0.05), name
        latent -= step
