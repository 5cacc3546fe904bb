"""What users stored must open in every later release. Never write these files again: add others.

`model` is a Llama with a different format in each layer. `imported` holds a matrix for each option
that only imports set. `expected` has their values by docs/format.md, and Transformers' logits for
those values.
"""

from pathlib import Path

import pytest
import torch
import transformers as tf
from oracle import FORMATS, engine_logits, relative_error
from safetensors.torch import load_file

import anybit

FOLDER = Path(__file__).with_name("version1")
EXPECTED = load_file(FOLDER / "expected.safetensors")


def test_every_format_opens_in_transformers():
    model = tf.AutoModelForCausalLM.from_pretrained(FOLDER / "model")
    formats = {each.format for each in model.parameters() if hasattr(each, "format")}
    assert formats >= set(FORMATS)
    assert relative_error(model(EXPECTED["ids"][None]).logits[0], EXPECTED["logits"]) < 1e-5


def test_every_format_opens_on_the_engine():
    logits = engine_logits(
        anybit.Engine.from_pretrained(FOLDER / "model"), EXPECTED["ids"].tolist(), [5]
    )
    assert relative_error(logits, EXPECTED["logits"]) < 5e-3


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
