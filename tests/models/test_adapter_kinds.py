"""Adapters that add tokens, save whole modules or reach experts, against PEFT's logits."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers as tf
from architectures import IDS, error_of, random_adapter, random_model, with_quantized_experts
from safetensors.torch import load_file, save_file

import anybit
from anybit import EngineConfig
from anybit.engine.model import Model
from anybit.formats.state import from_state, to_state
from anybit.ir.step import Capacity

pytestmark = pytest.mark.filterwarnings("ignore:.*does not name its base model")

TIED, UNTIED = "llama", "llama-biases"
Q = {"target_modules": ["q_proj"]}
SAVED = {"save_embedding_layers": True}
GROWN, SHRUNK = {"vocabulary": 107}, {"vocabulary": 90}
EMBEDDING = {"target_modules": ["embed_tokens"]}
BOTH = {"target_modules": ["embed_tokens", "lm_head"]}
TYING = {"ensure_weight_tying": True}
FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def saving(*modules):
    return Q | {"modules_to_save": list(modules)}


def tokens(indices):
    return Q | {"trainable_token_indices": indices}


CASES = {
    "grown": (UNTIED, Q | GROWN | SAVED),
    "grown, tied": (TIED, Q | GROWN | SAVED),
    "grown, rows not saved": (TIED, BOTH | GROWN),
    "shrunk": (UNTIED, Q | SHRUNK | SAVED),
    "shrunk, rows not saved": (UNTIED, EMBEDDING | SHRUNK),
    "saved tables": (TIED, saving("embed_tokens", "lm_head") | GROWN | SAVED),
    "saved embedding, tied": (TIED, saving("embed_tokens")),
    "saved embedding, tied, grown": (TIED, saving("embed_tokens") | GROWN | SAVED),
    "saved embedding, kept tied": (TIED, saving("embed_tokens") | TYING),
    "saved head, tied, grown": (TIED, saving("lm_head") | GROWN | SAVED),
    "saved norms": ("gemma3", saving("norm", "input_layernorm", "q_norm")),
    "saved linears": (UNTIED, saving("o_proj", "mlp")),
    "saved conv1d": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_proj", "wpe"]}),
    "saved biases": (UNTIED, {"bias": "all", "use_dora": True}),
    "saved experts": ("mixtral", saving("experts", "gate")),
    "tokens": (UNTIED, tokens([IDS[3], IDS[0]])),
    "tokens, tied": ("gemma2", tokens([IDS[3], IDS[0]])),
    "many tokens": (TIED, tokens(list(range(5, 80)))),
    "tokens by layer": (TIED, tokens({"embed_tokens": IDS[:2], "lm_head": [7, 3, 9]})),
    "tokens, grown": (TIED, tokens([101, 106]) | GROWN | SAVED),
    "tokens, grown, rows not saved": (UNTIED, tokens([106, 103]) | GROWN),
    "embedding": (UNTIED, EMBEDDING),
    "embedding, scaled and tied": ("gemma2", EMBEDDING | {"use_rslora": True}),
    "embedding, tied, grown": (TIED, EMBEDDING | GROWN | SAVED),
    "embedding, kept tied": (TIED, EMBEDDING | TYING),
    "embedding, dora": ("gemma2", BOTH | {"use_dora": True}),
    "head, tied, grown": (TIED, {"target_modules": ["lm_head"]} | GROWN | SAVED),
    "positions": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "fused experts": ("qwen3-moe", FUSED | {"rank_pattern": {"gate_up_proj": 3}}),
    "one fused parameter": ("mixtral", FUSED | {"target_parameters": ["experts.gate_up_proj"]}),
    "router": (
        "mixtral",
        FUSED | {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 20}},
    ),
    "all of a mixture": ("qwen3-moe", {}),
}


def ids_for(vocabulary, count=24):
    """With the last tokens, which may be new ones."""
    return [each % vocabulary for each in IDS[: count - 6]] + [*range(vocabulary - 6, vocabulary)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def model_and_folder(name):
        if name not in models:
            models[name] = random_model(name, 2), tmp_path_factory.mktemp(name)
            models[name][0].save_pretrained(models[name][1])
        return models[name]

    return model_and_folder


@pytest.mark.parametrize("case", CASES)
def test_logits_match_pefts_on_both_programs(case, saved, tmp_path, use_backend):
    name, settings = CASES[case]
    model, folder = saved(name)
    adapted = random_adapter(model, tmp_path, **settings)
    options = {"adapter": tmp_path, "ids": ids_for(adapted.config.vocab_size), "steps": (20, 1)}
    if "vocabulary" not in settings:
        assert error_of(folder, model, **options) > 0.03
    for backend in ("cpu", "reference"):
        use_backend(backend)
        assert error_of(folder, adapted, **options) < 0.005


def logits_of(model, prompts, adapters, steps=(10, 1)):
    """Of every position of each prompt, with all of them in each step."""
    program = model.capture(EngineConfig(activations="float"), Capacity(256, 256, 64, 64))
    pages = [[2 * each + 1, 2 * each] for each in range(len(prompts))]
    found, first = [], 0
    for count in (*steps, len(prompts[0]) - sum(steps)):
        chunks = [
            (ids[first : first + count], first, own, count)
            for ids, own in zip(prompts, pages, strict=True)
        ]
        found.append(torch.tensor(program.run(chunks, adapters)).split(count))
        first += count
    return [torch.cat(each) for each in zip(*found, strict=True)]


def assert_matches(ours, model, ids):
    theirs = model(torch.tensor([ids])).logits[0].detach()
    size = theirs.shape[1]
    errors = (ours[:, :size] - theirs).norm(dim=1) / theirs.norm(dim=1)
    assert errors.quantile(0.9) < 0.005  # rounding may flip a near tie between experts
    assert (ours[:, size:] == -torch.inf).all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_kind_shares_one_batch_over_packed_experts(backend, tmp_path, use_backend):
    folder, model = with_quantized_experts("qwen3-moe", tmp_path, 2)
    kinds = [FUSED, saving("norm") | GROWN | SAVED, {}, Q | SHRUNK | SAVED, tokens(IDS[:3])]
    folders = [tmp_path / str(each) for each in range(len(kinds))]
    models = [model, *(random_adapter(model, f, **k) for f, k in zip(folders, kinds, strict=True))]
    use_backend(backend)
    ours, numbers = Model(folder, "cpu", folders), [2, 1, 0, 4, 3, 2, 5, 1]
    assert ours.vocabularies == [101, 101, 107, 101, 90, 101]
    prompts = [ids_for(ours.vocabularies[each]) for each in numbers]
    for number, ids, found in zip(numbers, prompts, logits_of(ours, prompts, numbers), strict=True):
        assert_matches(found, models[number], ids)


def test_adapters_add_only_their_own_bytes(saved, tmp_path):
    """No base matrix is held twice, and no expert is expanded to floats."""
    folder, model = with_quantized_experts("mixtral", tmp_path, 2)
    plain = Model(folder, "cpu").weight_bytes
    for name, settings in (("norm", saving("norm")), ("experts", FUSED | {"r": 1})):
        random_adapter(model, tmp_path / name, **settings)
        size = (tmp_path / name / "adapter_model.safetensors").stat().st_size
        assert 0 < Model(folder, "cpu", [tmp_path / name]).weight_bytes - plain < 1.5 * size


@pytest.mark.parametrize("spelling", ["w1", "gate_proj", "before 0.19.1"])
def test_other_ways_to_save_lora_on_experts(spelling, saved, tmp_path):
    model, folder = saved("mixtral")
    adapted = random_adapter(model, tmp_path, **FUSED)
    names = {"w1": "w1 w3 w2", "gate_proj": "gate_proj up_proj down_proj"}.get(spelling, "").split()
    fused, tensors = load_file(tmp_path / "adapter_model.safetensors"), {}
    for key in (key for key in fused if "lora_A" in key):
        other = key.replace("lora_A", "lora_B")
        downs, ups = fused[key].unflatten(0, (4, 5)), fused[other].unflatten(1, (5, 4))
        if not names:  # whose product was each expert's transpose
            tensors[key] = ups.permute(2, 1, 0).flatten(0, 1).clone()
            tensors[other] = downs.permute(2, 1, 0).flatten(1).clone()
            continue
        stem = key.partition(".experts.")[0]
        stem = stem.replace("mlp", "block_sparse_moe") if spelling == "w1" else stem
        layers = names[:2] if "base_layer" in key else names[2:]
        for expert in range(4):
            for layer, up in zip(layers, ups[..., expert].chunk(len(layers)), strict=True):
                tensors[f"{stem}.experts.{expert}.{layer}.lora_A.weight"] = downs[expert].clone()
                tensors[f"{stem}.experts.{expert}.{layer}.lora_B.weight"] = up.clone()
    save_file(
        {k: v.contiguous() for k, v in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    assert error_of(folder, adapted, IDS[:24], (20,), tmp_path) < 0.005


@pytest.mark.parametrize("settings", [BOTH | SAVED, tokens(IDS[:3]), tokens([106]) | GROWN])
@pytest.mark.parametrize("format", ["int3", "trellis3"])
def test_tables_are_edited_from_their_quantized_values(format, settings, tmp_path):
    model, plain = random_model(TIED, 1), random_model(TIED, 1)
    config = anybit.QuantConfig(format, embedding_format=format)
    anybit.quantize(model, config).save_pretrained(tmp_path)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        theirs.data = ours.data + 0
    adapted = random_adapter(plain, tmp_path / "lora", **settings)
    ids = ids_for(adapted.config.vocab_size)
    assert error_of(tmp_path, adapted, ids, (20,), tmp_path / "lora", activations="float") < 0.005


def test_an_adapter_trained_on_the_quantized_model_with_its_embedding_saved(tmp_path):
    config = anybit.QuantConfig(activations="float", embedding_format="int8")
    anybit.quantize(random_model(TIED, 1), config).save_pretrained(tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    adapted = random_adapter(model, tmp_path / "lora", **BOTH, **SAVED)
    assert error_of(tmp_path, adapted, IDS[:24], (20,), tmp_path / "lora") < 0.005


@pytest.mark.parametrize(
    "own", [{"use_dora": True}, {"lora_bias": True}, BOTH | GROWN | SAVED], ids=str
)
def test_an_adapter_beside_the_weights_lies_beneath_every_request(own, saved, tmp_path):
    model, source = saved(UNTIED)
    folder = shutil.copytree(source, tmp_path / "model")
    merged = random_adapter(model, folder, **own).merge_and_unload()
    if "lora_bias" in own:  # Transformers cannot load the others
        assert error_of(folder, tf.AutoModelForCausalLM.from_pretrained(folder)) < 0.005
    kinds = [
        {"use_dora": True},
        saving("o_proj", "lm_head"),
        tokens([3, 110]) | {"vocabulary": 111},
    ]
    folders = [tmp_path / str(each) for each in range(len(kinds))]
    tuned = [random_adapter(merged, f, **k) for f, k in zip(folders, kinds, strict=True)]
    ours = Model(folder, "cpu", [*folders, folder])  # naming its own adapter applies it once
    prompts = [ids_for(each) for each in ours.vocabularies]
    found = logits_of(ours, prompts, range(5))
    for logits, ids, theirs in zip(found, prompts, [merged, *tuned, merged], strict=True):
        assert_matches(logits, theirs, ids)


def test_a_default_adapter_gives_way_to_a_named_one(saved, tmp_path):
    model, folder = saved(TIED)
    tuned = [random_adapter(model, tmp_path / "a", **Q, **GROWN, **SAVED)]
    tuned += [random_adapter(model, tmp_path / "b")]
    ours = Model(folder, "cpu", [tmp_path / "b"], default_adapter=tmp_path / "a")
    for logits, theirs in zip(logits_of(ours, [IDS[:24]] * 2, [0, 1]), tuned, strict=True):
        assert_matches(logits, theirs, IDS[:24])


def test_a_larger_tokenizer_alone_resizes_the_model_as_peft_does(tiny_llama, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny_llama)
    random_adapter(model, tmp_path, **Q)
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert error_of(tiny_llama, theirs, ids_for(259), (20,), tmp_path) < 0.005


def test_a_merged_term_is_beneath_every_request(saved, tmp_path):
    model = random_model(TIED, 1)
    model.save_pretrained(tmp_path / "float")
    state = {}
    for key, weight in model.named_parameters():
        state[key] = weight.data
        if weight.dim() == 2:
            quantized = anybit.quantize_tensor(weight.data)
            spec, parts = from_state(key, quantized._state(key))
            up, down = (
                0.1 * torch.randn(size).bfloat16() for size in [(spec.rows, 3), (3, spec.cols)]
            )
            state |= to_state(key, replace(spec, rank=3), parts | {"up": up, "down": down})
            weight.data = quantized.dequantize() + up.float() @ down.float()
    save_file(state, tmp_path / "float/model.safetensors")
    tuned = [model, random_adapter(model, tmp_path / "a", use_dora=True)]
    tuned += [random_adapter(model, tmp_path / "b", **tokens([IDS[0], 102]), vocabulary=103)]
    ours = Model(tmp_path / "float", "cpu", [tmp_path / "a", tmp_path / "b"])
    for logits, theirs in zip(logits_of(ours, [IDS[:24]] * 3, range(3)), tuned, strict=True):
        assert_matches(logits, theirs, IDS[:24])
