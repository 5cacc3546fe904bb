import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import decode, relative_error
from torch import nn

import anybit

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
IDS = torch.tensor([[1, 5, 49], [0, 2, 2]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = (
            Scaled(50, 40),
            nn.Linear(40, 40),
            nn.Linear(40, 50, bias=False),
        )
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)) + self.embed.weight[:3])


def tied(**settings):
    return anybit.quantize(Tied(), anybit.QuantConfig(**settings))


def test_quantized_layers_are_torch_layers_with_logical_weights():
    model = Tied()
    expected = model(IDS)
    anybit.quantize(model, anybit.QuantConfig("int8"))
    assert isinstance(model.mix, nn.Linear) and isinstance(model.mix, anybit.nn.Linear)
    assert isinstance(model.embed, Scaled) and isinstance(model.embed, anybit.nn.Embedding)
    assert isinstance(model.head.weight, nn.Parameter) and model.head.weight is model.embed.weight
    assert (model.head.weight.shape, model.head.weight.dtype) == ((50, 40), torch.float32)
    assert relative_error(model(IDS), expected) < 0.02
    assert "format=int8" in repr(model)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 0, 40), (3, 40), (2, 3, 4, 40)])
def test_every_dtype_and_shape(dtype, shape):
    layer, x = anybit.nn.Linear(40, 24, dtype=dtype), torch.randn(*shape, 2, dtype=dtype)[..., 0]
    expected = nn.functional.linear(x, layer.weight.dequantize(), layer.bias)
    torch.testing.assert_close(layer(x), expected, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casting_keeps_codes_and_ties(dtype):
    model = tied()
    before = decode(model.state_dict(), "mix.weight")
    assert model.to(dtype)(IDS).dtype == dtype
    assert model.head.weight is model.embed.weight and model.head.weight.dtype == dtype
    assert torch.equal(decode(model.state_dict(), "mix.weight"), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_tied_and_independent(duplicate):
    model = tied()
    expected, other = model(IDS), duplicate(model)
    model.head.weight.zero_()
    assert torch.equal(other(IDS), expected)
    assert other.head.weight is other.embed.weight and isinstance(other.head.weight, nn.Parameter)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"format": "nf4"}, {"format": "trellis3"}, {"offsets": True, "group_size": None}],
)
def test_strict_state_dict_round_trip(assign, settings):
    source, target = tied(**settings), tied()
    state = source.state_dict()
    assert all(type(each) is torch.Tensor for each in state.values())
    assert state["head.weight"] is state["embed.weight"]
    target.load_state_dict(state, strict=True, assign=assign)
    assert torch.equal(target(IDS), source(IDS))
    assert target.head.weight._packed.data_ptr() == target.embed.weight._packed.data_ptr()


def test_a_float_state_dict_is_fitted():
    source, target = Tied(), tied(format="int8")
    target.load_state_dict(source.state_dict())
    assert isinstance(target.mix.weight, anybit.QuantizedTensor)
    assert relative_error(target(IDS), source(IDS)) < 0.02


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.pop("weight_scales"), "weight_scales"),
        (lambda s: s.pop("weight_spec"), "weight_spec"),
        (lambda s: s.update(weight=s["weight"][:-1]), "has shape"),
        (lambda s: s.update(weight_offsets=s["weight_scales"]), "Unexpected key"),
        (lambda s: s.update(anybit.nn.Linear(32, 24).state_dict()), "size mismatch"),
    ],
)
def test_a_wrong_state_dict_is_refused(damage, message):
    layer = anybit.nn.Linear(40, 24)
    state = layer.state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_skeleton_runs_and_then_loads(assign):
    source = tied()
    with torch.device("meta"):
        skeleton = tied()
    assert skeleton(IDS.to("meta")).shape == (2, 3, 50)
    assert skeleton.state_dict().keys() == source.state_dict().keys()
    if not assign:
        skeleton.to_empty(device="cpu")
    skeleton.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(skeleton(IDS), source(IDS))
    assert source.to("meta").mix.weight.is_meta


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_to_one_graph_with_gradients(backend):
    model = tied(activations="float")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for ids in (IDS, IDS.repeat(2, 1), IDS.repeat(3, 1)):  # the second makes the shape dynamic
        results = [
            (y := each(ids), *torch.autograd.grad(y.square().sum(), model.mix.bias))
            for each in (compiled, model)
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert model.bfloat16()(IDS).dtype == torch.bfloat16


def test_autocast_gives_its_dtype_forward_and_the_inputs_backward():
    layer, x = anybit.nn.Linear(40, 24), torch.randn(3, 40, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(x.grad, layer.weight.dequantize().sum(0).expand(3, -1)) < 0.01


def test_threads_share_a_layer():
    layer, inputs = anybit.nn.Linear(256, 512), [torch.randn(1 + n % 40, 256) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(layer, inputs), map(layer, inputs)))


def test_torchs_own_transformer_reads_the_weights_directly():
    model, x = (
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
        torch.randn(2, 5, 64),
    )
    with torch.no_grad():
        expected = model(x)
        assert relative_error(anybit.quantize(model)(x), expected) < 0.05


@pytest.mark.parametrize("index", [-1, 50])
def test_an_index_out_of_range_is_an_index_error(index):
    with pytest.raises(IndexError, match=f"Index {index} "):
        anybit.nn.Embedding(50, 40)(torch.tensor([index]))


def test_the_padding_row_stays_zero():
    assert not anybit.nn.Embedding(50, 40, padding_idx=3)(torch.tensor(3, dtype=torch.int32)).any()


def test_safetensors_saves_a_tied_model_once(tmp_path):
    from safetensors.torch import load_model, save_model

    source, target = tied(), tied()
    save_model(source, tmp_path / "model")
    load_model(target, tmp_path / "model")
    assert torch.equal(target(IDS), source(IDS))
