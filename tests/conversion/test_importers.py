"""Each folder's importer against its own library's reader."""

import json
from pathlib import Path

import pytest
import torch
from foreign import (
    bitsandbytes_layer,
    bitsandbytes_values,
    compressed,
    gptq_entry,
    gptq_layer,
    imported,
    words,
    write_folder,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import relative_error
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

import anybit

BITSANDBYTES = {"quant_method": "bitsandbytes"}
FP16 = 2**-11
# Random layers that these releases packed, each with the values that the same library read back.
PACKED = Path(__file__).with_name("packed_by_others.safetensors")


def one_layer(folder, tensors, entry):
    report, values = imported(write_folder(folder / "source", tensors, entry))
    [change] = report.changes
    return change, values["layer.weight"]


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("cols", "options", "target"),
    [
        (256, {}, "/64"),
        (256, {"compress_statistics": True}, "/64"),
        (96, {"compress_statistics": True}, ""),  # blocks cross rows
        (1024, {"blocksize": 512, "quant_storage": torch.bfloat16}, "/128"),
    ],
)
def test_bitsandbytes_values_are_its_own(tmp_path, kind, cols, options, target):
    weight = torch.randn(200, cols) * torch.logspace(-3, 0, 200)[:, None]
    tensors, expected = bitsandbytes_layer(weight, kind, **options)
    change, values = one_layer(tmp_path, tensors, BITSANDBYTES)
    torch.testing.assert_close(values, expected.double(), rtol=FP16 + 1e-6, atol=0)
    assert (change.target, change.codes_kept) == (kind + target, True)
    assert change.error == pytest.approx(relative_error(values, expected), rel=0.01)


def test_bitsandbytes_blocks_that_fit_no_group_stay_exact_in_float(tmp_path):
    tensors, expected = bitsandbytes_layer(torch.randn(8, 100))
    change, values = one_layer(tmp_path, tensors, BITSANDBYTES)
    torch.testing.assert_close(values.float(), expected)
    assert (change.target, change.codes_kept) == ("float32", False)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_model_that_transformers_saved_loads_in_transformers(tmp_path, bits):
    from bitsandbytes import functional

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(
        tmp_path / "float"
    )
    asked = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=asked)
    theirs.save_pretrained(tmp_path / "source")
    report, _ = imported(tmp_path / "source")
    assert [(each.codes_kept, each.error) for each in report.changes] == [(True, 0)] * len(
        report.changes
    )
    ours, key = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        "model.layers.0.mlp.down_proj",
    )
    own, weight = theirs.get_submodule(key).weight, ours.get_submodule(key).weight
    if bits == 4:
        expected = bitsandbytes_values(own.data, own.quant_state)
    else:
        expected = functional.int8_vectorwise_dequant(own.data, own.SCB)
    assert isinstance(weight, anybit.QuantizedTensor)
    torch.testing.assert_close(
        weight.dequantize(torch.float32), expected.float(), rtol=FP16, atol=1e-7
    )


@pytest.mark.parametrize("name", sorted(safe_open(PACKED, "pt").metadata()))
def test_gptq_and_awq_values_are_their_libraries_own(tmp_path, name):
    entry = json.loads(safe_open(PACKED, "pt").metadata()[name])
    stored = {
        key.split("/")[1]: each for key, each in load_file(PACKED).items() if f"{name}/" in key
    }
    expected = stored.pop("expected")
    change, values = one_layer(tmp_path, stored, entry)
    assert torch.equal(values.half(), expected)
    assert (change.codes_kept, change.error) == (True, 0)
    assert change.target.endswith("+offsets") != entry.get("sym", False)


@settings(max_examples=40)
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([32, 64, 96, 128, 256]),
    rows=st.integers(1, 40),
    cols=st.integers(32, 300),
    desc_act=st.booleans(),
    says_other_bits=st.booleans(),
)
def test_gptq_is_exact_in_any_shape(
    tmp_path_factory, bits, group_size, rows, cols, desc_act, says_other_bits
):
    tensors, expected = gptq_layer("layer", torch.randn(rows, cols), bits, group_size, desc_act)
    entry = gptq_entry(bits, group_size)
    if says_other_bits:
        entry |= {"bits": 4, "dynamic": {"+:layer": {"bits": bits}}}
    change, values = one_layer(tmp_path_factory.mktemp("gptq"), tensors, entry)
    assert torch.equal(values, expected.double()) and change.error == 0


def test_groups_of_sixteen_are_refitted_and_the_error_is_stated(tmp_path):
    tensors, expected = gptq_layer("layer", torch.randn(32, 256), group_size=16)
    change, values = one_layer(tmp_path, tensors, gptq_entry(group_size=16))
    assert (change.target, change.codes_kept) == ("int6", False)
    assert 0.03 > change.error == pytest.approx(relative_error(values, expected), rel=1e-3)


