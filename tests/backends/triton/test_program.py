import pytest
import torch
from architectures import (
    IDS,
    MODELS,
    error_of,
    random_adapter,
    random_model,
    with_quantized_experts,
)
from backends import recurrence_cases
from backends.attention_cases import CASES, LARGER, check
from foreign import gptq_model
from oracle import relative_error

import anybit
from anybit import Engine, EngineConfig, SamplingParams
from anybit.backends.triton import launch
from anybit.backends.triton.matmul.experts import Bank
from anybit.backends.triton.program import TritonProgram
from anybit.engine.model import Model
from anybit.formats.spec import Spec
from anybit.ir.step import EMBEDDED, Capacity
from anybit.ir.values import Matrix

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("recorder")]

# Past the sliding window, in a step too long to capture and two that are captured.
STEPS = {"ids": IDS[:68], "steps": (65, 1)} if launch.INTERPRETED else {}
# The others differ from these only in their rotary frequencies, biases or routing.
DISTINCT = ["llama-one-kv-head", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3-longrope"]
DISTINCT += ["gpt2", "mixtral"]


@pytest.mark.parametrize("name", DISTINCT if launch.INTERPRETED else MODELS)
def test_each_architecture_matches_transformers(name, device, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path)
    assert error_of(tmp_path, model, **STEPS) < 0.005


def test_a_quantized_model_with_either_activations_and_cache(quick, tmp_path, use_backend):
    use_backend("reference")
    config = anybit.QuantConfig(activations="float", overrides={"*.c_fc": "int5"})
    model = anybit.quantize(random_model("gpt2"), config)
    model.save_pretrained(tmp_path)
    theirs = model(torch.tensor([IDS]))

    def cut(ids):
        return type(theirs)(logits=theirs.logits[:, : ids.shape[1]])

    cut.config = model.config
    use_backend("triton")
    assert error_of(tmp_path, cut, **STEPS) < 0.005
    rounded = {"activations": "int8", "kv_cache_dtype": "int8"}
    assert error_of(tmp_path, cut, IDS[:66], [], **rounded) < 0.06


def test_trellises_and_tables_share_a_captured_step(quick, tmp_path, use_backend):
    use_backend("reference")
    overrides = {"k_proj": "any4", "v_proj": "trellis5", "embed_tokens": "trellis6"}
    config = anybit.QuantConfig("trellis3", effort="fast", activations="float", overrides=overrides)
    model = anybit.quantize(random_model("llama", 1), config)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([IDS[:2]])).logits[0]
    use_backend("triton")
    program = Model(tmp_path).capture(EngineConfig(), Capacity(8, 8, 16, 1))
    for position, wanted in enumerate(expected):
        ours = program.run([([IDS[position]], position, [0], 1)])
        assert relative_error(torch.tensor(ours)[0], wanted) < 0.03
    assert type(program) is TritonProgram and set(program._replays) == {1}


def test_quantized_experts(quick, tmp_path):
    folder, model = with_quantized_experts("qwen3-moe", tmp_path)
    steps = {"ids": IDS[:10], "steps": (9,)} if launch.INTERPRETED else {}
    assert error_of(folder, model, **steps, activations="float") < 0.005


def test_an_import_with_permuted_columns_runs_in_a_captured_step(quick, tiny_llama, tmp_path):
    folder, model = gptq_model(tiny_llama, tmp_path / "gptq")
    assert error_of(folder, model, list(range(1, 8)), (6,), activations="float") < 3e-3


def test_experts_with_permuted_columns_stay_out_of_banks():
    """A bank's kernel reads the bytes directly, and would ignore the order."""
    spec = Spec("int4", 32, False, 16, 64, permuted=True)
    for each in (spec, spec.unpermuted):
        assert Bank.holds([Matrix(16, 64, torch.empty(0), each)]) != each.permuted


