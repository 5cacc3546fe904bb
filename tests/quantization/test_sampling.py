import pytest
import torch
from every_model import small_model

from anybit import QuantConfig
from anybit.integrations.transformers.sampling import SAMPLERS
from anybit.nn.experts import separate_experts
from anybit.quantization.calibration import sampling
from anybit.quantization.plan import plan
from anybit.quantization.statistics.proxy_model import ProxyModel
from anybit.quantization.workspace import Fingerprint, Workspace

slow = [pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3_5", "gpt_oss")]


@pytest.mark.usefixtures("little_calibration")
@pytest.mark.parametrize("kind", ["smollm3", *slow])
def test_a_traced_model_writes_natively_with_one_layer_in_memory(kind, monkeypatch):
    model, dropped = small_model(kind), set()
    monkeypatch.setattr(sampling, "_BATCH", 4)
    monkeypatch.setattr(sampling, "_MIN_P", 1)  # which leaves only the likeliest token
    monkeypatch.setattr(sampling, "_sample_eagerly", lambda *_: pytest.fail("It fell back."))
    monkeypatch.setattr(sampling, "drop_pages", lambda mapping, place: dropped.add(place))
    with torch.no_grad(), separate_experts(model), Workspace() as workspace:
        workspace.open(Fingerprint())
        proxy = ProxyModel(plan(model, QuantConfig()), workspace)
        windows = sampling.sample_windows(model, proxy, [[5], [6], [7], [8]], 1, SAMPLERS)
        texts = torch.stack(windows).view(4, -1)
        likeliest = model(texts[:, :-1]).logits.topk(3).indices
    assert (likeliest == texts[:, 1:, None]).any(-1).float().mean() > 0.8
    assert len(dropped) == model.config.get_text_config().num_hidden_layers
