"""Whole models with windows or recurrent layers. Reuse, chunks, preemption and guesses change no
bit of a result."""

import random
from itertools import count

import pytest
import torch
from architectures import MODELS, random_model
from every_model import small_model

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.engine.decoding import speculation

PARAMS = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
START = random.Random(0).choices(range(3, 100), k=150)
PROMPTS = [[*START, 5, 6], [7, 8, 9] * 30, START[:110] + [4] * 20, [3]]


@pytest.fixture(
    scope="module",
    params=["gemma3", "mistral", "lfm2", pytest.param("qwen3_5_text", marks=pytest.mark.slow)],
)
def case(request, tmp_path_factory):
    """A folder, and what each prompt gives in an engine of its own."""
    folder = tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    if request.param in MODELS:
        model = random_model(request.param)
    else:
        model = small_model(request.param, max_position_embeddings=512)
    model.save_pretrained(folder)
    alone = [load(folder).generate(each, PARAMS)[0] for each in PROMPTS]
    tokens = alone[0].token_ids
    with torch.no_grad():
        theirs = model(torch.tensor([PROMPTS[0] + tokens[:-1]])).logits[0, -40:].log_softmax(-1)
    ours = [each[token] for each, token in zip(alone[0].logprobs, tokens, strict=True)]
    assert ours == pytest.approx(theirs[range(40), tokens].tolist(), abs=0.02)
    return folder, alone


def load(folder, **settings):
    config = EngineConfig(device="cpu", route="native", **settings)
    with pytest.MonkeyPatch.context() as patch:  # so that a model is traced once
        patch.setenv("ANYBIT_CACHE", f"{folder}-cache")
        return Engine.from_pretrained(folder, config)


@pytest.fixture(autouse=True)
def free_guesses(monkeypatch):
    """So that how many are made does not depend on a clock."""
    costs = {"step_seconds": 1e9, "each_token": 0.001}
    monkeypatch.setattr(speculation._Costs, "observe", lambda self, *_: vars(self).update(costs))


@pytest.mark.parametrize("setting", ["chunks", "guesses", "draft"])
def test_a_result_depends_on_its_prompt_alone(case, setting):
    folder, alone = case
    settings = {
        "chunks": {"max_num_tokens": 23},
        "guesses": {"speculation": "ngram"},
        "draft": {"draft_model": folder, "max_num_tokens": 32},
    }[setting]
    if setting == "draft" and load(folder).model.graph.states:
        with pytest.raises(AnybitError, match=r"draft model .* has recurrent layers"):
            load(folder, **settings)
        return
    engine = load(folder, **settings)
    assert engine.generate(PROMPTS, PARAMS) == engine.generate(PROMPTS, PARAMS) == alone
    assert engine.core.scheduler.windows or engine.core.scheduler.states


def test_a_full_cache_changes_no_result(case):
    folder, alone = case
    model = load(folder).model
    size = 13 * model.page_bytes(EngineConfig())
    if state := sum(4 * each.size for each in model.graph.states):
        size += 13 * state
    engine = load(folder, kv_cache_bytes=size, max_num_tokens=16)
    assert engine.generate([PROMPTS[-1]] * 7 + PROMPTS, PARAMS) == [alone[-1]] * 7 + alone
    assert engine.core.scheduler.touched_bytes <= size
    assert engine.core.scheduler.preemptions or state


def test_a_preempted_request_goes_on_as_if_it_had_not_been(case):
    folder, alone = case
    engine = load(folder, max_num_tokens=64)
    scheduler, steps, schedule = engine.core.scheduler, count(), engine.core.scheduler.schedule

    def interrupted(*arguments):
        if next(steps) in (2, 25):
            scheduler.distrust(scheduler.running[0].blocks)
        return schedule(*arguments)

    scheduler.schedule = interrupted
    assert engine.generate(PROMPTS, PARAMS) == alone and scheduler.preemptions


def test_a_next_turn_reads_only_its_new_tokens(case):
    engine = load(case[0])
    turn = PROMPTS[0] + engine.generate(PROMPTS[0], PARAMS)[0].token_ids + [5, 6, 7]
    before = engine.core.computed_tokens
    assert engine.generate(turn, PARAMS) == load(case[0]).generate(turn, PARAMS)
    assert engine.core.computed_tokens - before < 16 + 3 + 40
