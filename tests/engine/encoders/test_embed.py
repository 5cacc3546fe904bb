import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from encoder_models import TEXTS, WINDOW, add_modules, embedder, transformer, write_json
from transformers import AutoTokenizer

from anybit import AnybitError, Engine, EngineConfig

LONG = "a b c d e f g h i j " * 6


def exact(folder, **settings):
    return Engine.from_pretrained(folder, EngineConfig(activations="float", **settings))


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-3, rtol=1e-3)  # keys and values are in fp16


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "head", "route", "settings"),
    [
        ("bert", "Model", "native", {}),
        ("bert", "ForMaskedLM", "native", {"hidden_act": "relu"}),
        ("xlm-roberta", "Model", "native", {"type_vocab_size": 1}),
        ("distilbert", "Model", "native", {}),
        ("mpnet", "Model", "eager", {}),
        ("t5", "EncoderModel", "eager", {}),
        ("qwen3", "ForCausalLM", "eager", {"num_key_value_heads": 2, "head_dim": 16}),
    ],
)
def test_each_family_gives_the_mean_of_transformers_states(tmp_path, kind, head, route, settings):
    model = transformer(tmp_path, kind, head, **settings).base_model
    engine, tokenizer = (
        exact(add_modules(tmp_path, after=())),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    with torch.no_grad():
        wanted = [model(torch.tensor([tokenizer.encode(each)]))[0][0].mean(0) for each in TEXTS]
    assert engine.route == route
    assert_close(engine.embed(TEXTS), torch.stack(wanted))


@pytest.mark.parametrize(
    "pooling",
    ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"],
)
def test_older_files_give_the_librarys_vectors(library, folder, pooling):
    add_modules(folder, pooling, do_lower_case=True, max_seq_length=12)
    wanted = library.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_close(exact(folder).embed(TEXTS, truncate=True), wanted)


@pytest.mark.parametrize("route", ["native", "eager"])
def test_the_newest_files_give_the_librarys_vectors(library, bert, tmp_path, route):
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(str(bert), max_seq_length=30),
        modules.Pooling(64, ("weightedmean", "cls", "mean"), include_prompt=False),
        modules.Dense(192, 48, use_residual=True),
        modules.Dropout(),
        modules.Dense(48, 48, False, torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(48),
    ]
    prompts = {"query": "ask: ", "document": "text of it: "}
    peer = library.SentenceTransformer(
        modules=stages, device="cpu", prompts=prompts, default_prompt_name="document"
    )
    peer.save(str(tmp_path / "saved"), create_model_card=False)
    engine = exact(tmp_path / "saved", route=route)
    for options in ({}, {"prompt_name": "query"}, {"prompt": "so "}, {"prompt": ""}):
        assert_close(engine.embed(TEXTS, truncate=True, **options), peer.encode(TEXTS, **options))
    found = engine.embed("b", dimensions=9, normalize=True)
    assert_close(found, peer.encode("b", truncate_dim=9, normalize_embeddings=True))
    with pytest.raises(ValueError, match="Did you mean 'query'"):
        engine.embed("b", prompt_name="querry")


def test_a_causal_model_whose_files_lack_a_head_is_quantized_and_pools_its_last_token(tmp_path):
    folder = tmp_path / "model"
    model = transformer(folder, "llama", tie_word_embeddings=False)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"architectures": ["LlamaForCausalLM"]})
    engine = Engine.from_pretrained(add_modules(folder, "lasttoken"))
    with torch.no_grad():
        ids = [torch.tensor([engine.tokenizer.encode(each)]) for each in TEXTS]
        wanted = torch.stack([model(each)[0][0, -1] for each in ids])
    assert torch.cosine_similarity(torch.from_numpy(engine.embed(TEXTS)), wanted).min() > 0.99


def test_a_long_text_is_refused_by_its_index_unless_truncated(bert):
    engine = exact(bert)
    with pytest.raises(ValueError, match=f"Text 1 has 62 tokens, .* window is {WINDOW} tokens"):
        engine.embed(["a", LONG])
    with pytest.raises(ValueError, match="Text 0 has 10,000,000 characters"):
        engine.embed("a " * 5_000_000)
    fitting = engine.embed(LONG[: 2 * (WINDOW - 2)])
    for long in (LONG, LONG * 100_000, engine.tokenizer.encode(LONG)):
        assert np.array_equal(engine.embed(long, truncate=True), fitting)
    assert exact(bert, max_seq_len=64).embed(LONG).shape == (64,)
    with pytest.raises(ValueError, match="64 positions"):
        exact(bert, max_seq_len=65)


