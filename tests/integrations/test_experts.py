import copy
import pickle

import pytest
import torch
import transformers as tf
from architectures import BASE, IDS, MOE, error_of
from peft import LoraConfig, PeftModel, get_peft_model

import anybit
from anybit import QuantConfig, QuantizedTensor
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.nn.experts import expert_matrices, fused_names

KINDS = {
    "mixtral": BASE | {"num_local_experts": 4},
    "qwen3_moe": BASE | MOE,
    "gpt_oss": BASE | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "granitemoe": BASE | {"num_local_experts": 4},
}
EXACT = QuantConfig(activations="float")
TOKENS = torch.tensor([IDS[:40]])

pytestmark = pytest.mark.filterwarnings("ignore:The fit is unweighted")


def mixture(kind):
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **KINDS[kind]))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


@torch.no_grad()
def with_values_of(quantized, fused):
    """Transformers' own fused model, holding what the quantized one stands for."""
    for name, parameter in fused.named_parameters():
        owner, _, own = name.rpartition(".")
        if own not in fused_names(module := fused.get_submodule(owner)):
            parameter.copy_(quantized.get_parameter(name))
            continue
        for index in range(len(parameter)):
            for layer, view in expert_matrices(module, own, parameter, index).items():
                view.copy_(quantized.get_parameter(f"{owner}.{index}.{layer}.weight"))
    return fused


def output_and_gradient(model):
    x = torch.randn(1, 30, 72, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = model(inputs_embeds=x).logits
    return y, torch.autograd.grad(y.square().sum(), x)[0]


@pytest.mark.parametrize(
    ("kind", "format"), [*((each, "any4") for each in KINDS), ("qwen3_moe", "trellis4")]
)
def test_experts_are_quantized_at_load_and_match_the_fused_model(kind, format, tmp_path, caplog):
    original, config = mixture(kind), QuantConfig(format, activations="float")
    original.save_pretrained(tmp_path / "float")
    model, report = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config, output_loading_info=True
    )
    assert not any(report.values())
    weights = [each for name, each in model.named_parameters() if name.endswith("_proj.weight")]
    assert all(isinstance(each, QuantizedTensor) for each in weights)
    assert all(each.dim() < 3 for each in model.parameters())
    in_place = anybit.quantize(copy.deepcopy(original), config)
    assert in_place(TOKENS).logits.equal(model(TOKENS).logits)
    for ours, theirs in zip(
        output_and_gradient(model),
        output_and_gradient(with_values_of(model, original)),
        strict=True,
    ):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    for name, saved in (("loaded", model), ("in place", in_place)):
        saved.save_pretrained(tmp_path / name)
        again, report = tf.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(report.values())
        assert again(TOKENS).logits.equal(model(TOKENS).logits)
    quantize_to_folder(str(tmp_path / "float"), tmp_path / "written", config)
    written = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "written")
    assert written(TOKENS).logits.equal(model(TOKENS).logits)
    if kind in ("mixtral", "qwen3_moe"):
        assert error_of(tmp_path / "loaded", original) < 0.01


def test_each_projection_is_one_grouped_multiply():
    model = anybit.quantize(mixture("mixtral"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        grouped = model(TOKENS).logits
    assert [each.name for each in profile.events()].count("anybit::linear_grouped") == 3 * 3
    for layer in model.modules():
        layer.register_forward_pre_hook(lambda *_: None)
    assert model(TOKENS).logits.equal(grouped)


def test_experts_survive_a_pickle():
    experts = anybit.quantize(mixture("mixtral")).model.layers[0].mlp.experts
    given = torch.randn(5, 72), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert pickle.loads(pickle.dumps(experts))(*given).equal(experts(*given))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_skipped_experts_keep_their_values_through_a_save(kind, tmp_path):
    original = mixture(kind)
    original.save_pretrained(tmp_path / "float")
    config = QuantConfig(skip=["layers.0.mlp.experts", "experts.1.up_proj"])
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    loaded.save_pretrained(tmp_path / "0")
    anybit.quantize(copy.deepcopy(original), config).save_pretrained(tmp_path / "1")
    quantize_to_folder(str(tmp_path / "float"), tmp_path / "2", config)
    for at in range(3):
        again = tf.AutoModelForCausalLM.from_pretrained(tmp_path / str(at))
        name = "model.layers.0.mlp.experts.down_proj"
        assert again.get_parameter(name).equal(original.get_parameter(name))
        expert = again.get_submodule("model.layers.2.mlp.experts.1")
        assert type(expert.up_proj.weight) is torch.nn.Parameter
        assert isinstance(expert.gate_proj.weight, QuantizedTensor)
        assert again(TOKENS).logits.equal(loaded(TOKENS).logits)


def test_a_refused_config_leaves_the_experts_fused():
    model = mixture("mixtral")
    before = list(model.state_dict())
    with pytest.raises(anybit.AnybitError, match="matches no"):
        anybit.quantize(model, QuantConfig(skip=["nothing"]))
    assert list(model.state_dict()) == before


def test_calibration_improves_experts_and_a_budget_counts_them(tmp_path):
    original = mixture("mixtral")
    batches = list(torch.randint(101, (6, 1, 200)))
    held_out = torch.randint(101, (8, 200))  # among a few tokens, one changed route would decide
    wanted, errors = original(held_out).logits, []
    for effort, calibration in (("fast", None), ("balanced", batches)):
        config = QuantConfig("any3", effort=effort)
        model = anybit.quantize(copy.deepcopy(original), config, calibration=calibration)
        errors.append((model(held_out).logits - wanted).norm())
    assert errors[1] < 0.95 * errors[0]
    anybit.quantize(original, QuantConfig(size=320_000)).save_pretrained(tmp_path)
    assert 0.99 * 320_000 < (tmp_path / "model.safetensors").stat().st_size <= 320_000


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_lora_trains_each_expert_and_loads_again(kind, tmp_path):
    anybit.quantize(mixture(kind)).save_pretrained(tmp_path / "base")
    base, other, third = (
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(3)
    )
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert base.get_submodule(
        "model.layers.0.mlp.experts.1.up_proj.lora_B.default"
    ).weight.grad.any()
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(other, tmp_path / "adapter")
    third.load_adapter(tmp_path / "adapter")
    for each in (again, third):
        torch.testing.assert_close(each(TOKENS).logits, model(TOKENS).logits)


def test_mixtrals_names_reach_its_experts():
    tuned = get_peft_model(
        anybit.quantize(mixture("mixtral")), LoraConfig(target_modules=["w1", "w3"])
    )
    assert sum(each.requires_grad for each in tuned.parameters()) == 3 * 4 * 2 * 2


def test_a_large_tensor_that_stays_in_float_is_reported():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Conv1d(1024, 1024, 1))
    with pytest.warns(UserWarning, match=r"4 MB stay unquantized, in 1\.weight"):
        anybit.quantize(model)
