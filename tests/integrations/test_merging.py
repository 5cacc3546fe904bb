"""PEFT's own merge on a quantized model, against the adapter unmerged on a float copy."""

import copy

import pytest
import torch
import transformers as tf
from architectures import BASE, MOE, random_model
from peft import IA3Config, LoHaConfig, LoraConfig, PeftModel, get_peft_model

import anybit
from anybit import QuantConfig, QuantizedTensor
from anybit.nn.convert import to_float

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = torch.randint(1, 101, (2, 24), generator=torch.Generator().manual_seed(0))
IDS[:, 5] = 7
EXACT = QuantConfig(activations="float")
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
EMBEDDING = {"target_modules": ["embed_tokens"]}
MIXTURES = {
    "mixtral": BASE | {"num_local_experts": 4},
    "qwen3_moe": BASE | MOE,
    "gpt_oss": BASE | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}
both_families = pytest.mark.parametrize(
    "config", [EXACT, QuantConfig("trellis4", activations="float")], ids=lambda each: each.format
)


def stirred(model, size):
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each += torch.randn_like(each) * size
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def reloaded(model, folder):
    model.save_pretrained(folder)
    return tf.AutoModelForCausalLM.from_pretrained(folder)


def assert_keeps(merged, wanted, start):
    assert (logits(merged) - wanted).norm() < 0.02 * (wanted - start).norm()


@pytest.mark.parametrize(
    ("kind", "settings", "is_tied"),
    [
        ("llama", {"target_modules": "all-linear"}, True),
        ("llama", {"target_modules": "all-linear", "use_dora": True}, True),
        ("llama", EMBEDDING, False),
        ("llama", EMBEDDING | {"use_dora": True}, False),
        ("llama", EMBEDDING | {"ensure_weight_tying": True}, True),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}, False),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [7, 9]}, True),
        ("llama-biases", {"target_modules": ["up_proj"], "lora_bias": True}, False),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"]}, True),
        ("gpt2", {"target_modules": ["c_attn"], "r": 200}, True),
    ],
)
def test_a_light_tuning_is_merged_saved_and_reloaded(kind, settings, is_tied, tmp_path):
    model = anybit.quantize(random_model(kind), EXACT)
    start = logits(model)
    tuned = stirred(get_peft_model(model, LoraConfig(**settings)), 1e-3)
    wanted = logits(tuned)
    merged = reloaded(tuned.merge_and_unload(), tmp_path)
    assert_keeps(merged, wanted, start)
    assert merged.config.tie_word_embeddings == is_tied
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == is_tied
    if kind != "gpt2":
        assert isinstance(merged.model.layers[0].mlp.up_proj.weight, QuantizedTensor)


def test_a_layer_left_in_bfloat16_keeps_a_light_update():
    layers = anybit.nn.Linear(32, 512), torch.nn.Linear(512, 512)
    tuned = get_peft_model(
        torch.nn.Sequential(*layers).bfloat16(), LoraConfig(target_modules=["1"])
    )
    before, update = (
        layers[1].weight.float(),
        stirred(tuned, 1e-4).model[1].get_delta_weight("default"),
    )
    moved = tuned.merge_and_unload()[1].weight.float() - before
    assert ((moved * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.05)


@both_families
def test_a_merged_model_is_tuned_and_merged_again(config, tmp_path):
    model = anybit.quantize(random_model("llama"), config)
    for turn in ("first", "second"):
        start = logits(model)
        settings = LoraConfig(target_modules="all-linear", r=4, use_dora=turn == "second")
        tuned = stirred(get_peft_model(model, settings), 1e-3)
        to_float(reference := copy.deepcopy(tuned))
        gradients = []
        for each in (tuned, reference):
            each(IDS, labels=IDS).loss.backward()
            gradients.append(each.get_decoder().layers[0].mlp.up_proj.lora_A.default.weight.grad)
        assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
        model = reloaded(tuned.merge_and_unload(), tmp_path / turn)
        if settings.use_dora and config.format == "trellis4":  # whose row scales are rounded
            moved, update = logits(model) - start, logits(reference) - start
            assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.05)
            assert (moved - update).norm() < 0.003 * start.norm()
        else:
            assert_keeps(model, logits(reference), start)


@both_families
def test_new_tokens_are_trained_and_merged(config, tmp_path):
    model = anybit.quantize(random_model("llama"), config)
    start = logits(model)
    model.resize_token_embeddings(104)
    torch.testing.assert_close(logits(model)[..., :101], start)
    start, settings = logits(model), LoraConfig(**EMBEDDING)
    tuned = stirred(get_peft_model(model, settings), 1e-3)
    wanted = logits(tuned)
    assert_keeps(reloaded(tuned.merge_and_unload(), tmp_path), wanted, start)


