import json

import pytest
import torch
from encoder_models import TEXTS, reranker, transformer, write_json
from transformers import AutoTokenizer

from anybit import AnybitError, Engine, EngineConfig

DOCUMENTS = [*filter(None, TEXTS), "x y z " * 20]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'query' %}Q{% elif m.role == 'document' %}D{% endif %}"
    ": {{ m.content }}[SEP]{% endfor %}{% if add_generation_prompt %}so?{% endif %}"
)


def exact(folder, **settings):
    return Engine.from_pretrained(folder, EngineConfig(activations="float", **settings))


def scores(engine, query, documents=DOCUMENTS, **options):
    found = engine.rerank(query, documents, truncate=True, **options)
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    assert all(each.text == documents[each.index] for each in found)
    return [each.score for each in sorted(found, key=lambda each: each.index)]


@pytest.mark.parametrize(
    ("kind", "route", "settings"),
    [
        ("bert", "native", {}),
        ("bert", "eager", {}),
        ("roberta", "native", {"type_vocab_size": 1}),
        ("distilbert", "native", {}),
        ("llama", "eager", {}),
        ("llama", "eager", {"pad_token_id": None}),
    ],
)
def test_scores_are_the_sigmoid_of_transformers_logits(tmp_path, kind, route, settings):
    model = transformer(tmp_path, kind, "ForSequenceClassification", num_labels=1, **settings)
    engine, tokenizer = exact(tmp_path, route=route), AutoTokenizer.from_pretrained(tmp_path)
    for query in ("who", "a b c " * 7, "a b c " * 30):
        pairs = [tokenizer(query, each, truncation=True, return_tensors="pt") for each in DOCUMENTS]
        with torch.no_grad():
            wanted = [float(model(**each).logits.sigmoid()) for each in pairs]
        assert scores(engine, query) == pytest.approx(wanted, abs=3e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_the_models_own_activation_counts_wherever_it_is_stated(tmp_path, settings):
    library = pytest.importorskip("sentence_transformers")
    old, new = reranker(tmp_path / "old", **settings), tmp_path / "new"
    peer = library.CrossEncoder(str(old), device="cpu")
    peer.save(str(new), create_model_card=False)
    wanted = peer.predict([("who", each) for each in DOCUMENTS], prompt="so ")
    for folder in (old, new):
        assert scores(exact(folder), "who", prompt="so ") == pytest.approx(wanted, abs=1e-3)


def test_a_language_model_that_says_yes_or_no_ranks_through_its_chat_template(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    transformer(tmp_path / "base", "llama", "ForCausalLM")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    processing = {"chat_template": {"add_generation_prompt": True}}
    first = Transformer(
        str(tmp_path / "base"), transformer_task="text-generation", processing_kwargs=processing
    )
    peer = library.CrossEncoder(modules=[first, LogitScore(7, 9)], device="cpu")
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    engine, short = exact(tmp_path / "saved"), ["a", "The cat sat", "b c"]
    wanted = peer.predict([("who", each) for each in short], prompt="judge")
    assert scores(engine, "who", short, prompt="judge") == pytest.approx(wanted, abs=1e-4)
    (cut,) = engine.encoder.inputs.pairs("who", DOCUMENTS[-1:], truncate=True)
    assert len(cut.ids) == engine.encoder.inputs.window
    assert cut.ids[-4:] == engine.tokenizer.encode("[SEP]so?", False)


def test_top_k_and_what_is_refused(tmp_path):
    engine = exact(reranker(tmp_path))
    assert engine.rerank("who", TEXTS[:3], top_k=2) == engine.rerank("who", TEXTS[:3])[:2]
    assert engine.rerank("who", []) == []
    for query, documents, message in [
        ("who", DOCUMENTS[::-1], "Document 0, with the query, has 66 tokens"),
        ("who", "one text", "documents must be a list"),
        ("who", ["a", None], "Document 1 must be a text"),
        (["who"], ["a"], "The query must be a text"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.rerank(query, documents)
    with pytest.raises(ValueError, match=r"is a reranker.*Use Engine\.rerank"):
        engine.embed("a")
    config = json.loads((tmp_path / "config.json").read_text())
    own = {"sbert_ce_default_activation_function": "own.Tanh"}
    write_json(tmp_path / "config.json", config | own)
    with pytest.raises(AnybitError, match=r"lacks the activation 'own\.Tanh'"):
        exact(tmp_path)
