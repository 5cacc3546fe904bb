"""The survey, the Hessians and the gradients of distillation, against plain autograd."""

import pytest
import torch
from oracle import decode, relative_error
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.integrations.transformers.models import load_model
from anybit.quantization.distil.trainable import Trainable
from anybit.quantization.plan import plan
from anybit.quantization.statistics.hessians import collect_hessians, load_hessian
from anybit.quantization.statistics.proxy_model import RoughCopy
from anybit.quantization.statistics.sensitivity import survey
from anybit.quantization.workspace import Fingerprint, Workspace


def test_sensitivity_predicts_the_divergence_that_noise_adds(tiny_llama):
    model, batches = load_model(tiny_llama), list(torch.randint(1, 257, (8, 4, 64)))
    targets = plan(model, QuantConfig())
    sensitivities, ids = survey(model, targets, batches), torch.cat(batches)
    with torch.no_grad():
        p = model(ids).logits.log_softmax(-1)
        for target in targets[::3]:  # the first is the tied embedding
            noise, found = 1e-3 * torch.randn_like(target.parameter), sensitivities[target.key]
            target.parameter.add_(noise)
            measured = (p.exp() * (p - model(ids).logits.log_softmax(-1))).sum(-1).mean()
            target.parameter.sub_(noise)
            predicted = found.row_shares @ noise.square() @ found.columns / 2
            assert 0.75 < measured / predicted < 1.33, target.key


def test_running_blocks_again_to_save_memory_changes_nothing(tiny_llama, monkeypatch):
    batches = [(torch.randint(257, (2, 30)), torch.arange(30) < torch.tensor([[30], [9]]))]
    model, runs = load_model(tiny_llama), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    kept = survey(model, plan(model, QuantConfig()), batches)
    monkeypatch.setattr("anybit.quantization.statistics.gradients._WORTH_RECOMPUTING", 0)
    for key, found in survey(model, plan(model, QuantConfig()), batches).items():
        assert found.columns.equal(kept[key].columns) and found.columns.any()
        assert len(found.token_weights) == len(kept[key].token_weights) == 1
    assert len(runs) == 3 and "forward" not in vars(model.model.layers[0])


def test_padding_has_no_weight(tiny_llama):
    model, mask = load_model(tiny_llama), torch.arange(30) < torch.tensor([[30], [9]])
    batch = {"input_ids": torch.randint(257, (2, 30)), "attention_mask": mask}
    for found in survey(model, plan(model, QuantConfig()), [batch]).values():
        weights = found.token_weights[0][1].view(2, 30)
        assert weights[mask].any() and not weights[~mask].any()
    assert model.config.use_cache


def test_hessians_weigh_each_token_even_in_a_layer_that_two_blocks_share():
    shared = nn.Linear(230, 230)
    model = nn.Sequential(
        nn.Sequential(shared, nn.Tanh()), nn.Sequential(shared), nn.Linear(230, 8)
    )
    batches, targets = list(torch.randn(3, 50, 230) * 2), plan(model, QuantConfig())
    with Workspace() as workspace:
        workspace.open(Fingerprint())
        rough = RoughCopy(targets, workspace)
        rough.make()
        sensitivities = survey(model, targets, batches, rough)
        collect_hessians(model, rough, batches, sensitivities)
        found = load_hessian(0, torch.device("cpu"), workspace)
    sensitivity = sensitivities[targets[0].key]
    x = torch.cat([each for batch in batches for each in (batch, model[0](batch))]).double()
    weights = torch.cat([each for _, each in sensitivity.token_weights]).double()
    expected = x.T * weights.sqrt() @ x * weights.sum() / weights.sqrt().sum()
    assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize(
    ("format", "group_size", "offsets"),
    [("any3", 32, True), ("int5", 64, False), ("nf4", None, False)],
)
def test_training_gradients_match_the_change_in_the_decoded_matrix(format, group_size, offsets):
    weight = anybit.quantize_tensor(torch.randn(20, 70), format, group_size, offsets=offsets)
    matrix, x, gradient = Trainable(weight), torch.randn(9, 70), torch.randn(9, 20)
    indices, looked_up = torch.tensor([3, 7, 3]), torch.randn(3, 70)
    matrix.add_product_gradient(x, gradient)
    matrix.add_lookup_gradient(indices, looked_up)

    def loss():
        values = decode(matrix.weight()._state("weight"))
        return (x.double() @ values.T * gradient).sum() + (values[indices] * looked_up).sum()

    for name, latent in matrix.latents.items():
        step = -latent.sign() if name != "row_scales" else 1e-4 * torch.randn_like(latent)
        before = loss()
        latent += step
        assert loss() - before == pytest.approx((latent.grad * step).sum().item(), rel=0.05), name
        latent -= step