def test_other_methods_are_merged_in_float_and_say_the_cost(tmp_path):
    settings = LoHaConfig(target_modules=["up_proj"])
    model = anybit.quantize(random_model("llama"), EXACT)
    start, tuned = logits(model), stirred(get_peft_model(model, settings), 1e-2)
    wanted = logits(tuned)
    with pytest.warns(UserWarning, match=r"left in float, which adds 0\.\d MB"):
        merged = tuned.merge_and_unload()
    assert_keeps(reloaded(merged, tmp_path), wanted, start)


def test_a_method_that_peft_will_not_merge_stays_quantized():
    model = anybit.quantize(random_model("llama"), EXACT)
    with pytest.raises(ValueError, match="Cannot merge ia3"):
        get_peft_model(model, IA3Config()).merge_and_unload()
    assert isinstance(model.model.layers[0].self_attn.k_proj.weight, QuantizedTensor)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}])
def test_two_adapters_merge_as_on_floats_and_unmerge_exactly(settings):
    model = anybit.quantize(random_model("llama-biases"), EXACT)
    tuned = get_peft_model(model, LoraConfig(target_modules="all-linear", **settings))
    tuned.add_adapter("other", LoraConfig(target_modules=["up_proj"], **settings))
    tuned.base_model.set_adapter(["default", "other"])
    before, weight = logits(stirred(tuned, 1e-2)), model.model.layers[0].mlp.up_proj.weight
    to_float(reference := copy.deepcopy(tuned))
    for each in (tuned, reference):
        each.merge_adapter()
    torch.testing.assert_close(logits(tuned), logits(reference), rtol=0, atol=2e-3)
    tuned.unmerge_adapter()
    assert model.model.layers[0].mlp.up_proj.weight.equal(weight)
    torch.testing.assert_close(logits(tuned), before, rtol=0, atol=1e-4)


@pytest.mark.parametrize("safe", [False, True])
def test_a_refused_merge_changes_nothing(safe):
    model = torch.nn.Sequential(anybit.nn.Linear(40, 50))
    layer = get_peft_model(model, LoraConfig(target_modules=["0"])).model[0]
    before = layer.weight.dequantize()
    layer.lora_B.default.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        layer.merge(safe_merge=safe)
    assert not layer.merged and torch.equal(layer.weight.dequantize(), before)


def mixture(kind):
    """Quantized, and in float with the same values."""
    config = tf.AutoConfig.for_model(kind, **MIXTURES[kind] | {"num_hidden_layers": 2})
    floats = stirred(tf.AutoModelForCausalLM.from_config(config), 0.1)
    model = anybit.quantize(copy.deepcopy(floats), EXACT)
    for name, weight in floats.named_parameters():
        owner, _, own = name.rpartition(".")
        experts = model.get_submodule(owner)
        if weight.dim() < 3:
            weight.data = model.get_parameter(name).data + 0
            continue
        for index in range(len(weight)):
            views = anybit.nn.experts.expert_matrices(experts, own, weight.data, index)
            for layer, view in views.items():
                view.copy_(experts.get_parameter(f"{index}.{layer}.weight"))
    return model, floats


@pytest.mark.parametrize("kind", MIXTURES)
def test_lora_on_fused_experts_trains_as_on_the_float_model_and_merges(kind, tmp_path):
    model, floats = mixture(kind)
    start, bare = logits(model), copy.deepcopy(model)
    settings = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=FUSED)
    tuned = stirred(get_peft_model(model, settings), 0.01)
    tuned.save_pretrained(tmp_path / "adapter")
    reference = PeftModel.from_pretrained(floats, tmp_path / "adapter", is_trainable=True).eval()
    gradients = []
    for each in (tuned, reference):
        each(IDS, labels=IDS).loss.backward()
        gradients.append({n: p.grad for n, p in each.named_parameters() if p.requires_grad})
    assert any("experts.base_layer.lora_B" in name for name in gradients[0])
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-5)
    with tuned.disable_adapter():
        torch.testing.assert_close(logits(tuned), start)
    bare.load_adapter(tmp_path / "adapter")
    tuned.merge_adapter()
    tuned.unmerge_adapter()
    for each in (bare, reloaded(tuned.merge_and_unload(), tmp_path / "merged")):
        assert_keeps(each, logits(reference), start)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_float_mixtures_adapter_on_all_layers_loads_on_the_quantized_one(kind, tmp_path):
    model, floats = mixture(kind)
    start = logits(model)
    reference = stirred(get_peft_model(floats, LoraConfig(target_modules="all-linear")), 0.01)
    reference.save_pretrained(tmp_path)
    tuned = PeftModel.from_pretrained(model, tmp_path)
    assert_keeps(tuned, logits(reference), start)
    assert_keeps(tuned.merge_and_unload(), logits(reference), start)
