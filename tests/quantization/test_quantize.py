import copy
import json

import pytest
import torch
from oracle import relative_error
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.quantization.plan import plan
from anybit.quantization.statistics.importance import measure_importance


def network():
    blocks = nn.ModuleList(
        nn.ModuleDict({"up": nn.Linear(32, 32), "gate": nn.Linear(32, 32)}) for _ in range(2)
    )
    return nn.ModuleDict(
        {"embed": nn.Embedding(9, 32), "narrow": nn.Embedding(9, 4), "blocks": blocks}
    )


def formats(**settings):
    model = anybit.quantize(network(), QuantConfig(**settings))
    weights = (each for name, each in model.named_parameters() if name.endswith("weight"))
    return " ".join(getattr(each, "format", "-") for each in weights)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "int6 - any4 any4 any4 any4"),
        ({"format": "INT8"}, "int8 - int8 int8 int8 int8"),
        ({"embedding_format": "nf4", "offsets": True}, "nf4 - any4 any4 any4 any4"),
        ({"skip": ["*.gate"]}, "int6 - any4 - any4 -"),
        ({"skip": "blocks.1"}, "int6 - any4 any4 - -"),
        (
            {"overrides": {"0.up": "int8", "up": {"format": "any2"}, "narrow": "int5"}},
            "int6 int5 int8 any4 any2 any4",
        ),
    ],
)
def test_settings_choose_each_layers_format(settings, expected):
    assert formats(**settings) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": ["gatee"]}, "'gatee' matches no .* 'gate'"),
        ({"skip": ["ate"]}, "matches no"),
        ({"overrides": {"down": "int8"}}, "'down' matches no"),
        ({"skip": ["*"]}, "Nothing to quantize"),
        ({"overrides": {"up": "int7"}}, "known formats"),
        ({"overrides": {"up": {"groupsize": 64}}}, "Did you mean 'group_size'"),
        ({"effort": "heroic"}, "effort"),
        ({"skip": 3}, "list of patterns"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(anybit.AnybitError, match=message):
        formats(**settings)


def test_config_round_trips_through_json():
    config = QuantConfig("any3", group_size=None, skip=["a"], overrides={"b": {"offsets": True}})
    assert QuantConfig(**json.loads(json.dumps(config.to_dict()))) == config


def test_a_nan_names_its_tensor_and_leaves_the_model_whole():
    model = network()
    model.blocks[1].gate.weight.data[3, 3] = torch.nan
    with pytest.raises(anybit.AnybitError, match=r"blocks\.1\.gate\.weight holds NaN"):
        anybit.quantize(model)
    assert not any(isinstance(each, anybit.QuantizedTensor) for each in model.parameters())


def test_quantizing_twice_is_refused():
    with pytest.raises(anybit.AnybitError, match="already quantized"):
        anybit.quantize(anybit.quantize(network()))


def test_a_weight_shared_with_an_unknown_layer_stays_shared():
    model = network()
    model.register_parameter("extra", model.embed.weight)
    with pytest.warns(UserWarning, match="embed stays in float"):
        anybit.quantize(model)
    assert model.extra is model.embed.weight


def test_importance_is_each_columns_sum_of_squared_inputs_in_fp32():
    model = nn.Sequential(
        nn.Linear(8, 6), nn.LayerNorm(6), nn.Dropout(), nn.Linear(6, 4)
    ).bfloat16()
    x = torch.randn(2, 5, 8).bfloat16()
    measured = measure_importance(model, plan(model, QuantConfig()), list(x), lambda: None)
    assert model.training and model[0].weight.dtype == torch.bfloat16
    hidden = copy.deepcopy(model).float()[:2](x.float())
    torch.testing.assert_close(measured["3.weight"].float(), hidden.square().sum((0, 1)))


def test_calibration_batches_lower_the_output_error():
    layer, sizes = nn.Linear(256, 64), torch.randn(256).exp()
    calibration, x = (torch.randn(2, 100, 256) * sizes).unbind()
    plain = anybit.quantize(copy.deepcopy(layer))
    weighted = anybit.quantize(copy.deepcopy(layer), calibration=[calibration])
    assert relative_error(weighted(x), layer(x)) < 0.8 * relative_error(plain(x), layer(x))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [([], "empty"), ("some text", "tokenizer"), ({"input": torch.ones(8)}, "in a list")],
)
def test_unusable_calibration_is_refused(calibration, message):
    with pytest.raises(anybit.AnybitError, match=message):
        anybit.quantize(nn.Linear(8, 8), calibration=calibration)
