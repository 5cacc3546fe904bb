from functools import partial

import pytest
import torch
from oracle import decode
from torch import nn

from anybit.formats import Scheme
from anybit.formats.state import to_state
from anybit.quantization.distil.table import TrainableTable
from anybit.quantization.distil.trellis import TrainableTrellis
from anybit.quantization.plan import Target, grid_for


def with_gradients(kind, scheme):
    """A matrix after one product and one lookup, and the loss that they stand for."""
    target = Target({"layer": nn.Linear(70, 20)}, grid_for(scheme))
    matrix = kind(target, target.grid.fit(torch.randn(20, 70), None))
    matrix.follow_latents()
    x, gradient = torch.randn(9, 70), torch.randn(9, 20)
    indices, looked_up = torch.tensor([3, 7, 3]), torch.randn(3, 70)
    matrix.add_product_gradient(x, gradient)
    matrix.add_lookup_gradient(indices, looked_up)
    weight, spec = matrix.weight.dequantize(), target.grid.spec(target.shape)
    seen = (matrix.multiply(x, lambda x: x @ weight.T) * gradient).sum()
    seen += (matrix.look_up(indices, lambda at: weight[at]) * looked_up).sum()
    if seen.requires_grad:
        seen.backward()

    def loss():
        values = decode(to_state("weight", spec, matrix.parts()))
        return (x.double() @ values.T * gradient).sum() + (values[indices] * looked_up).sum()

    return matrix, loss


@pytest.mark.parametrize(
    ("format", "group_size", "offsets"),
    [("any3", 32, True), ("int5", 64, False), ("nf4", None, False)],
)
def test_training_gradients_match_the_change_in_the_decoded_matrix(format, group_size, offsets):
    matrix, loss = with_gradients(TrainableTable, Scheme(format, group_size, offsets))
    for name, latent in matrix.latents.items():
        step = -latent.sign() if name != "row_scales" else 1e-4 * torch.randn_like(latent)
        before = loss()
        latent += step
        assert loss() - before == pytest.approx((latent.grad * step).sum().item(), rel=0.05), name
        latent -= step


@pytest.mark.parametrize("name", ["row_scales", "col_scales"])
def test_doubling_one_scale_of_a_trellis_adds_its_gradient_to_the_loss(name):
    matrix, loss = with_gradients(TrainableTrellis, Scheme("trellis3", None, False))
    latent, before, changes = matrix.latents[name], loss(), []
    for at in range(len(latent)):
        latent.data[at] = torch.tensor(2.0).log()
        changes.append(loss() - before)
        latent.data[at] = 0
    changes = torch.stack(changes)
    assert (latent.grad - changes).norm() < 1e-3 * changes.norm()


def test_a_trellis_in_training_computes_with_the_scales_that_will_be_stored():
    grid = grid_for(Scheme("trellis3", None, False))
    target = Target({"layer": nn.Linear(70, 20)}, grid)
    pruned = torch.randn(20, 70) * (torch.arange(20) > 0)[:, None]
    matrix = TrainableTrellis(target, grid.fit(pruned, None))
    for latent in matrix.latents.values():
        latent.data.normal_(std=0.1)
    matrix.follow_latents()
    stored = decode(to_state("weight", grid.spec(target.shape), matrix.parts())).float()
    weight = matrix.weight.dequantize()
    close = partial(torch.testing.assert_close, expected=stored, rtol=0, atol=1e-4)
    close(matrix.multiply(torch.eye(70), lambda x: x @ weight.T).T)
    close(matrix.look_up(torch.arange(20), lambda at: weight[at]))
