"""What only imports have: fp16 scales for integers, zero points, and an order of the columns."""

import pytest
import torch
from architectures import error_of
from foreign import gptq_entry, gptq_layer, gptq_model, imported, write_folder
from oracle import decode, engine_logits, relative_error
from safetensors.torch import load_file

import anybit
from anybit.backends.torch import reference
from anybit.formats.spec import Spec
from anybit.formats.state import from_state, to_state
from anybit.tensor.fit import fit


@pytest.fixture
def layer(tmp_path):
    tensors, expected = gptq_layer("layer", torch.randn(40, 150), group_size=64)
    imported(write_folder(tmp_path / "source", tensors, gptq_entry(group_size=64)))
    state = load_file(tmp_path / "out/model.safetensors")
    layer = anybit.nn.Linear(150, 40, bias=False)
    layer.load_state_dict({key.removeprefix("layer."): each for key, each in state.items()})
    return layer, expected


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_products_and_gradients_follow_the_order(layer, tokens):
    (layer, expected), x = layer, torch.randn(tokens, 150)
    assert torch.equal(layer.weight.dequantize(), expected)
    assert relative_error(layer(x), x @ expected.T) < 0.02
    assert torch.equal(layer(x)[:1], layer(x[:1]))
    layer.activations, grad = "float", torch.randn(tokens, 40)
    y = layer(x.requires_grad_())
    y.backward(grad)
    assert relative_error(y, x @ expected.T) < 1e-5 > relative_error(x.grad, grad @ expected)


def test_writing_refits_only_the_rows_that_change(layer):
    (layer, expected), row = layer, torch.randn(150)
    layer.weight[3] = row
    values = decode(layer.state_dict()).float()
    assert relative_error(values[3], row) < 0.12 and torch.equal(values[4:], expected[4:])


def test_writing_keeps_an_imported_table():
    spec, weight = Spec("nf4", 32, False, 8, 64), torch.randn(8, 64)
    layer = anybit.nn.Linear(64, 8, bias=False)
    parts = fit(spec, weight, None, {"table": torch.linspace(-100, 100, 16)})
    layer.load_state_dict(to_state("weight", spec, parts))
    layer.weight[0] = weight[0] = torch.randn(64)
    assert relative_error(layer.weight.dequantize(), weight) < 0.12


def test_a_constant_group_keeps_its_value():
    spec = Spec("int4", 32, True, 2, 64, float16_scales=True)
    weight = torch.cat([torch.randn(2, 32), torch.full((2, 32), 3.0)], 1)
    parts = fit(spec, weight, None)
    values = reference.dequantize(spec, reference.pack(spec, parts), torch.arange(2))
    assert relative_error(values[:, 32:], weight[:, 32:]) < 0.01
    torch.testing.assert_close(values, decode(to_state("weight", spec, parts)).float())


@pytest.mark.parametrize("column", [1, -1, 150])
def test_an_order_that_is_no_permutation_is_refused(layer, column):
    state = layer[0].state_dict()
    state["weight_order"][state["weight_order"] == 0] = column
    with pytest.raises(anybit.AnybitError, match="each column once"):
        from_state("weight", state)


@pytest.mark.parametrize(("activations", "tolerance"), [("float", 2e-3), ("int8", 0.08)])
def test_the_engine_runs_desc_act_and_ignores_the_batch(
    tmp_path, tiny_llama, activations, tolerance
):
    (folder, model), ids = gptq_model(tiny_llama, tmp_path / "gptq"), list(range(1, 60))
    assert error_of(folder, model, ids, (30, 1, 4), activations=activations) < tolerance
    engine = anybit.Engine.from_pretrained(folder, anybit.EngineConfig(activations=activations))
    assert torch.equal(engine_logits(engine, ids, ()), engine_logits(engine, ids, (1, 1, 5, 20)))
