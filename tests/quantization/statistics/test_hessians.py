import pytest
import torch
from oracle import relative_error
from torch import nn
from torch.nn.functional import pad

from anybit import QuantConfig
from anybit.quantization.plan import plan
from anybit.quantization.statistics import outer_sum
from anybit.quantization.statistics.hessians import collect_hessians, load_hessian
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.statistics.sensitivity import measure_sensitivity
from anybit.quantization.workspace import Fingerprint, Workspace


def test_hessians_weigh_each_token_even_in_a_layer_that_two_blocks_share():
    shared = nn.Linear(230, 230)
    model = nn.Sequential(
        nn.Sequential(shared, nn.Tanh()), nn.Sequential(shared), nn.Linear(230, 8)
    )
    batches, targets = list(torch.randn(3, 50, 230) * 2), plan(model, QuantConfig())
    with Workspace() as workspace:
        workspace.open(Fingerprint())
        proxy = ProxyModel(targets, workspace)
        sensitivities = measure_sensitivity(model, targets, batches, proxy)
        collect_hessians(model, proxy, batches, sensitivities)
        found = load_hessian(0, torch.device("cpu"), workspace)
    sensitivity = sensitivities[targets[0].key]
    x = torch.cat([each for batch in batches for each in (batch, model[0](batch))]).double()
    weights = torch.cat([each for _, each in sensitivity.token_weights]).double()
    expected = x.T * weights.sqrt() @ x * weights.sum() / weights.sqrt().sum()
    assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize("has_int8", [False, True])
def test_outer_sums_equal_float64s_for_columns_of_any_size(monkeypatch, has_int8):
    monkeypatch.setattr(outer_sum, "_multiplies_int8", lambda: has_int8)
    x, weights = torch.randn(2900, 200) * torch.logspace(-8, 8, 200), torch.rand(2900)
    x[:, 5], total = 0, outer_sum.OuterSum(200, x.device)
    for some in torch.arange(2900).split([0, 3, 300, 2500, 97]):
        total.add(x[some], weights[some])
    expected = x.double().T * weights @ x.double()
    roots = expected.diagonal().sqrt().clamp(min=1e-30)
    found = torch.cat([pad(each, (0, 200 - each.shape[1])) for each in total.panels()])
    assert ((found - expected) / roots / roots[:, None]).tril().abs().max() < 0.005


class Gated(nn.Module):
    """Column 0 marks a few tokens that matter far more, and column 1 huge ones that do not."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return self.layer(x) * (1 + 50 * x[:, :1]) / (1 + x[:, 1:2])


def test_gradients_of_a_quarter_of_the_batches_give_the_hessian_of_all():
    model, batches, found = Gated(), torch.randn(16, 400, 32), []
    batches[:, :, :2] = 0
    batches[:, :8, 0], batches[:, -1, 1] = 1, 1e4
    batches[4:, :, 2] = batches[4:, :, 3]  # which the measured ones cannot show
    targets = plan(model, QuantConfig())
    for count in (16, 4):
        with Workspace() as workspace:
            workspace.open(Fingerprint())
            proxy = ProxyModel(targets, workspace)
            measured = measure_sensitivity(model, targets, list(batches[:count]), proxy, 16 - count)
            collect_hessians(model, proxy, list(batches), measured)
            found.append(load_hessian(0, torch.device("cpu"), workspace))
        assert measured[targets[0].key].tokens == 6400
    ratios = found[1].diagonal() / found[0].diagonal()
    assert 0.9 < ratios[0] < 1.1 and 0.2 < ratios[1] < 2 and 0.9 < ratios[2:].mean() < 1.1
    assert found[1][2, 3] > 0.25 * found[1][3, 3]
