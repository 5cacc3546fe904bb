"""LoRA adapters on the engine, against PEFT on Transformers."""

import json
from dataclasses import replace

import pytest
import torch
from architectures import IDS, error_of, random_adapter, random_model
from oracle import engine_logits
from safetensors.torch import load_file, save_file

import anybit
from anybit import AnybitError, Engine, EngineConfig, SamplingParams

PATTERNS = {
    "rank_pattern": {"k_proj": 19, r"layers\.1\..*up_proj": 1, "proj": 3},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3, "down_proj": 20},
}
CASES = {
    "plain": ("llama", {}),
    "patterns": ("qwen3", PATTERNS | {"use_rslora": True, "lora_alpha": 4}),
    "some layers": ("gemma2", {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "dora": ("llama-biases", {"use_dora": True}),
    "bias": ("llama-biases", {"lora_bias": True}),
    "tied head": ("llama", {"target_modules": ["lm_head"], "use_dora": True}),
    "fused": ("phi3", {}),
    "conv1d": ("gpt2", {"use_dora": True}),
    "beside experts": ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_pefts_on_both_programs(case, tmp_path, use_backend):
    name, settings = CASES[case]
    model, options = random_model(name), {"adapter": tmp_path / "lora", "ids": IDS[:70]}
    options["steps"] = 50, 1
    model.save_pretrained(tmp_path)
    adapted = random_adapter(model, tmp_path / "lora", **settings)
    assert error_of(tmp_path, model, **options) > 0.03
    for backend in ("cpu", "reference"):
        use_backend(backend)
        assert error_of(tmp_path, adapted, **options) < 0.005


def test_dora_takes_its_norms_from_the_quantized_weights(tmp_path):
    model, plain = random_model("llama"), random_model("llama")
    anybit.quantize(model, anybit.QuantConfig(format="int3")).save_pretrained(tmp_path)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        theirs.data = ours.data + 0
    adapted = random_adapter(plain, tmp_path / "lora", use_dora=True)
    assert error_of(tmp_path, adapted, adapter=tmp_path / "lora", activations="float") < 0.005


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("adapted"), random_model("llama-biases")
    random_adapter(model, folder / "a", r=17, target_modules=["q_proj", "v_proj", "lm_head"])
    random_adapter(model, folder / "b", use_dora=True)
    anybit.quantize(model).save_pretrained(folder)
    return folder


def load(folder, names="ab", **settings):
    adapters = {name: folder / name for name in names}
    return Engine.from_pretrained(folder, EngineConfig(adapters=adapters, **settings))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_request_ignores_its_batch_and_other_adapters_prefixes(backend, folder, use_backend):
    use_backend(backend)
    params = SamplingParams(max_tokens=6, logprobs=2, ignore_eos=True)
    names = [None, "a", "b", "a", None, "b"]
    alone = {
        name: load(folder, name or "").generate(IDS[:40], replace(params, adapter=name))[0]
        for name in set(names)
    }
    assert len({str(each.logprobs) for each in alone.values()}) == 3
    engine = load(folder, max_num_tokens=40)
    mixed = engine.generate([IDS[:40]] * 6, [replace(params, adapter=name) for name in names])
    assert engine.core.computed_tokens == 3 * 40 + 3 * 8 + 6 * 5  # each reused its own prefix
    for name, found in zip(names, mixed, strict=True):
        if backend == "cpu":
            assert found == alone[name]
        for ours, theirs in zip(found.logprobs, alone[name].logprobs, strict=True):
            assert ours == pytest.approx(theirs, abs=0.01)


def test_logits_are_the_same_bits_however_the_tokens_are_cut(folder):
    engine = load(folder)
    for adapter in (1, 2):
        whole = engine_logits(engine, IDS[:90], [], adapter)
        assert torch.equal(engine_logits(engine, IDS[:90], [1, 1, 3, 25, 49], adapter), whole)


def test_a_request_names_an_adapter_and_never_a_folder(folder):
    with pytest.raises(AnybitError, match=r"no adapter .* EngineConfig.adapters"):
        load(folder, "a").generate([1], SamplingParams(adapter=str(folder / "b")))
    config = load(folder).config
    assert EngineConfig.from_json(config.to_json()) == config
    with pytest.raises(AnybitError, match="map names to folders"):
        EngineConfig(adapters=[folder])


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type = 'SEQ_CLS'"),
        ({"modules_to_save": "lm_head"}, {}, "modules_to_save that is no list"),
        ({"trainable_token_indices": [-1]}, {}, "no token ids"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"use_next_years_lora": True}, {}, "use_next_years_lora"),
        ({"r": 4}, {}, r"has shape \[17, 72\], where .* \[4, 72\]"),
        ({"r": 0}, {}, "the rank 0"),
        ({"lora_alpha": "8"}, {}, "lora_alpha '8'"),
        ({"rank_pattern": {"(": 1}}, {}, "bad pattern in rank_pattern"),
        ({"use_dora": True}, {}, "lacks .*lora_magnitude_vector"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(72)}, "does not call for"),
        ({}, {f"{Q}.lora_B.weight": torch.full((72, 17), torch.nan)}, "no finite floats"),
        ({}, {"model.embed_tokens.lora_embedding_A": torch.ones(1)}, "lora_embedding_A"),
        ({}, {"model.embed_tokens.weight": torch.ones(103, 72)}, "for 101 and for 103 tokens"),
        (
            {},
            {"base_model.model.lm_head.lora_B.weight": torch.ones(10**6, 1)},
            "may have 1 to 131,173",
        ),
        ({}, {"score.weight": torch.ones(2, 72)}, "changes score, which this model lacks"),
        ({}, {"model.norm.weight": torch.ones(71)}, r"has shape \[71\]"),
        ({}, {"lm_head.base_layer.weight": torch.ones(1)}, r"has shape \[1\]"),
        ({}, {Q.replace("0", "9") + ".lora_A.weight": torch.ones(1)}, "changes model.layers.9"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_run_is_refused_by_name(settings, tensors, message, folder, tmp_path):
    config, weights = "adapter_config.json", "adapter_model.safetensors"
    settings = json.loads((folder / "a" / config).read_text()) | settings
    (tmp_path / config).write_text(json.dumps(settings))
    save_file(load_file(folder / "a" / weights) | tensors, tmp_path / weights)
    with pytest.raises(AnybitError, match=message):
        Engine.from_pretrained(folder, EngineConfig(route="native", adapters={"it": tmp_path}))


def test_a_pickle_is_never_read(folder, tmp_path):
    config = EngineConfig(adapters={"it": tmp_path})
    with pytest.raises(AnybitError, match=r"no adapter_config.json"):
        Engine.from_pretrained(folder, config)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    torch.save({}, tmp_path / "adapter_model.bin")
    with pytest.raises(AnybitError, match="never unpickles"):
        Engine.from_pretrained(folder, config)