def test_a_vector_ignores_its_batch_and_other_threads(bert):
    engine = Engine.from_pretrained(bert, EngineConfig(max_num_tokens=64, max_batch_size=5))
    texts = [LONG[: 2 * count] for count in np.random.default_rng(0).integers(0, WINDOW - 2, 40)]
    together = engine.embed(texts)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(engine.embed, texts)), together)


def test_token_ids_arrays_counts_and_dimensions(bert):
    engine = exact(bert)
    wanted, ids = engine.embed(TEXTS), [engine.tokenizer.encode(each) for each in TEXTS]
    assert wanted.dtype == np.float32
    for given in (ids, [ids[0], *TEXTS[1:]], np.array(TEXTS), iter(TEXTS), map(torch.tensor, ids)):
        assert np.array_equal(engine.embed(given), wanted)
    assert [each.ids for each in engine.encoder.inputs.texts(TEXTS)] == ids
    assert engine.embed([]).shape == (0, 64)
    cut = wanted[:, :8] / np.linalg.norm(wanted[:, :8], axis=1, keepdims=True)
    assert_close(engine.embed(TEXTS, dimensions=8), cut)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "texts must be a list"),
        ({"a", "b"}, {}, "texts must be a list"),
        (["a", float("nan")], {}, "Text 1 must be a text or a list of token ids"),
        ([["a", "b"]], {}, "Text 0 must be a text or"),
        ([[2], []], {}, "Text 1 has no tokens"),
        ([[2, 9999]], {}, "token id 9999"),
        ([[2, -1]], {}, "token id -1"),
        (["a", "\udc80"], {}, "Text 1 is not UTF-8"),
        ([[2]], {"prompt": "a"}, "not before token ids"),
        ("a", {"prompt": "a", "prompt_name": "b"}, "Drop one"),
        ("a", {"dimensions": 65}, "from 1 to 64"),
        ("a", {"truncate": "maybe"}, "true or false"),
    ],
)
def test_bad_input_is_named(bert, texts, options, message):
    with pytest.raises(ValueError, match=message):
        exact(bert).embed(texts, **options)


def test_each_kind_of_model_refuses_the_others_verbs(bert, tiny_llama):
    with exact(bert) as engine:
        for call in (engine.generate, engine.stream, lambda text: engine.rerank(text, [text])):
            with pytest.raises(ValueError, match=r"is an embedding model.*Use Engine\.embed"):
                call("a")
    with pytest.raises(AnybitError, match="closed"):
        engine.embed("a")
    with pytest.raises(ValueError, match="This model writes text"):
        Engine.from_pretrained(tiny_llama).embed("a")
    with pytest.raises(ValueError, match="cannot do tensor_parallel=2"):
        exact(bert, tensor_parallel=2)


@pytest.mark.parametrize(
    ("after", "file", "values", "message"),
    [
        (["LSTM"], "unused.json", {}, r"lacks the module sentence_transformers\.models\.LSTM"),
        (["Pooling"], "unused.json", {}, "has Transformer, Pooling, Pooling"),
        ([], "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode 'median'"),
        ([], "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ([], "sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length in"),
        ([], "config_sentence_transformers.json", {"default_prompt_name": "a"}, "of its prompts"),
        (["Dense"], "2_Dense/config.json", {"out_features": 8}, "never unpickles"),
        (["Normalize"], "2_Normalize/config.json", {"module_input_name": "x"}, "module_input_name"),
    ],
)
def test_what_the_engine_lacks_is_refused_by_name(folder, after, file, values, message):
    write_json(add_modules(folder, after=after) / file, values)
    with pytest.raises(AnybitError, match=message):
        exact(folder)


def test_a_module_of_the_models_own_code_is_not_taken_for_the_librarys(folder):
    path = folder / "modules.json"
    path.write_text(path.read_text().replace("sentence_transformers.models.Pool", "own.Pool"))
    with pytest.raises(AnybitError, match=r"lacks the module own\.Pooling"):
        Engine.from_pretrained(folder)


@pytest.mark.parametrize("modules", [[], [{"path": "src"}], {"a": 1}])
def test_another_programs_list_of_modules_leaves_a_model_writing(tiny_llama, tmp_path, modules):
    write_json(shutil.copytree(tiny_llama, tmp_path / "model") / "modules.json", modules)
    assert Engine.from_pretrained(tmp_path / "model").core
