import torch
from oracle import relative_error
from torch import nn

from anybit import QuantConfig
from anybit.quantization.plan import plan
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
