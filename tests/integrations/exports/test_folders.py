"""`--to mlx` and `--to compressed-tensors`, without their runtimes."""

import json
import re

import numpy as np
import pytest
import torch
import transformers as tf
from folder_exports import FAMILIES, SEEING, exported, logits_with, matrices, save_family
from foreign import imported
from oracle import relative_error
from safetensors.torch import load_file

from anybit.errors import CheckpointError, InputError
from anybit.integrations.exports.mlx_config import mlx_config
from anybit.integrations.exports.run import open_export, quantize_for

pytestmark = pytest.mark.usefixtures("little_calibration")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture") / "model"
    save_family("mixtral", folder, num_local_experts=2)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def mlx_values(state, layer, group_size, bits, mode):
    """As `mlx.core.dequantize` is documented."""
    words = state[f"{layer}.weight"]
    assert words.dtype is torch.uint32 and mode == "affine"
    stream = np.unpackbits(words.numpy().view(np.uint8), axis=-1, bitorder="little")
    codes = torch.tensor(stream.reshape(*words.shape[:-1], -1, bits) @ 2 ** np.arange(bits))
    scales, biases = (
        state[f"{layer}.{name}"].double().repeat_interleave(group_size, -1)
        for name in ("scales", "biases")
    )
    return scales * codes + biases


def test_mlx_stacks_experts_and_fits_in_the_size_of_four_bits(mixture):
    plain, _ = exported(mixture, "mlx", format="int4", embedding_format="int4")
    result, meant = exported(mixture, "mlx")
    out = mixture.parent / "out"
    assert result.file_bytes == (out / "model.safetensors").stat().st_size
    # Headers are overestimated, which shows in a model this small.
    assert result.file_bytes == pytest.approx(plain.file_bytes, rel=0.02)
    assert len(result.formats) > 2

    state, stated = load_file(out / "model.safetensors"), config_of(out)["quantization"]
    usual = {key: stated[key] for key in ("group_size", "bits", "mode")}
    for key, wanted in meant.items():
        expert = re.search(r"mlp\.experts\.(\d+)", key)
        layer = key.replace(expert[0], "block_sparse_moe.switch_mlp") if expert else key
        layer = layer.removesuffix(".weight")
        values = mlx_values(state, layer, **stated.get(layer, usual))
        assert relative_error(values[int(expert[1])] if expert else values, wanted) < 1e-6
    assert state["model.layers.0.block_sparse_moe.gate.weight"].dtype is torch.bfloat16
    assert "mlx_lm.generate" in (out / "README.md").read_text()
    assert str(mixture) not in (out / "config.json").read_text()
    with pytest.raises(CheckpointError, match="cannot import the quant_method 'mlx'"):
        imported(out.rename(out.with_name("for-mlx")))


def transformers_error(folder, original, meant):
    """It decodes experts to the dtype of their scales."""
    model = torch.nn.Module.float(type(original).from_pretrained(folder, dtype=torch.float32))
    rounded = {key: each.bfloat16() if ".experts." in key else each for key, each in meant.items()}
    return relative_error(logits_with(model, {}), logits_with(original, rounded))


def schemes_in(out):
    """Of each packed layer, by the one group whose patterns match it."""
    entry, found = config_of(out)["quantization_config"], {}
    for key in load_file(out / "model.safetensors"):
        if (layer := key.removesuffix(".weight_packed")) != key:
            assert not any(re.match(each[3:], layer) for each in entry["ignore"])
            (found[layer],) = (
                (group["weights"]["num_bits"], group["weights"]["group_size"])
                for group in entry["config_groups"].values()
                if any(each == "Linear" or re.match(each[3:], layer) for each in group["targets"])
            )
    return found


