import json
import os
import random
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.engine.decoding import speculation

GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
RANDOM = SamplingParams(max_tokens=40, temperature=0.6, seed=3, ignore_eos=True, logprobs=1)
PROMPTS = [
    [random.Random(n).randrange(1, 257) for n in range(seed, seed + size)]
    for seed, size in enumerate([1, 5, 16, 17, 40, 90, 260, 33])
]


@pytest.fixture
def load(quantized_llama):
    return lambda **settings: Engine.from_pretrained(quantized_llama, EngineConfig(**settings))


@pytest.fixture(scope="module")
def alone(_quantized_llama):
    def fresh():
        return Engine.from_pretrained(_quantized_llama, EngineConfig(device="cpu"))

    return {
        params: [fresh().generate(prompt, params)[0] for prompt in PROMPTS]
        for params in (GREEDY, RANDOM)
    }


def is_idle(engine):
    scheduler = engine.core.scheduler
    return engine.core.is_idle and not (
        scheduler.allocator.users or scheduler.waiting or scheduler.running
    )


def test_greedy_tokens_text_and_logprobs_match_transformers(tiny_llama):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_llama),
        AutoTokenizer.from_pretrained(tiny_llama),
    )
    chat = [{"role": "user", "content": "Grüße"}]
    ids = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    theirs = model.generate(
        ids,
        max_new_tokens=20,
        repetition_penalty=1.5,
        output_logits=True,
        return_dict_in_generate=True,
    )
    params = SamplingParams(max_tokens=20, repetition_penalty=1.5, logprobs=3)
    (ours,) = Engine.from_pretrained(tiny_llama).generate(chat, params)
    assert ours.token_ids == theirs.sequences[0, ids.shape[1] :].tolist()
    assert (ours.text, ours.finish_reason) == (tokenizer.decode(ours.token_ids), "length")
    for token, reported, logits in zip(ours.token_ids, ours.logprobs, theirs.logits, strict=True):
        expected = logits[0].log_softmax(-1)
        assert reported == pytest.approx(
            {each: expected[each].item() for each in (token, *expected.topk(3).indices.tolist())},
            abs=0.01,
        )


@pytest.mark.parametrize("params", [GREEDY, RANDOM])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_tokens": 7},
        {"max_batch_size": 3},
        {"speculation": "ngram"},
        {"kv_cache_bytes": 20 * 6656},
    ],
    ids=str,
)
def test_output_does_not_depend_on_the_batch(load, alone, params, settings):
    engine = load(**settings)
    assert engine.generate(PROMPTS, params) == alone[params] and is_idle(engine)
    assert "kv_cache_bytes" not in settings or engine.core.scheduler.preemptions


def test_a_chats_next_turn_reads_only_its_new_tokens(load):
    engine, first = load(), PROMPTS[6]
    second = first + engine.generate(first, GREEDY)[0].token_ids + [5, 6, 7]
    before = engine.core.computed_tokens
    assert engine.generate(second, GREEDY) == load().generate(second, GREEDY)
    assert engine.core.computed_tokens - before < 16 + 3 + 24


@pytest.mark.parametrize("params", [GREEDY, RANDOM])
@pytest.mark.parametrize("draft", [False, True])
def test_speculation_saves_steps_and_changes_nothing(load, tiny_llama, monkeypatch, draft, params):
    # As if checking and drafting were nearly free, so that the test does not depend on a clock.
    monkeypatch.setattr(
        speculation._Costs,
        "observe",
        lambda self, *_: vars(self).update(step_seconds=1e9, each_token=0.001),
    )
    params = replace(params, max_tokens=100, logit_bias={} if draft else {9: 7})
    engine, plain = (
        load(speculation=None if draft else "ngram", draft_model=tiny_llama if draft else None),
        load(),
    )
    for prompts in (PROMPTS[4], PROMPTS[:3]):
        assert engine.generate(prompts, params) == plain.generate(prompts, params)
    assert engine.core.steps < plain.core.steps and is_idle(engine)


def test_speculation_backs_off_where_guesses_fail(load, monkeypatch):
    monkeypatch.setattr(speculation._Costs, "observe", lambda *_: None)  # the usual costs, no clock
    engine = load(speculation="ngram")
    few = SamplingParams(
        max_tokens=480, temperature=50, seed=0, logit_bias=dict.fromkeys(range(1, 7), 1e4)
    )
    engine.generate([1], few)
    assert engine.core.computed_tokens < 480 * 1.3


