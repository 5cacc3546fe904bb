"""Traced models' logits beside Transformers', at every position and past their windows."""

from unittest.mock import patch

import pytest
import torch
from architectures import random_adapter
from every_model import TEXT_IDS, save_small_model, small_model
from every_route import manual_rows
from oracle import engine_logits, relative_error
from safetensors.torch import load_file, save_file

import anybit
from anybit import Engine, EngineConfig, SamplingParams
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.ir import ops
from anybit.quantization.calibration import sources

IDS = torch.randint(TEXT_IDS.start, TEXT_IDS.stop, (90,), generator=torch.manual_seed(0)).tolist()
NATIVE = EngineConfig(route="native")
FAMILIES = ["qwen3_5_moe_text", "gemma4", "gpt_oss", "ministral3", "deepseek_v3", "nemotron_h"]
SETTINGS = {
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        }
    },
}


def slow(*kinds):
    return [pytest.param(each, marks=pytest.mark.slow) for each in kinds if each not in FAMILIES]


def error_of(engine, model, adapter=0):
    """At the worst position. Rounding can flip a near tie between experts, which shows in all
    later positions, so a mixture gets several prompts. A wrong graph fails on each."""
    errors = []
    for start in range(0, 80, 10) if "Experts" in str(model) else [0]:
        ids = (IDS * 2)[start : start + 70]
        ours = engine_logits(engine, ids, (37, 1, 1, 5), adapter)
        with torch.no_grad():
            theirs = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float()
        is_allowed = theirs > torch.finfo(torch.float32).min
        gaps, sizes = (each.where(is_allowed, 0).norm(dim=1) for each in (ours - theirs, theirs))
        errors.append((gaps / sizes).max().item())
        if errors[-1] < 0.01:
            break
    return min(errors)


NATIVE_TYPES = [kind for kind, row in manual_rows().items() if "| native |" in row]


@pytest.mark.parametrize("kind", FAMILIES + slow(*NATIVE_TYPES))
def test_logits_match_transformers(kind, tmp_path):
    model = save_small_model(kind, tmp_path, **SETTINGS.get(kind, {}))
    model.set_attn_implementation("eager")
    assert error_of(Engine.from_pretrained(tmp_path, NATIVE), model) < 0.01


@pytest.mark.parametrize(
    "kind", ["qwen3_next", "gemma4_text", *slow("granitemoehybrid", "lfm2", "glm4_moe_lite")]
)
def test_a_mixed_batch_and_a_reused_prefix_change_nothing(kind, tmp_path):
    model = save_small_model(kind, tmp_path)
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0)
    engine = Engine.from_pretrained(tmp_path, EngineConfig(route="native", max_num_tokens=32))
    prompts = [IDS[80:], IDS[:60]]
    found = engine.generate(prompts, params)
    before = engine.core.computed_tokens
    prompts.append(IDS[:60] + found[1].token_ids + IDS[60:70])
    found += engine.generate(prompts[2:], params)
    assert engine.core.computed_tokens - before < 35
    for prompt, completion in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt + completion.token_ids])
        expected = model(ids, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1)
        for token, ours, theirs in zip(
            completion.token_ids, completion.logprobs, expected, strict=False
        ):
            assert ours[token] == pytest.approx(theirs[token].item(), abs=0.02)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deepseek_v3", {}),  # with the matrix that latent attention absorbs
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("qwen3_5_text", {"use_dora": True}),
                ("gemma4_text", {"target_modules": ["embed_tokens", "q_proj"]}),
                ("gemma3", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
                ("granite", {"modules_to_save": ["input_layernorm", "lm_head"], "vocabulary": 330}),
                ("gpt_neox", {"trainable_token_indices": [9, 11]}),
                (
                    "nemotron_h",
                    {
                        "target_modules": ["in_proj"],
                        "target_parameters": ["experts.up_proj", "experts.down_proj"],
                    },
                ),
            ]
        ),
    ],
)
def test_adapters_match_peft(kind, settings, tmp_path):
    model = save_small_model(kind, tmp_path / "base")
    model.name_or_path = str(tmp_path / "base")
    adapted = random_adapter(model, tmp_path / "adapter", **settings)
    config = EngineConfig(route="native", adapters={"it": tmp_path / "adapter"})
    engine = Engine.from_pretrained(tmp_path / "base", config)
    assert error_of(engine, adapted, 1) < 0.01
    assert error_of(engine, model) < 0.01
    assert (
        engine_logits(engine, IDS, (), 1)[:, :9] - engine_logits(engine, IDS, ())[:, :9]
    ).abs().max() > 0.1


@pytest.mark.parametrize("kind", ["gpt_oss", *slow("qwen3_5", "glm4_moe_lite", "granitemoehybrid")])
def test_quantized_checkpoints_match_transformers(kind, tmp_path):
    config = anybit.QuantConfig("int4", activations="float")
    anybit.quantize(small_model(kind), config).save_pretrained(tmp_path)
    assert error_of(Engine.from_pretrained(tmp_path, NATIVE), load_model(tmp_path)) < 0.01


@pytest.mark.slow
def test_gpt_oss_runs_in_mxfp4_as_it_ships(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_small_model("gpt_oss", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [each for each in tensors if each.endswith("_proj")]:
        count, cols, rows = tensors.pop(key).shape
        blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, EngineConfig(route="native", activations="float"))
    mixtures = [node.op for node in engine.model.graph.nodes if isinstance(node.op, ops.Experts)]
    assert {each.experts[0].up.spec.format for each in mixtures} == {"mx4"}
    assert error_of(engine, model) < 0.01


@pytest.mark.slow
def test_a_traced_hybrid_quantizes_at_balanced(tmp_path):
    save_small_model("qwen3_5_text", tmp_path / "float", max_position_embeddings=96)
    config = anybit.QuantConfig("int4", effort="balanced", activations="float")
    with patch.dict(sources.TOKENS, balanced=(1024, 1024)):
        quantize_to_folder(str(tmp_path / "float"), tmp_path / "out", config)
    engine = Engine.from_pretrained(tmp_path / "out", NATIVE)
    assert error_of(engine, load_model(tmp_path / "out")) < 0.01


def test_a_placeholder_without_its_image_is_read_as_transformers_reads_it(tmp_path):
    model = save_small_model("gemma4", tmp_path)
    ids = [9, model.config.image_token_id, 10, model.config.audio_token_id, 11]
    ours = engine_logits(Engine.from_pretrained(tmp_path, NATIVE), ids, (2,))
    assert relative_error(ours, model(input_ids=torch.tensor([ids])).logits[0]) < 0.01
