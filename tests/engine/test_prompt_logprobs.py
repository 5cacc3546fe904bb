import random
from dataclasses import replace

import pytest
import torch
from every_model import save_small_model

from anybit import AnybitError, Engine, EngineConfig, SamplingParams

IDS = random.Random(0).choices(range(3, 90), k=150)
SCORE = SamplingParams(max_tokens=0, prompt_logprobs=2)


@pytest.mark.parametrize(
    ("kind", "settings", "route"),
    [
        ("llama", {}, "native"),
        ("llama", {}, "eager"),
        ("mistral", {"sliding_window": 24}, "native"),
        ("qwen3_5_text", {}, "native"),
        ("qwen3_5_text", {}, "eager"),
        ("zamba", {}, "eager"),
    ],
)
def test_they_match_transformers_though_the_prompt_is_cached(tmp_path, kind, settings, route):
    ids = IDS[:40] if kind == "zamba" else IDS
    model = save_small_model(kind, tmp_path, **settings)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    engine = Engine.from_pretrained(tmp_path, EngineConfig(route=route, max_batch_size=3))
    plain = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
    first, again = (engine.generate(ids, plain)[0] for _ in range(2))
    assert first.cached_tokens == 0 and len(ids) - 32 <= again.cached_tokens < len(ids)

    run, rows = engine.core.program.run, []
    engine.core.program.run = lambda *given: rows.append(len(logits := run(*given))) or logits
    params = [SCORE, replace(plain, prompt_logprobs=2), SCORE]
    scored, continued, single = engine.generate([ids, ids, ids[:1]], params)
    assert max(rows) <= 64 + 3
    assert (scored.token_ids, scored.finish_reason, single.prompt_logprobs) == (
        [],
        "length",
        [None],
    )
    assert continued.token_ids == first.token_ids
    for first_table, *tables in (scored.prompt_logprobs, continued.prompt_logprobs):
        assert first_table is None
        for token, table, row in zip(ids[1:], tables, expected[:-1], strict=True):
            assert token in table and len(table) in (2, 3)
            assert table == pytest.approx({each: row[each].item() for each in table}, abs=0.02)
            assert max(table.values()) == pytest.approx(row.max().item(), abs=0.02)


def test_a_preempted_prompt_goes_on_where_its_scores_ended(_quantized_llama):
    engine = Engine.from_pretrained(_quantized_llama, EngineConfig(speculation="ngram"))
    (request,) = engine.inputs().requests(IDS, SCORE)
    engine.core.submit([request])
    engine.core.step()
    engine.core.scheduler.distrust(request.sequence.blocks)
    engine.core.run_until(lambda: request.finish_reason)
    assert engine.core.scheduler.preemptions
    assert [request.completion()] == engine.generate(IDS, SCORE)


def test_a_model_that_reads_a_prompt_whole_refuses(tmp_path):
    save_small_model("openai-gpt", tmp_path)
    with pytest.raises(AnybitError, match="no prompt_logprobs"):
        Engine.from_pretrained(tmp_path, EngineConfig(route="eager")).generate(IDS[:9], SCORE)
