"""What users do with a whole model, on a GPU. The interpreter is too slow for it."""

import json
import subprocess
import sys

import pytest
import torch
from oracle import relative_error
from transformers import AutoModelForCausalLM

import anybit
from anybit import Engine, QuantConfig, SamplingParams
from anybit.integrations.transformers.quantize import quantize_to_folder

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("little_calibration")]


def load(folder, device, **settings):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device.type, **settings)


def logits(model):
    return model(torch.arange(1, 41, device=model.device)[None]).logits.detach().float().cpu()


@pytest.mark.parametrize(
    "settings",
    # In so small a model, headers and padding take several of the bits.
    [{"effort": "fast"}, {"effort": "balanced"}, {"effort": "best"}, {"bits": 9}]
    + [{"format": "trellis4", "effort": effort} for effort in ("fast", "balanced")],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_model_is_quantized_where_it_is(settings, hardware, tiny_llama, tmp_path):
    model = load(tiny_llama, hardware)
    original = logits(model)
    anybit.quantize(model, QuantConfig(**settings))
    assert {each.device for each in model.parameters()} == {hardware}
    assert relative_error(logits(model), original) < 0.25
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved", hardware)), logits(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_model_is_quantized_as_it_loads_and_moves_to_the_cpu(dtype, hardware, tiny_llama):
    model = load(tiny_llama, hardware, dtype=dtype, quantization_config=QuantConfig())
    ours = logits(model)
    assert relative_error(ours, logits(load(tiny_llama, hardware))) < 0.25
    assert model.generate(torch.tensor([[5, 6]], device=hardware), max_new_tokens=3).shape == (1, 5)
    assert relative_error(logits(model.cpu()), ours) < 0.06


def test_the_command_quantizes_on_the_gpu_for_the_engine(hardware, tiny_llama, tmp_path):
    quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(bits=5, effort="balanced"))
    engine = Engine.from_pretrained(tmp_path / "out")
    (completion,) = engine.generate("Hello", SamplingParams(max_tokens=5, ignore_eos=True))
    assert engine.device == hardware and len(completion.token_ids) == 5


def test_gradients_through_a_model_match_those_of_its_float_copy(hardware, tiny_llama):
    model = load(tiny_llama, hardware, dtype=torch.bfloat16, quantization_config=QuantConfig())
    plain = load(tiny_llama, hardware)
    for name, parameter in plain.named_parameters():
        stored = model.get_parameter(name)
        parameter.data = (stored.dequantize() if stored.dim() > 1 else stored.data).float()
    inputs, gradients = torch.randn(2, 30, 72, device=hardware), []
    for each in (model, plain):
        x = inputs.to(each.dtype).requires_grad_()
        each(inputs_embeds=x).logits.float().logsumexp(-1).sum().backward()
        gradients.append(x.grad.float().cpu())
    assert relative_error(*gradients) < 0.05


def test_doctor_verifies_the_kernels(hardware):
    command = [sys.executable, "-m", "anybit", "doctor", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert any(each["backend"] == "triton" and each["verified"] for each in report["backends"]), (
        report
    )
