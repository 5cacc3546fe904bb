import json

import pytest
import torch
from architectures import IDS, random_model
from oracle import relative_error
from test_optim import check_against_plain_torch

import anybit
from anybit.backends.triton import adamw
from anybit.tensor.quantized import linear_grouped

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("count", [1, 1300])
def test_the_fused_adamw_step_matches_plain_torch(count, device):
    check_against_plain_torch(adamw.adamw_step, count, 1e-3, device)


@pytest.mark.parametrize(
    ("formats", "dtype", "tolerance"),
    [
        (["any4"] * 3, torch.float32, 1e-5),
        (["int6"] * 3, torch.float16, 2e-3),
        (["any4", "int6", "any4"], torch.float16, 2e-3),
    ],
)
def test_a_grouped_product_and_its_gradient(formats, dtype, tolerance, quick):
    weights = [anybit.quantize_tensor(torch.randn(70, 100, device=quick), each) for each in formats]
    x, counts = torch.randn(70, 100, device=quick, dtype=dtype, requires_grad=True), [3, 0, 67]
    runs = zip(x.double().split(counts), weights, strict=True)
    wanted = torch.cat([run @ weight.dequantize().double().T for run, weight in runs])
    found = linear_grouped(x, weights, counts, "float")
    assert relative_error(found, wanted) < tolerance
    gradients = (torch.autograd.grad(y.double().square().mean(), x)[0] for y in (found, wanted))
    assert relative_error(*gradients) < 2 * tolerance


@pytest.mark.filterwarnings("ignore:The fit is unweighted")
def test_a_quantized_mixture_agrees_with_the_cpu(hardware):
    model = anybit.quantize(
        random_model("mixtral").to(hardware), anybit.QuantConfig(activations="float")
    )
    ours = model(torch.tensor([IDS[:50]], device=hardware)).logits.cpu()
    assert relative_error(ours, model.cpu()(torch.tensor([IDS[:50]])).logits) < 1e-3


def test_finetune_and_merge(hardware, anybit, tiny_llama, tmp_path):
    (data := tmp_path / "data.txt").write_text("One, two, three, four. " * 100)
    options = "--data", data, "--max-length", 64, "--steps", 30, "--learning-rate", 5e-3, "--json"
    first, last = json.loads(anybit("finetune", tiny_llama, *options, "-o", tmp_path / "a"))[
        "checks"
    ]
    assert last["held_out_loss"] < 0.7 * first["held_out_loss"]
    command = "merge", tiny_llama, tmp_path / "a", "-o", tmp_path / "b", "--data", data, "--json"
    report = json.loads(anybit(*command))
    assert report["kl_divergence"] < 0.1 * report["kl_divergence_without_adapter"]


def test_qlora_in_mixed_precision(hardware, quantized_llama):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM

    gradients = []
    for device in (hardware, torch.device("cpu")):
        model = AutoModelForCausalLM.from_pretrained(quantized_llama, device_map=device.type)
        torch.manual_seed(0)
        settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(prepare_model_for_kbit_training(model), settings).train()
        ids = torch.tensor([IDS[:200]], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device == hardware):
            model(ids, labels=ids).loss.backward()
        trained = (each.grad.flatten().cpu() for each in model.parameters() if each.requires_grad)
        gradients.append(torch.cat(list(trained)))
    assert relative_error(*gradients) < 0.15
