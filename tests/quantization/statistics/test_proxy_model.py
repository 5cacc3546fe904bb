import torch
from oracle import relative_error
from torch import nn

from anybit import QuantConfig
from anybit.quantization.plan import plan
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.workspace import Fingerprint, Workspace


def test_the_proxy_is_close_in_both_directions_for_rows_of_any_size():
    layer, gradient = nn.Linear(75, 40).requires_grad_(False), torch.randn(9, 40)
    layer.weight.normal_()[:3] *= torch.tensor([[0], [1e-20], [5]])
    with Workspace() as workspace:
        workspace.open(Fingerprint())
        proxy = ProxyModel(targets := plan(layer, QuantConfig()), workspace)
        found = proxy.matrix(targets[0]).dequantize()
        assert relative_error(proxy.pass_back(targets[0], gradient), gradient @ layer.weight) < 0.04
    assert not found[0].any() and max(map(relative_error, found[1:], layer.weight[1:])) < 0.035