def test_seeds_and_n(load):
    engine = load()
    first, again, other = (
        engine.generate(["a", "b"], SamplingParams(max_tokens=9, temperature=2, n=3, seed=seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other and len({each.text for each in first}) == 6


def test_stops(load):
    engine = load()
    letters = {
        "max_tokens": 30,
        "temperature": 9,
        "seed": 0,
        "logit_bias": dict.fromkeys(range(65, 90), 200),
    }
    (full,) = engine.generate("x", SamplingParams(**letters))
    by_text = SamplingParams(stop=[full.text[10:13], "never"], **letters)
    (stopped,) = engine.generate("x", by_text)
    assert (stopped.text, stopped.finish_reason) == (full.text[:10], "stop")
    assert "".join(engine.stream("x", by_text)) == stopped.text
    (stopped,) = engine.generate("x", SamplingParams(stop_token_ids=full.token_ids[1:2], **letters))
    assert (stopped.text, stopped.token_ids) == (full.text[:1], full.token_ids[:2])
    ends = [
        SamplingParams(max_tokens=3, logit_bias={0: 99}, ignore_eos=each) for each in (False, True)
    ]
    assert [(each.token_ids, each.finish_reason) for each in engine.generate(["x", "x"], ends)] == [
        ([0], "stop"),
        ([0] * 3, "length"),
    ]


def test_generation_stops_at_the_end_of_the_context(load):
    (completion,) = load(max_seq_len=20).generate(PROMPTS[3], GREEDY)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_generation_config_gives_the_defaults(load, quantized_llama):
    explicit = SamplingParams(max_tokens=7, temperature=1.5, top_k=50, top_p=0.9, seed=1)
    expected, path = load().generate("x", explicit), quantized_llama / "generation_config.json"
    path.write_text(
        json.dumps({"do_sample": True, "temperature": 1.5, "top_p": 0.9, "max_new_tokens": 7})
    )
    assert load().generate("x", SamplingParams(seed=1)) == expected
    path.write_text(json.dumps({"num_beams": 4}))
    with pytest.raises(AnybitError, match="num_beams"):
        load(route="native")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1] * 101, {}, "101 tokens.* limit is 100"),
        ("x" * 10**6, {}, "characters"),
        ([1, 257], {}, "0 to 256, not 257"),
        ([-1], {}, "0 to 256"),
        ([1.5], {}, "whole"),
        (None, {}, "A prompt is"),
        ([{"content": "x"}], {}, "role"),
        ("x", {"logit_bias": {300: 1}}, "0 to 256"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_request_fails_alone(load, prompt, settings, message):
    engine = load(max_input_len=100)
    with pytest.warns(UserWarning, match=message):
        good, bad = engine.generate(["fine", prompt], [GREEDY, SamplingParams(**settings)])
    assert [good] == engine.generate("fine", GREEDY) and bad.finish_reason == "error" and bad.error
    with pytest.raises(AnybitError, match=message):
        engine.stream(prompt, SamplingParams(**settings))


def test_streams_interleave_and_closing_one_frees_its_blocks(load):
    engine = load()
    first, second = (engine.stream(prompt, RANDOM) for prompt in PROMPTS[4:6])
    text = next(first)
    next(second)
    second.close()
    assert len(engine.core.scheduler.running) == 1
    assert text + "".join(first) == engine.generate(PROMPTS[4], RANDOM)[0].text and is_idle(engine)


def test_threads_share_an_engine(load):
    engine = load()
    expected = [each.text for each in engine.generate(PROMPTS * 4, RANDOM)]
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(lambda prompt: "".join(engine.stream(prompt, RANDOM)), PROMPTS * 4))
            == expected
        )
    assert is_idle(engine)


@pytest.mark.parametrize("by_signal", [True, False])
def test_ctrl_c_leaves_the_engine_usable(load, monkeypatch, by_signal):
    engine = load()
    expected, allocator = load().generate(PROMPTS, RANDOM), engine.core.scheduler.allocator
    bystander = engine.stream(PROMPTS[0], RANDOM)
    text = next(bystander)

    def interrupt(*arguments):
        if not by_signal:
            raise KeyboardInterrupt
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(allocator, "publish", interrupt)
        engine.generate(PROMPTS, RANDOM)
    signal.signal(signal.SIGINT, previous)
    if by_signal:
        assert text + "".join(bystander) == expected[0].text
    assert is_idle(engine) and engine.generate(PROMPTS, RANDOM) == expected


