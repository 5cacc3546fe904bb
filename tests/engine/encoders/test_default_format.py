"""However a user comes by a quantized encoder, it stays close to the float one."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from encoder_models import TEXTS, embedder, reranker, transformer
from transformers import AutoModel

from anybit import Engine, EngineConfig, QuantConfig, quantize
from anybit.apps.open_model import open_folder

VARIED = [
    *("", "?", "cat", "1999 2004 31415", "SELECT name FROM users WHERE id = 7;", "aaaa " * 40),
    *("今日は良い天気です", "Где находится вокзал?", "¿Cuánto cuesta el billete?", "🙂🙂"),
    "How do I descale a kettle?",
    "Limescale dissolves in vinegar or citric acid. Boil it, wait an hour, and rinse well.",
    "The central bank left its rate unchanged, and said that prices were rising more slowly.",
    "lol no way, did u see that?? https://example.com/watch?v=1 #wow",
    "Mitochondria make ATP by oxidative phosphorylation. " * 15,
]


def format_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["format"]


def test_the_cache_and_the_command_give_int8_unless_a_format_is_named(anybit, tmp_path):
    model = embedder(tmp_path / "model")
    wanted = Engine.from_pretrained(model, EngineConfig(activations="float")).embed(TEXTS)
    assert not os.path.exists(os.environ["ANYBIT_CACHE"]) or not any(entries())
    found = Engine.from_pretrained(model).embed(TEXTS)
    assert (found * wanted).sum(1).min() > 0.999 and not np.array_equal(found, wanted)
    assert entries() == [open_folder(str(model), QuantConfig())]
    assert format_of(entries()[0]) == "int8"
    for flags, format in (((), "int8"), (("--format", "any4"), "any4")):
        anybit("quantize", model, "-o", tmp_path / format, "--effort", "fast", *flags)
        assert format_of(tmp_path / format) == format
    assert np.array_equal(Engine.from_pretrained(tmp_path / "int8").embed(TEXTS), found)
    assert "does not write text" in anybit("run", model, "hello", fails=True)


def entries():
    return [each.parent for each in Path(os.environ["ANYBIT_CACHE"]).glob("*/config.json")]


def test_a_default_config_gives_int8_only_to_models_that_embed_or_rank(tmp_path):
    def applied(model):
        return model.config.quantization_config.format

    assert QuantConfig() == QuantConfig("any4") and type(QuantConfig().to_dict()["format"]) is str
    assert QuantConfig(bits=5).for_encoder() == QuantConfig(bits=5)
    causal = embedder(tmp_path / "causal", "llama")
    assert applied(AutoModel.from_pretrained(causal, quantization_config=QuantConfig())) == "int8"
    for head, labels, config, format in [
        ("Model", 2, None, "int8"),
        ("Model", 2, QuantConfig("any4"), "any4"),
        ("ForSequenceClassification", 1, None, "int8"),
        ("ForSequenceClassification", 2, None, "any4"),
    ]:
        model = transformer(tmp_path / "bert", head=head, num_labels=labels)
        assert applied(quantize(model, config, calibration=[torch.tensor([[2, 5, 3]])])) == format


@pytest.mark.slow
def test_a_warm_start_does_not_import_transformers(python, tmp_path):
    Engine.from_pretrained(model := reranker(tmp_path / "model"))
    python(
        f"import anybit, sys; anybit.Engine.from_pretrained({str(model)!r}).rerank('a', ['b']); "
        "assert 'transformers' not in sys.modules"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embeddings_keep_a_cosine_of_099(anybit, hub, tmp_path, name):
    library = pytest.importorskip("sentence_transformers")
    hub(name)
    engine = Engine.from_pretrained(name)
    peer = library.SentenceTransformer(str(open_folder(name)), device="cpu")
    wanted = peer.encode(VARIED)
    anybit("quantize", name, "-o", tmp_path / "saved")
    saved = Engine.from_pretrained(tmp_path / "saved")
    for found in (engine.embed(VARIED), saved.embed(VARIED), quantize(peer).encode(VARIED)):
        assert (found * wanted).sum(1).min() > 0.99


@pytest.mark.slow
def test_a_real_reranker_keeps_its_scores_and_its_order(hub):
    library = pytest.importorskip("sentence_transformers")
    folder, query = hub("cross-encoder/ms-marco-MiniLM-L6-v2"), "how to remove limescale"
    wanted = library.CrossEncoder(str(folder), device="cpu").predict([(query, d) for d in VARIED])
    found = Engine.from_pretrained(folder).rerank(query, VARIED)
    assert max(abs(each.score - wanted[each.index]) for each in found) < 0.01 * np.ptp(wanted)
    assert [each.index for each in found[:3]] == np.argsort(-wanted)[:3].tolist()
