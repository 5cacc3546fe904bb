import math
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, AutoTokenizer

from anybit import AnybitError, QuantConfig
from anybit.data import files as reader
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.measure.accuracy import evaluate

TEXT = "Zwölf Boxkämpfer jagen Viktor.\n\nThe quick brown fox jumps over the lazy dog.\n" * 3
WIKITEXT = Path(__file__).parents[3] / "shared/data/wikitext-2/test.txt"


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert reader.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \n", "empty"), (b"a\n\xe9t", "line 2"), (b"a\0b", "NUL"), (b"a" * 101, "limit")],
)
def test_unusable_text_is_named(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(reader, "MAX_TEXT_BYTES", 100)
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(AnybitError, match=message):
        reader.read_text(tmp_path / "text")


@pytest.mark.skipif(not WIKITEXT.exists(), reason=f"needs WikiText-2 at {WIKITEXT}")
def test_any4_meets_its_accuracy_target(hub, tmp_path):
    from anybit.checkpoint.summary import summarize

    original = str(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    quantize_to_folder(original, tmp_path / "any4", QuantConfig())
    assert summarize(tmp_path / "any4").bits_per_weight < 4.9
    assert (
        evaluate(
            str(tmp_path / "any4"), WIKITEXT, original, max_windows=16, activations="float"
        ).kl_divergence
        <= 0.08
    )
