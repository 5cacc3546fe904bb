import json
import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, AutoTokenizer

from anybit.engine.text.tokenizer import Tokenizer
from anybit.measure.accuracy import evaluate

TEXT = "Zwölf Boxkämpfer jagen Viktor.\n\nThe quick brown fox jumps over the lazy dog.\n" * 3


def test_scores_match_transformers_loss_and_torchs_divergence(
    tiny_llama, quantized_llama, tmp_path
):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    scores = evaluate(
        str(quantized_llama), tmp_path / "text", str(tiny_llama), window=100, max_windows=2
    )
    ids = torch.tensor(AutoTokenizer.from_pretrained(tiny_llama).encode(TEXT)[:200]).view(2, 100)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(each)(ids, labels=ids)
        for each in (quantized_llama, tiny_llama)
    )
    q, p = ours.logits[:, :-1].double(), theirs.logits[:, :-1].double()
    assert (scores.windows, scores.tokens) == (2, 198)
    assert scores.perplexity == pytest.approx(math.exp(ours.loss.item()), rel=1e-3)
    assert scores.reference_perplexity == pytest.approx(math.exp(theirs.loss.item()), rel=1e-4)
    assert scores.kl_divergence == pytest.approx(
        kl_divergence(Categorical(logits=p), Categorical(logits=q)).mean().item(), rel=0.01
    )
    assert scores.top1_agreement == pytest.approx(
        (p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.011
    )


def test_every_window_begins_with_the_start_token(llama_with_start, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    scores = evaluate(str(llama_with_start), tmp_path / "text", window=50, max_windows=3)
    ids = AutoTokenizer.from_pretrained(llama_with_start).encode(TEXT, add_special_tokens=False)
    ids = torch.tensor([[0, *ids[at : at + 49]] for at in (0, 49, 98)])
    loss = AutoModelForCausalLM.from_pretrained(llama_with_start)(ids, labels=ids).loss
    assert scores.perplexity == pytest.approx(math.exp(loss.item()), rel=1e-4)


def test_a_file_of_rows_is_scored_by_the_text_in_it(tiny_llama, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    (tmp_path / "rows.jsonl").write_text(2 * (json.dumps({"text": TEXT}) + "\n"))
    once, twice = (evaluate(str(tiny_llama), tmp_path / each) for each in ("text", "rows.jsonl"))
    assert (twice.windows, twice.tokens) == (2, 2 * once.tokens)
    assert twice.perplexity == pytest.approx(once.perplexity)


def test_text_past_the_last_window_is_not_tokenized(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "text").write_text(TEXT * 10_000, "utf-8")
    encode, sizes = Tokenizer.encode, []

    def counted(self, text, *arguments, **more):
        sizes.append(len(text))
        return encode(self, text, *arguments, **more)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    assert evaluate(str(tiny_llama), tmp_path / "text", max_windows=1).tokens == 511
    assert 512 < sum(sizes) < 50_000
