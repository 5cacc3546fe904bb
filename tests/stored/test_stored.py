"""What users stored must open in every later release. Never write these files again: add others.

`model` is a Llama with a different format in each layer. `imported` holds a matrix for each option
that only imports set. `expected` has their values by docs/format.md, and Transformers' logits for
those values. `pickled_*.pt` are whole models, with their config, experts or an adapter, and
`pickled_logits` has what each gave when it was saved. `version2` has the like for the trellises.
"""

from pathlib import Path

import pytest
import torch
import transformers as tf
from oracle import FORMATS, TRELLISES, engine_logits, relative_error
from safetensors.torch import load_file

import anybit

FOLDER = Path(__file__).with_name("version1")
EXPECTED = load_file(FOLDER / "expected.safetensors")
VERSION_2 = FOLDER.with_name("version2")


@pytest.mark.parametrize(("folder", "formats"), [(FOLDER, FORMATS), (VERSION_2, TRELLISES)])
def test_every_format_opens_in_transformers(folder, formats):
    model = tf.AutoModelForCausalLM.from_pretrained(folder / "model")
    expected = load_file(folder / "expected.safetensors")
    assert {each.format for each in model.parameters() if hasattr(each, "format")} >= set(formats)
    assert relative_error(model(expected["ids"][None]).logits[0], expected["logits"]) < 1e-5


@pytest.mark.parametrize("folder", [FOLDER, VERSION_2])
def test_every_format_opens_on_the_engine(folder):
    engine = anybit.Engine.from_pretrained(folder / "model")
    expected = load_file(folder / "expected.safetensors")
    logits = engine_logits(engine, expected["ids"].tolist(), [5])
    assert relative_error(logits, expected["logits"]) < 5e-3


def test_a_pickled_trellis_opens():
    assert anybit.QuantizedTensor  # which registers what unpickles it
    stored = torch.load(VERSION_2 / "pickled.pt", weights_only=True)
    expected = load_file(VERSION_2 / "expected.safetensors")["pickled"]
    torch.testing.assert_close(stored.dequantize(), expected)


@pytest.mark.parametrize("name", ["float16_scales", "zero_points", "permuted"])
def test_an_imported_matrix_opens(name):
    layers = torch.nn.ModuleDict({name: anybit.nn.Linear(72, 5, bias=False)})
    layers.load_state_dict(load_file(FOLDER / "imported.safetensors"), strict=False)
    torch.testing.assert_close(layers[name].weight.dequantize(), EXPECTED[name])


def test_a_pickled_tensor_and_an_optimizers_state_open():
    assert anybit.QuantizedTensor  # which registers what unpickles it
    stored = torch.load(FOLDER / "pickled.pt", weights_only=True)
    torch.testing.assert_close(stored["tensor"].dequantize(), EXPECTED["pickled"])
    weight = torch.nn.Parameter(torch.zeros(300))
    (optimizer := anybit.optim.AdamW8bit([weight])).load_state_dict(stored["optimizer"])
    weight.grad = torch.ones(300)
    optimizer.step()
    torch.testing.assert_close(weight.detach(), EXPECTED["stepped"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["model", "mixture", "adapted"])
def test_a_whole_pickled_model_opens_runs_and_saves(name, tmp_path):
    expected = load_file(FOLDER / "pickled_logits.safetensors")
    model = torch.load(FOLDER / f"pickled_{name}.pt", weights_only=False)
    assert model.config.quantization_config.quant_method == "anybit"
    assert model.get_memory_footprint() > 0
    assert relative_error(model(expected["ids"][None]).logits[0], expected[name]) < 1e-5
    if name != "adapted":
        model.save_pretrained(tmp_path)
        again = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert relative_error(again(expected["ids"][None]).logits[0], expected[name]) < 1e-5
