"""SmolLM2-135M's accuracy, on a text that was written for these tests and calibrates nothing."""

from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import anybit
from anybit import QuantConfig
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.measure.accuracy import evaluate, logits_of, score
from anybit.quantization.calibration import sources, windows

TEXT = Path(__file__).with_name("scored.txt")


@pytest.fixture(scope="module")
def folder(hub):
    return hub("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_any4_meets_its_accuracy_target(folder, tmp_path):
    summary = quantize_to_folder(str(folder), tmp_path / "any4", QuantConfig())
    scores = evaluate(str(tmp_path / "any4"), TEXT, str(folder), activations="float")
    assert summary.bits_per_weight < 4.9 and scores.tokens > 1000
    assert scores.kl_divergence <= 0.08


@pytest.mark.slow
def test_balanced_beats_fast_on_the_first_layers(folder, monkeypatch):
    """With a quarter of its calibration, it has about 0.75 of the divergence."""
    monkeypatch.setattr(windows, "_WINDOW", 256)
    monkeypatch.setitem(sources.TOKENS, "balanced", (1024, 4096))

    def first_layers():
        model = load_model(folder)
        del model.model.layers[3:]
        model.config.num_hidden_layers = 3
        return model

    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT.read_text("utf-8"))
    scored, original = list(torch.tensor(ids[:1024]).view(2, 512)), logits_of(first_layers())
    fast, balanced = (
        anybit.quantize(first_layers(), QuantConfig(effort=effort, skip=["lm_head"]))
        for effort in ("fast", "balanced")
    )
    before, after = (score(scored, logits_of(each), original) for each in (fast, balanced))
    assert after.kl_divergence < 0.87 * before.kl_divergence
