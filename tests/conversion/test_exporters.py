import json

import pytest
import torch
import transformers as tf
from architectures import IDS, MODELS, random_model
from foreign import gptq_entry, gptq_layer, gptq_model, imported, write_folder
from oracle import relative_error
from safetensors.torch import load_file

import anybit
from anybit.checkpoint import shards
from anybit.conversion.convert import convert

INPUT = torch.tensor([IDS[:20]])
LAYER = "model.layers.0.mlp.up_proj"


def quantized(folder, name, **settings):
    model = anybit.quantize(random_model(name), anybit.QuantConfig(activations="float", **settings))
    model.save_pretrained(folder)
    return model


@pytest.fixture
def whole_groups(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    monkeypatch.setitem(MODELS, "llama", ("llama", MODELS["llama"][1] | sizes))


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "qwen3-moe"])
def test_a_float_export_in_shards_has_the_same_logits(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    model = quantized(tmp_path / "ours", name, overrides={"*.0.*": "trellis4"})
    report = convert(str(tmp_path / "ours"), tmp_path / "float", to="float")
    assert {(each.target, each.error) for each in report.changes} == {("float32", 0)}
    assert len(list((tmp_path / "float").glob("model-*.safetensors"))) > 2
    plain, keys = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", output_loading_info=True
    )
    assert not any(keys.values()) and not hasattr(plain.config, "quantization_config")
    assert relative_error(plain(INPUT).logits, model(INPUT).logits) < 1e-4


def test_gpt_oss_in_mxfp4_has_transformers_values_and_is_fused_again_in_float(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_local_experts": 4}
    config = tf.GptOssConfig(vocab_size=101, num_hidden_layers=1, num_attention_heads=8, **sizes)
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "original")
    tensors = load_file(tmp_path / "original/model.safetensors")
    for key in [each for each in tensors if each.endswith("_proj")]:
        count, cols, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
    entry = {"quant_method": "mxfp4"}
    report, _ = imported(write_folder(tmp_path / "source", tensors, entry, tmp_path / "original"))
    assert [(each.target, each.tensors, each.error) for each in report.changes] == [("mx4", 12, 0)]
    ours = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert relative_error(ours(INPUT).logits, model(INPUT).logits) < 0.03
    convert(str(tmp_path / "out"), tmp_path / "float", to="float")
    plain = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_float_export_of_anothers_model_takes_a_dtype(tmp_path, tiny_llama):
    source, model = gptq_model(tiny_llama, tmp_path / "gptq")
    [change] = convert(str(source), tmp_path / "float", "float", "bfloat16").changes
    plain = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    torch.testing.assert_close(plain.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert 0 < change.error < 2**-8 and (tmp_path / "float/tokenizer.json").exists()


def test_values_beyond_the_dtype_are_refused(tmp_path):
    tensors, _ = gptq_layer("layer", torch.randn(32, 64) * 5e4)
    source = write_folder(tmp_path / "gptq", tensors, gptq_entry())
    with pytest.raises(anybit.AnybitError, match="--dtype float32"):
        convert(str(source), tmp_path / "float", "float", "float16")


@pytest.mark.parametrize("origin", [32, None, "zero points"])
def test_compressed_tensors_itself_loads_the_int4_export(tmp_path, whole_groups, origin):
    if origin == "zero points":
        random_model("llama").save_pretrained(tmp_path / "float")
        _, model = gptq_model(tmp_path / "float", tmp_path / "source", desc_act=False)
    else:
        model = quantized(tmp_path / "source", "llama", format="int4", group_size=origin)
    convert(str(tmp_path / "source"), tmp_path / "export", to="compressed-tensors")
    theirs, keys = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(keys.values())
    assert relative_error(theirs(INPUT).logits, model(INPUT).logits) < 1e-4
    # As vLLM allocates them.
    state = load_file(tmp_path / "export/model.safetensors")
    assert state[f"{LAYER}.weight_packed"].shape == (128, 64 // 8)
    assert state[f"{LAYER}.weight_scale"].shape == (128, 2 if origin else 1)
    entry = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
    assert "lm_head" in entry["ignore"]
    again = imported(tmp_path / "export")[1][f"{LAYER}.weight"]
    assert relative_error(again, model.get_submodule(LAYER).weight + 0) < 2**-11


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {}, "which is any4"),
        ("llama", {"format": "trellis4"}, "which is trellis4.*--to float"),
        ("llama", {"format": "int4", "offsets": True}, "not whole zero points"),
        ("llama", {"format": "int4", "group_size": 128}, "not groups of 128"),
        ("gpt2", {"format": "int4"}, "Conv1D"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused(
    tmp_path, whole_groups, name, settings, cause
):
    quantized(tmp_path / "source", name, **settings)
    with pytest.raises(anybit.AnybitError, match=cause):
        convert(str(tmp_path / "source"), tmp_path / "export", to="compressed-tensors")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("to", ["float", "compressed-tensors"])
def test_mixtral_is_exported_under_the_names_that_other_runtimes_know(to, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
    model = tf.MixtralForCausalLM(tf.MixtralConfig(num_attention_heads=8, **sizes))
    model.save_pretrained(tmp_path / "original")
    anybit.quantize(model, anybit.QuantConfig("int4")).save_pretrained(tmp_path / "ours")
    convert(str(tmp_path / "ours"), tmp_path / "export", to=to)
    original, export = (
        {key.rpartition(".")[0] for key in load_file(tmp_path / name / "model.safetensors")}
        for name in ("original", "export")
    )
    assert export == original
