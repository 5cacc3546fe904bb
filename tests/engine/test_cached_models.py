"""Whole models with windows: reuse, chunks, preemption and guesses change no bit of a result."""

import random

import pytest
import torch
from architectures import random_model

from anybit import Engine, EngineConfig, SamplingParams

PARAMS = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
START = random.Random(0).choices(range(3, 100), k=150)
PROMPTS = [[*START, 5, 6], [7, 8, 9] * 30, START[:110] + [4] * 20, [3]]


@pytest.fixture(scope="module", params=["gemma3", "mistral"])
def case(request, tmp_path_factory):
    """A folder, and what each prompt gives in an engine of its own."""
    folder = tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    model = random_model(request.param)
    model.save_pretrained(folder)
    alone = [load(folder).generate(each, PARAMS)[0] for each in PROMPTS]
    tokens = alone[0].token_ids
    with torch.no_grad():
        theirs = model(torch.tensor([PROMPTS[0] + tokens[:-1]])).logits[0, -40:].log_softmax(-1)
    ours = [each[token] for each, token in zip(alone[0].logprobs, tokens, strict=True)]
    assert ours == pytest.approx(theirs[range(40), tokens].tolist(), abs=0.02)
    return folder, alone


def load(folder, **settings):
    return Engine.from_pretrained(folder, EngineConfig(device="cpu", **settings))


@pytest.mark.parametrize("setting", ["chunks", "guesses", "draft"])
def test_a_result_depends_on_its_prompt_alone(case, setting):
    folder, alone = case
    settings = {
        "chunks": {"max_num_tokens": 23},
        "guesses": {"speculation": "ngram"},
        "draft": {"draft_model": folder, "max_num_tokens": 32},
    }[setting]
    engine = load(folder, **settings)
    assert engine.generate(PROMPTS, PARAMS) == engine.generate(PROMPTS, PARAMS) == alone
    assert engine.core.scheduler.windows


def test_a_full_cache_changes_no_result(case):
    folder, alone = case
    size = 13 * load(folder).model.page_bytes(EngineConfig())
    engine = load(folder, kv_cache_bytes=size, max_num_tokens=16)
    assert engine.generate([PROMPTS[-1]] * 7 + PROMPTS, PARAMS) == [alone[-1]] * 7 + alone
    assert engine.core.scheduler.preemptions and engine.core.scheduler.touched_bytes <= size


def test_a_next_turn_reads_only_its_new_tokens(case):
    engine = load(case[0])
    turn = PROMPTS[0] + engine.generate(PROMPTS[0], PARAMS)[0].token_ids + [5, 6, 7]
    before = engine.core.computed_tokens
    assert engine.generate(turn, PARAMS) == load(case[0]).generate(turn, PARAMS)
    assert engine.core.computed_tokens - before < 16 + 3 + 40