def test_autogptqs_own_settings_file_is_read_and_not_copied(tmp_path):
    tensors, expected = gptq_layer("layer", torch.randn(32, 64), desc_act=False)
    del tensors["layer.g_idx"]
    folder = write_folder(tmp_path / "source", tensors, None)
    entry = {key: value for key, value in gptq_entry().items() if key != "quant_method"}
    (folder / "quantize_config.json").write_text(json.dumps(entry))
    assert torch.equal(imported(folder)[1]["layer.weight"], expected.double())
    assert not (tmp_path / "out/quantize_config.json").exists()


FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
MX, NV = {"scale_dtype": torch.uint8}, {"scale_dtype": torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("format", "arguments", "target", "error"),
    [
        ("pack", {"num_bits": 4, "group_size": 128}, "int4/128", 0),
        ("pack", {"num_bits": 4, "group_size": 32, "symmetric": False}, "int4+offsets", 0),
        ("pack", {"num_bits": 3, "group_size": 64, "symmetric": False}, "int3/64+offsets", 0),
        ("pack", {"num_bits": 8, "strategy": "channel"}, "int8/row", 0),
        ("int", {"strategy": "channel", "symmetric": False}, "int8/row+offsets", 0),
        ("int", {"strategy": "tensor"}, "int8/row", 0),
        ("mxfp4-pack", FP4 | MX | {"group_size": 32}, "mx4", 0),
        ("nvfp4-pack", FP4 | NV | {"group_size": 16, "strategy": "tensor_group"}, "int6", 0.025),
        ("float", FP8 | {"strategy": "channel"}, "int8", 0.006),
        ("float", FP8 | {"strategy": "block", "block_structure": [20, 128]}, "int8", 0.006),
    ],
)
def test_compressed_tensors_values_are_its_own(tmp_path, format, arguments, target, error):
    weight = torch.randn(40, 256).bfloat16()
    tensors, entry, expected = compressed(weight, f"{format}-quantized", **arguments)
    tensors["layer.input_scale"] = torch.ones(1)
    change, values = one_layer(tmp_path, tensors, entry)
    assert (change.target, change.codes_kept) == (target, not error) and change.error <= error
    if error:
        assert relative_error(values, expected) < error + 0.002
    else:
        assert torch.equal(values.bfloat16(), expected.bfloat16())
    assert "layer.input_scale" not in load_file(tmp_path / "out/model.safetensors")


def test_compressed_tensors_of_mixed_schemes_and_with_an_order(tmp_path):
    weight, order = torch.randn(8, 128).bfloat16(), torch.randperm(128)
    tensors, entry, expected = compressed(weight, "pack-quantized", num_bits=4, group_size=32)
    other = compressed(weight, "pack-quantized", num_bits=8, group_size=32)[1]["config_groups"]
    entry["config_groups"] = {"first": other["group_0"], **entry["config_groups"]}
    # Releases before 0.21 wrote the group of each column for `actorder="group"`.
    nibbles = tensors["layer.weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15
    tensors["layer.weight_packed"] = words(nibbles.flatten(1)[:, order], 4)
    tensors["layer.weight_g_idx"] = (order // 32).int()
    _, values = one_layer(tmp_path, tensors, entry | {"format": "mixed-precision"})
    assert torch.equal(values.bfloat16(), expected[:, order])


def test_compressed_tensors_older_key_is_read_and_not_copied(tmp_path):
    tensors, entry, expected = compressed(torch.randn(8, 64), "int-quantized", strategy="channel")
    folder = write_folder(tmp_path / "source", tensors, None)
    (folder / "config.json").write_text(json.dumps({"compression_config": entry}))
    assert torch.equal(imported(folder)[1]["layer.weight"].float(), expected)
    assert "compression_config" not in (tmp_path / "out/config.json").read_text()


CT = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {}}


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        (gptq_entry(checkpoint_format="marlin"), "marlin"),
        (gptq_entry(bits=5), "bits = 5"),
        (gptq_entry(pack_dtype="int16"), "int16"),
        (gptq_entry(adapter={"rank": 8}), "adapter"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "bits": 3}, "bits = 3"),
        (CT | {"format": "marlin-24"}, "marlin-24"),
        (CT | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (CT | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (CT | {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(tmp_path, entry, name):
    tensors, _ = gptq_layer("layer", torch.randn(32, 64))
    with pytest.raises(anybit.AnybitError, match=f"cannot import .*{name}"):
        one_layer(tmp_path, tensors, entry)
    assert {each.name for each in tmp_path.iterdir()} <= {"source", "cache"}