def test_ctrl_c_waits_for_one_step_only(load, monkeypatch):
    engine = load()
    core, before = engine.core, engine.core.steps

    def interrupt(seconds):
        if core.steps == before + 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(core.scheduler, "observe", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate([1, 2], SamplingParams(max_tokens=20, ignore_eos=True))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert core.steps == before + 3 and is_idle(engine)


def test_a_tensor_of_ids_is_a_batch(load):
    assert load().generate(torch.tensor([[1, 2], [3, 4]]), GREEDY) == load().generate(
        [[1, 2], [3, 4]], GREEDY
    )


def test_closing_frees_the_model_and_ends_what_is_unfinished(load):
    with load() as engine:
        stream, held = engine.stream(PROMPTS[0], RANDOM), [engine.model, engine.core.program]
        next(stream)
        held = list(map(weakref.ref, held))
        assert engine.route == "native"
    assert [each() for each in held] == [None, None]
    for use in (lambda: list(stream), lambda: engine.generate("a"), lambda: engine.stream("a")):
        with pytest.raises(AnybitError, match="closed"):
            use()
    engine.close()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_nan_fails_its_request_and_poisons_no_other(load, use_backend, monkeypatch, backend):
    """The fault strikes once, in a chunk that gives no logits, as a GPU's has."""
    use_backend(backend)
    prompt, settings = PROMPTS[5], {"max_num_tokens": 48, "kv_cache_bytes": 8 * 8192}
    params = replace(GREEDY, max_tokens=4)
    expected = load(**settings).generate([prompt, PROMPTS[1]], params)
    engine = load(**settings)
    program, steps = engine.core.program, []

    def faulty(chunks, adapters, run=program.run):
        steps.append(chunks)
        if len(steps) == 1:  # other tokens leave wrong keys in the pages
            chunks = [([1] * len(ids), *rest) for ids, *rest in chunks]
        logits = run(chunks, adapters).copy()
        if len(steps) == 2:
            logits[0, 3] = float("nan")
        return logits

    monkeypatch.setattr(program, "run", faulty)
    # The second joins in the step that gives NaN, and shares the first's pages.
    failed, sharer = engine.generate([prompt, [*prompt[:48], *[9] * 9]], params)
    assert failed.finish_reason == "error" and "NaN" in failed.error
    assert steps[1][1][1] == 48 and [sharer] == load(**settings).generate(
        [*prompt[:48], *[9] * 9], params
    )
    assert engine.generate([prompt, PROMPTS[1]], params) == expected and is_idle(engine)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_page_that_held_nan_serves_its_next_owner(tiny_llama, tmp_path, use_backend, backend):
    use_backend(backend)
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(model.model.embed_tokens.weight.data.clone())
    model.model.embed_tokens.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, EngineConfig(max_seq_len=16, max_batch_size=1))
    params = replace(RANDOM, max_tokens=3, logit_bias={7: -1e9})
    before, failed, after = engine.generate([[1, 2], [7] * 15, [1, 2]], params)
    assert "NaN" in failed.error and before == after and not after.error


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of committed memory")
def test_the_cache_commits_only_the_pages_in_use(load):
    before = psutil.Process().memory_info()
    engine = load(kv_cache_bytes="2GB")
    engine.generate(PROMPTS, GREEDY)
    after = psutil.Process().memory_info()
    assert after.vms - before.vms > 1.5e9 and after.data - before.data < 0.5e9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_batchsize": 1}, "Did you mean 'max_batch_size'"),
        ({"max_seq_len": 513}, "context of 512"),
        ({"max_seq_len": 512, "kv_cache_bytes": 9000}, "needs 212,992 bytes"),
        ({"kv_cache_dtype": "fp8"}, "float16"),
        ({"speculation": "draft"}, "draft_model"),
        ({"max_num_tokens": 0}, "from 1"),
    ],
)
def test_a_bad_config_is_named(load, settings, message):
    with pytest.raises(AnybitError, match=message):
        load(**settings)


def test_prompts_are_paced_only_once_another_thread_has_called(load, monkeypatch):
    monkeypatch.setattr("anybit.engine.scheduling.pace._FULL_SECONDS", 0)
    engine, one_token = load(), SamplingParams(max_tokens=1)

    def steps(first):
        before = engine.core.steps
        engine.generate([first] * 400, one_token)
        return engine.core.steps - before

    assert steps(1) == steps(2) == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(steps, 3).result() > 1
    assert steps(4) > 1
