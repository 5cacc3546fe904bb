"""Transformers' `fp8` and ModelOpt's checkpoints, against their own libraries' values."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from foreign import gptq_model, imported, write_folder
from oracle import relative_error
from safetensors.torch import load_file

from anybit import AnybitError, QuantConfig
from anybit.conversion.convert import convert, least_float_bytes
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.store.resolve import resolve

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
# Random layers that ModelOpt 0.49 packed, each with the values that it read back.
PACKED = load_file(Path(__file__).with_name("packed_by_modelopt.safetensors"))


def in_blocks(weight, rows=16, cols=32):
    """FP8, a scale for each block, and the values that they stand for."""
    grid = -(-weight.shape[-2] // rows), -(-weight.shape[-1] // cols)
    scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(*weight.shape[:-2], *grid))
    wide = scales.repeat_interleave(rows, -2).repeat_interleave(cols, -1)
    wide = wide[..., : weight.shape[-2], : weight.shape[-1]]
    data = (weight / wide).to(torch.float8_e4m3fn)
    return data, scales, data.float() * wide


def as_fp8(floats, folder, state=None):
    tensors = {}
    for key, each in (state or load_file(floats / "model.safetensors")).items():
        tensors[key] = each
        if "_proj" in key and each.dim() > 1:
            tensors[key], tensors[f"{key}_scale_inv"], _ = in_blocks(each)
    return write_folder(folder, tensors, FP8, like=floats)


def exactly(source):
    convert(str(source), source.parent / "floats", "float", "float32", force=True)
    return source.parent / "floats"


@pytest.mark.parametrize("is_fused", [False, True], ids=["apart", "fused"])
def test_an_fp8_mixture_has_the_values_that_transformers_reads(tmp_path, is_fused):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 16, "vocab_size": 50}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = tf.Qwen3MoeConfig(num_hidden_layers=1, num_experts=3, **sizes, **counts)
    (model := tf.Qwen3MoeForCausalLM(config)).save_pretrained(tmp_path / "float")
    source = as_fp8(tmp_path / "float", tmp_path / "fp8", is_fused and model.state_dict())
    asked = tf.FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    load = tf.AutoModelForCausalLM.from_pretrained
    theirs = load(source, quantization_config=asked, dtype="float32")
    for key, scales in load_file(source / "model.safetensors").items():
        if key.endswith("proj_scale_inv"):  # which Transformers' dequantized load passes over
            wide = scales.repeat_interleave(16, 1).repeat_interleave(32, 2)
            theirs.get_parameter(key.removesuffix("_scale_inv")).data *= wide
    torch.testing.assert_close(load(exactly(source)).state_dict(), theirs.state_dict())
    report, _ = imported(source)
    assert [(each.source, each.target, each.tensors) for each in report.changes] == [
        ("FP8", "int8", 4 + 9)
    ]
    ids = torch.arange(20)[None]
    assert relative_error(load(tmp_path / "out")(ids).logits, theirs(ids).logits) < 0.02


@pytest.mark.parametrize("is_fused", [False, True], ids=["apart", "fused"])
def test_experts_of_an_unknown_arrangement_are_refused_by_name(tmp_path, is_fused):
    key = "model.layers.0.feed_forward.experts." + ("down_proj" if is_fused else "0.up_proj.weight")
    data, scales, _ = in_blocks(torch.randn(2, 32, 64) if is_fused else torch.randn(32, 64))
    config = tf.Llama4TextConfig(num_hidden_layers=1, architectures=["Llama4ForCausalLM"])
    config.save_pretrained(tmp_path / "like")
    tensors = {key: data, f"{key}_scale_inv": scales}
    with pytest.raises(AnybitError, match=f"arranges the experts of {key}"):
        exactly(write_folder(tmp_path / "source", tensors, FP8, like=tmp_path / "like"))


@pytest.mark.parametrize("also_on_top", [False, True])
def test_a_wrapper_may_state_its_quantization_in_its_text_config(tmp_path, also_on_top):
    data, scales, expected = in_blocks(torch.randn(32, 64))
    tensors = {"a.weight": data, "a.weight_scale_inv": scales}
    source = write_folder(tmp_path / "source", tensors, None)
    config = {"text_config": {"hidden_size": 64, "quantization_config": FP8}}
    config["quantization_config"] = FP8 if also_on_top else None
    (source / "config.json").write_text(json.dumps(config))
    floats = exactly(source)
    torch.testing.assert_close(load_file(floats / "model.safetensors"), {"a.weight": expected})
    assert json.loads((floats / "config.json").read_text())["text_config"] == {"hidden_size": 64}


def test_fp8_blocks_may_overhang_and_scales_may_be_exponents_or_one_number(tmp_path):
    data, scales, expected = in_blocks(torch.randn(40, 72))
    exponents = torch.tensor([[120], [129]], dtype=torch.uint8)
    tensors = {
        **{f"{name}.weight": data.clone() for name in "abc"},
        "a.weight_scale_inv": scales,
        "b.scale": exponents.view(torch.float8_e8m0fnu),
        "c.weight_scale_inv": torch.tensor(0.5),
        "c.activation_scale": torch.tensor(3.0),
    }
    found = load_file(exactly(write_folder(tmp_path / "a", tensors, FP8)) / "model.safetensors")
    halves = torch.tensor([2**-7] * 20 + [4] * 20)[:, None]
    wanted = {"a.weight": expected, "b.weight": data.float() * halves, "c.weight": data.float() / 2}
    torch.testing.assert_close(found, wanted)


def modelopt_layer(algorithm):
    own = {key.split("/")[1]: each for key, each in PACKED.items() if f"{algorithm}/" in key}
    expected = own.pop("expected")
    return own | {"layer.input_scale": torch.tensor(2.0)}, expected


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"])
@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_values_are_its_own(tmp_path, algorithm, in_config):
    tensors, expected = modelopt_layer(algorithm)
    entry = {"quant_algo": algorithm}
    stated = entry | {"quant_method": "modelopt"} if in_config else None
    source = write_folder(tmp_path / "source", tensors, stated)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": entry}))
    floats = exactly(source)
    torch.testing.assert_close(load_file(floats / "model.safetensors"), {"layer.weight": expected})
    assert not (floats / "hf_quant_config.json").exists()
    assert relative_error(imported(source)[1]["layer.weight"], expected) < 0.03


def test_modelopts_awq_scales_the_columns(tmp_path):
    tensors, expected = modelopt_layer("NVFP4")
    tensors["layer.pre_quant_scale"] = factors = 0.5 + torch.rand(64)
    source = write_folder(tmp_path / "source", tensors, {"quant_algo": "NVFP4_AWQ"})
    found = load_file(exactly(source) / "model.safetensors")
    torch.testing.assert_close(found, {"layer.weight": expected * factors})


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        ({"quant_algo": "W4A16_AWQ"}, {}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4"}, {"layer.weight_scale_2": None}, "weight_scale_2.*missing"),
        ({"quant_algo": "NVFP4"}, {"layer.weight": torch.zeros(5, 32).byte()}, "NVFP4's shapes"),
        (FP8, {"layer.weight": torch.zeros(5, 7).to(torch.float8_e4m3fn)}, "has dtype"),
        (FP8 | {"weight_block_size": [0, "a"]}, {}, "weight_block_size"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, entry, change, message):
    tensors = modelopt_layer("NVFP4")[0] | change
    tensors = {key: each for key, each in tensors.items() if each is not None}
    with pytest.raises(AnybitError, match=message):
        imported(write_folder(tmp_path / "source", tensors, entry))


def test_an_fp8_model_is_quantized_further_only_when_asked(anybit, tiny_llama, tmp_path):
    source = as_fp8(tiny_llama, tmp_path / "fp8")
    with pytest.warns(UserWarning, match="errors add up"):
        quantize_to_folder(str(source), tmp_path / "small", QuantConfig())
    anybit("quantize", exactly(source), "-o", tmp_path / "direct", "--effort=fast")
    weights = [(tmp_path / each / "model.safetensors").read_bytes() for each in ("small", "direct")]
    assert weights[0] == weights[1]

    def formats(*options):
        anybit("run", source, "Hi", "--max-tokens", 2, *options)
        return sorted(each.parent.name.split("-")[1] for each in cache.glob("*/config.json"))

    cache = tmp_path / "cache"
    assert formats("--format", "any4") == ["any4"]
    assert formats() == ["any4", "converted"]
    assert not list(cache.glob("unfinished/*/"))


@pytest.mark.parametrize("method", ["fp8", "gptq"])
def test_too_little_disk_for_an_imports_floats_is_refused_before_they_are_written(
    method, tiny_llama, tmp_path, monkeypatch
):
    source = tmp_path / "source"
    (as_fp8 if method == "fp8" else gptq_model)(tiny_llama, source)
    needed = 2 * sum(each.numel() for each in load_file(tiny_llama / "model.safetensors").values())
    assert least_float_bytes(resolve(str(source))) == needed
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    with pytest.raises(AnybitError, match=r"of disk for \S+cache,"):
        quantize_to_folder(str(source), tmp_path / "small", QuantConfig())
    assert not list(tmp_path.glob("cache/unfinished/*"))
