"""LongRoPE turns a whole sequence by other angles once it passes the original context."""

import pytest
import torch
from every_feature import IDS, LONGROPE, check_completion
from every_model import save_small_model

from anybit import Engine, EngineConfig, SamplingParams
from anybit.measure.accuracy import engine_logits

SHORT = LONGROPE["original_max_position_embeddings"]
PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=["silu", "relu2"], ids=["written", "traced"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    settings = LONGROPE | {"num_hidden_layers": 2, "hidden_act": request.param}
    return folder, save_small_model("phi3", folder, **settings)


def computed_for(engine, model, *prompts):
    before = engine.core.computed_tokens
    for prompt, completion in zip(prompts, engine.generate(prompts, PARAMS), strict=True):
        check_completion(model, prompt, completion)
    return engine.core.computed_tokens - before


@pytest.mark.parametrize("route", [None, "eager"])
def test_short_long_and_crossing_sequences_share_steps(route, saved):
    engine = Engine.from_pretrained(saved[0], EngineConfig(route=route, max_num_tokens=24))
    assert (engine.route, engine.config.max_seq_len) == (route or "native", 512)
    lengths = 9, SHORT - 3, SHORT, SHORT + 1, 70
    computed_for(engine, saved[1], *(IDS[:each] for each in lengths))


def test_a_prefix_is_reused_only_on_its_own_side(saved):
    engine = Engine.from_pretrained(saved[0])
    counts = [computed_for(engine, saved[1], IDS[:each]) - 5 for each in (70, 20, 75, 22)]
    assert counts == [70, 20, 75 - 64, 22 - 16]


def test_no_guess_passes_the_original_context(saved, monkeypatch):
    engine = Engine.from_pretrained(saved[0], EngineConfig(speculation="ngram"))
    prompt = IDS[: SHORT - 3]
    right = prompt + engine.generate(prompt, PARAMS)[0].token_ids
    monkeypatch.setattr(
        "anybit.engine.decoding.speculation._NGrams.guess",
        lambda self, sequence, most: (right[len(sequence.tokens) :], [1.0] * 4),
    )
    before = engine.core.steps
    computed_for(engine, saved[1], prompt)
    assert engine.core.steps - before < PARAMS.max_tokens


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_scored_window_has_the_angles_of_its_length(length, saved):
    engine = Engine.from_pretrained(saved[0], EngineConfig(max_num_tokens=24))
    ids = torch.tensor(IDS[:length])
    theirs = saved[1](ids[None]).logits[0]
    assert (engine_logits(engine, 64)(ids) - theirs).norm() < 0.005 * theirs.norm()