def test_a_budget_for_vllm_keeps_joined_layers_alike_and_loads_everywhere(mixture):
    pytest.importorskip("compressed_tensors")
    result, meant = exported(mixture, "compressed-tensors", size=160_000)
    assert 150_000 < result.file_bytes <= 160_000
    schemes = schemes_in(out := mixture.parent / "out")
    assert {bits for bits, _ in schemes.values()} == {4, 8}
    assert "model.layers.1.block_sparse_moe.experts.1.w2" in schemes
    for joined in (r"0\.self_attn\.[qkv]", r"1\.self_attn\.[qkv]", "experts"):
        assert len({each for layer, each in schemes.items() if re.search(joined, layer)}) == 1

    original = tf.AutoModelForCausalLM.from_pretrained(mixture)
    assert transformers_error(out, original, meant) < 1e-5
    _, values = imported(out.rename(mixture.parent / "packed"))
    for key, wanted in meant.items():
        saved = key.replace("mlp.", "block_sparse_moe.")
        for ours, theirs in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            saved = saved.replace(ours, theirs)
        assert relative_error(values[saved], wanted) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", sorted({*FAMILIES, *SEEING, "phi3", "deepseek_v3"} - {"gemma4_moe"})
)
@pytest.mark.parametrize(
    "settings", [{}, {"overrides": {"o_proj": "int8"}, "skip": ["1.self_attn"]}]
)
@pytest.mark.filterwarnings("ignore:.*stay in float")
def test_transformers_gives_our_logits(family, settings, tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {"moe_intermediate_size": 64} if family == "deepseek_v3" else {}
    original = save_family(family, tmp_path / "model", **sizes)
    if settings and family.startswith("qwen3_5"):  # whose one attention layer has the one o_proj
        settings = settings | {"overrides": {"out_proj": "int8"}}
    _, meant = exported(tmp_path / "model", "compressed-tensors", **settings)
    assert len(schemes_in(tmp_path / "out")) == len(meant)
    assert transformers_error(tmp_path / "out", original, meant) < 1e-5


@pytest.mark.slow
def test_gemma_4s_experts_are_written_apart_and_its_missing_v_proj_is_named(tmp_path):
    original = save_family("gemma4_moe", tmp_path / "model")
    _, meant = exported(tmp_path / "model", "compressed-tensors", overrides={"experts": "int8"})
    assert schemes_in(tmp_path / "out")["model.layers.1.experts.3.down_proj"][0] == 8
    assert "model.layers.1.self_attn.v_proj.weight" not in matrices(original)
    targets = config_of(tmp_path / "out")["quantization_config"]["config_groups"]["group_1"][
        "targets"
    ]
    assert any(re.match(each[3:], "model.layers.1.self_attn.v_proj") for each in targets)
    _, values = imported((tmp_path / "out").rename(tmp_path / "packed"))
    assert max(relative_error(values[key], wanted) for key, wanted in meant.items()) < 1e-6
    assert not any("router" in key for key in meant)


@pytest.mark.parametrize(
    ("to", "arguments", "message"),
    [
        ("mlx", "--format any4", "mlx-lm has no format 'any4'"),
        ("mlx", "--group-size row", "must be 32, 64 or 128"),
        ("mlx", "--group-size 64", "Use --group-size 32"),
        ("mlx", "--override experts.1=int8", "must have the same format"),
        ("mlx", "--bits 1", "smallest possible size"),
        ("compressed-tensors", "--format int3", "Choose from int4, int8"),
        ("compressed-tensors", "--skip v_proj", "must have the same format"),
        ("compressed-tensors", "--override lm_head=int8", "only in float"),
        ("compressed-tensors", "--embedding-format int8", "means nothing"),
    ],
)
def test_a_refusal_leaves_nothing(to, arguments, message, mixture, anybit, tmp_path):
    out = tmp_path / "made" / "out"
    assert message in anybit(
        "quantize", mixture, "-o", out, "--to", to, *arguments.split(), fails=True
    )
    assert not list(out.parent.glob("*"))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("phi3", {}, "model_type 'phi3'"),
        ("mistral3", {"text_config": {"model_type": "qwen2"}}, "'mistral3' around 'qwen2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral", {"sliding_window": 4096}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True}, "sliding_window"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3_5_text", {"num_hidden_layers": 2}, "layer_types"),
    ],
)
def test_what_mlx_lm_would_ignore_is_refused_by_the_config_alone(kind, settings, message, tmp_path):
    config = tf.CONFIG_MAPPING[kind](**settings)
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        open_export("mlx", tmp_path / "out", False, {}).check_model(tmp_path)


def test_rope_settings_reach_mlx_lm_under_their_older_names():
    rope = {"rope_type": "linear", "factor": 2.0}
    stated = mlx_config(tf.LlamaConfig(rope_parameters=rope | {"rope_theta": 77.0}))
    assert (stated["rope_theta"], stated["rope_scaling"]) == (77.0, rope)


@pytest.mark.parametrize(("family", "message"), [("gpt2", "Conv1D"), ("gpt_oss", "stored fused")])
def test_what_vllm_cannot_take_packed_is_refused(family, message, tmp_path):
    save_family(family, tmp_path / "model")
    with pytest.raises(InputError, match=message):
        exported(tmp_path / "model", "compressed-tensors")


def test_an_interruption_keeps_the_old_output(mixture, tmp_path):
    out = tmp_path / "made" / "out"
    out.mkdir(parents=True)
    (out / "notes.txt").write_text("mine")
    export = open_export("mlx", out, True, {"format": "int4", "effort": "fast"})
    write = export.write

    def interrupted(fitted):
        yield next(fitted)
        assert list(out.parent.rglob("*.shard"))
        raise KeyboardInterrupt

    export.write = lambda targets, fitted, config: write(targets, interrupted(fitted), config)
    with pytest.raises(KeyboardInterrupt):
        quantize_for(str(mixture), export)
    assert sorted(out.parent.rglob("*")) == [out, out / "notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("to", ["mlx", "compressed-tensors"])
def test_calibration_comes_closer_to_the_original(to, tmp_path):
    original, errors = save_family("qwen3", tmp_path / "model"), []
    wanted = logits_with(original, {})
    for effort in ("fast", "balanced", "best"):
        _, meant = exported(tmp_path / "model", to, format="int4", effort=effort)
        errors.append(relative_error(logits_with(original, meant), wanted))
    assert max(errors[1:]) < errors[0]


@pytest.mark.slow
def test_merge_writes_the_tuned_model(anybit, tmp_path):
    pytest.importorskip("compressed_tensors")
    peft, model = pytest.importorskip("peft"), save_family("qwen3", tmp_path / "model")
    plain = logits_with(model, {})
    tuned = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=32, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    inputs = tmp_path / "model", tmp_path / "adapter", "--format", "int8", "--effort", "fast"
    for to in ("mlx", "compressed-tensors"):
        anybit("merge", *inputs, "-o", tmp_path / to, "--to", to)
    merged, state = tuned.merge_and_unload(), load_file(tmp_path / "mlx/model.safetensors")
    layer, stated = "model.layers.1.self_attn.q_proj", config_of(tmp_path / "mlx")["quantization"]
    assert (
        relative_error(mlx_values(state, layer, **stated), merged.get_submodule(layer).weight)
        < 0.01
    )
    lost = transformers_error(tmp_path / "compressed-tensors", merged, {})
    assert lost < 0.1 * relative_error(plain, logits_with(merged, {}))
