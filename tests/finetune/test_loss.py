import pytest
import torch
from architectures import random_model

import anybit
from anybit.finetune import loss
from anybit.finetune.data import IGNORED, Sample, padded


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_the_chunked_loss_is_the_models_own_with_few_logits_at_once(name, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", {"cpu": 1})
    model, sizes = random_model(name).requires_grad_(False), []
    trained = next(each for key, each in model.named_parameters() if ".0.mlp" in key)
    trained.requires_grad_()
    samples = [Sample(torch.randint(101, (n,)), torch.arange(n) > 3) for n in (50, 20)]
    wanted = 0
    for each in samples:
        labels = each.ids.where(each.is_learned, IGNORED)
        wanted += model(each.ids[None], labels=labels[None]).loss * each.learned
    model.lm_head.register_forward_hook(lambda _, x, y: sizes.append(y.shape[:-1].numel()))
    found = loss.ChunkedLoss(model)(*padded(samples))
    assert max(sizes) == 16
    torch.testing.assert_close(found, wanted)
    gradients = (torch.autograd.grad(each / 3, trained) for each in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_refused():
    model = random_model("llama")
    model.register_forward_hook(lambda _, x, output: output.logits.mul_(2) is None or None)
    with pytest.raises(anybit.AnybitError, match="makes its logits in a way"):
        loss.ChunkedLoss(model)(torch.ones(1, 4).long(), torch.ones(1, 4).long())