def test_captured_batches_give_the_native_engines_tokens(device, tiny_llama, use_backend):
    prompts, texts = [IDS[:15], IDS[20:23], [5]], []
    params = [SamplingParams(max_tokens=count, temperature=0) for count in (5, 3, 3)]
    for name in ("cpu", "triton"):
        use_backend(name)
        engine = Engine.from_pretrained(tiny_llama, EngineConfig(max_seq_len=64))
        texts.append([each.token_ids for each in engine.generate(prompts, params)])
    assert texts[0] == texts[1]
    program = engine.core.program
    assert type(program) is TritonProgram and set(program._replays) == {1, 4}


def test_captured_steps_follow_each_requests_adapter(device, tmp_path, use_backend):
    model, adapters = random_model("llama"), {"a": tmp_path / "a", "b": tmp_path / "b"}
    model.save_pretrained(tmp_path)
    random_adapter(model, adapters["a"], target_modules=["up_proj", "lm_head"])
    random_adapter(model, adapters["b"], use_dora=True)
    chances = []
    for backend in ("cpu", "triton"):
        use_backend(backend)
        engine = Engine.from_pretrained(tmp_path, EngineConfig(max_seq_len=64, adapters=adapters))
        # Steps of one size: with no adapter, with two, and with them the other way round.
        names = (None, None), ("a", "b"), ("b", None)
        params = [
            [SamplingParams(max_tokens=1, logprobs=101, adapter=n) for n in own] for own in names
        ]
        done = [each for own in params for each in engine.generate([[5], [6]], own)]
        chances.append(torch.tensor([[each.logprobs[0][t] for t in range(101)] for each in done]))
    torch.testing.assert_close(chances[1], chances[0], atol=0.02, rtol=0)
    assert set(engine.core.program._adapted_replays) == {2}


def test_adapters_on_experts_and_with_new_tokens_match_peft(device, tmp_path):
    """In steps that are captured, except where experts have updates."""
    model, folders = random_model("mixtral", 1), [tmp_path / "experts", tmp_path / "tokens"]
    model.save_pretrained(tmp_path)
    new = {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"], "vocabulary": 104}
    models = [model, random_adapter(model, folders[0]), random_adapter(model, folders[1], **new)]
    program = Model(tmp_path, adapters=folders).capture(EngineConfig(), Capacity(8, 8, 16, 3))
    for position, numbers in enumerate([[0, 1, 2], [2, 0]]):
        chunks = [([IDS[position]], position, [each], 1) for each in numbers]
        for number, ours in zip(numbers, torch.tensor(program.run(chunks, numbers)), strict=True):
            theirs = models[number](torch.tensor([IDS[: position + 1]])).logits[0, -1]
            assert relative_error(ours[: len(theirs)], theirs) < 0.005
    shared, own = program._programs
    assert (set(shared._replays), shared._adapted_replays) == ({1}, {})
    assert set(own._adapted_replays) == {1} and own._caches is shared._caches


def test_a_step_with_embeddings_or_hidden_states_is_not_replayed(device, tmp_path):
    model, given = random_model("llama", 1), torch.randn(1, 72)
    model.save_pretrained(tmp_path)
    program = Model(tmp_path).capture(EngineConfig(), Capacity(8, 8, 16, 1))
    theirs = model(inputs_embeds=given[None], output_hidden_states=True)
    for hidden, wanted in enumerate([theirs.logits, theirs.hidden_states[-1]]):
        ours = program.run([([EMBEDDED], 0, [0], 1)], (), given, bool(hidden))
        assert relative_error(torch.tensor(ours), wanted[0]) < 0.005
    assert not program._replays


@pytest.mark.parametrize("name", CASES if launch.INTERPRETED else CASES | LARGER)
def test_attention_matches_float64_over_scattered_pages(name, device):
    check((CASES | LARGER)[name], None)


@pytest.mark.parametrize("name", recurrence_cases.CASES)
def test_recurrences_match_float64_in_captured_steps(name, device):
    program = recurrence_cases.check(recurrence_cases.CASES[name], None, length=10)
    assert set(program._replays) == {8, 16}
