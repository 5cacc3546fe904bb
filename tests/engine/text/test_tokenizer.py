import json
import shutil

import pytest
import tokenizers
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from templates import CHATML, bytewise, said, saved, sentencepiece

from anybit.engine.text.detokenizer import Detokenizer
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import CheckpointError
from anybit.integrations.transformers.tokenizer import (
    NoTokenizerError,
    load_tokenizer,
    snapshot_revision,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIST = "Steps:\n\n1. Mix\n\n2. Bake   30 minutes"


def test_every_way_to_smollm2s_tokenizer_splits_digits_as_its_file_does(hub, tmp_path):
    folder = hub(SMOL)
    wanted = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(LIST).ids
    ours, theirs = load_tokenizer(str(folder), None), tf.AutoTokenizer.from_pretrained(folder)
    assert Tokenizer(folder).encode(LIST) == ours.encode(LIST) == wanted
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.chat_template == theirs.chat_template
    ours.save_pretrained(tmp_path / "ours")
    shutil.copy(folder / "config.json", tmp_path / "ours")
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "ours").encode(LIST) == wanted
    # Transformers' own lacks the step, and so does the file that it saves.
    theirs.save_pretrained(tmp_path / "theirs")
    assert Tokenizer(tmp_path / "theirs").encode(LIST) == wanted
    assert Tokenizer.from_transformers(theirs).encode(LIST) == wanted


def test_a_vocabulary_with_numbers_in_it_keeps_its_splitting(tmp_path):
    backend = bytewise()
    ids = backend.get_vocab(False) | {"10": 256} | {f"w{at}": at for at in range(257, 10_001)}
    numbers = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("1", "0")]))
    numbers.pre_tokenizer = backend.pre_tokenizer
    assert saved(tmp_path, numbers).encode("10") == [256]


def pieces(tokenizer, ids):
    return list(map(tokenizer.backend.id_to_token, ids))


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_sentencepiece_starts_each_turn_with_a_space(tmp_path, model_type):
    markers = [tokenizers.AddedToken(each, rstrip=True) for each in ("<|user|>", "<|end|>")]
    template = "{% for m in messages %}<|user|>\n{{ m.content }}<|end|>\n{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    tokenizer = saved(tmp_path, sentencepiece(*markers), template, **settings)
    chat = [said("user", "a b"), said("user", "b")]
    ids = tokenizer.encode_chat(chat)
    assert pieces(tokenizer, ids) == [
        "<|user|>",
        "▁a",
        "▁b",
        "<|end|>",
        "<|user|>",
        "▁b",
        "<|end|>",
    ]
    loaded = load_tokenizer(str(tmp_path), tf.AutoConfig.for_model(model_type))
    assert loaded.apply_chat_template(chat, return_dict=False) == ids
    typed = tokenizer.encode_chat([said("user", "a</s>b")])
    assert pieces(tokenizer, typed) == ["<|user|>", "▁a", *"</s>b", "<|end|>"]


def test_the_config_adds_tokens_and_an_early_files_end_token_needs_no_space(tmp_path):
    end = {"content": "</s>", "special": True, "normalized": True}
    added = {"2": end, "30": {"content": "<tool>", "special": True, "normalized": False}}
    tokenizer = saved(tmp_path, sentencepiece(), added_tokens_decoder=added, pad_token="<pad>")
    found = pieces(tokenizer, tokenizer.encode("a</s><tool><pad>"))
    assert found == ["<s>", "▁a", "</s>", "<tool>", "<pad>"]
    assert (tokenizer.start_ids, tokenizer.bos_id, tokenizer.eos_id) == ([1], 1, 2)


def test_an_adapters_tokenizer_and_template_each_replace_the_models(tmp_path):
    base = saved(tmp_path / "base", bytewise(), CHATML)
    saved(tmp_path / "words", bytewise(words=["anybit"]), eos_token="<|im_end|>")
    (tmp_path / "template").mkdir()
    (tmp_path / "template" / "chat_template.jinja").write_text("{{ messages[0].content }}</s>")
    chat, word = [said("user", "anybit")], base.backend.get_vocab_size()
    with_words = Tokenizer(tmp_path / "base", tmp_path / "words")
    assert with_words.render_chat(chat) == base.render_chat(chat)
    assert word in with_words.encode_chat(chat)
    assert with_words.eos_id == base.special_tokens["<|im_end|>"]
    both = Tokenizer(tmp_path / "base", tmp_path / "words", tmp_path / "template")
    assert both.encode_chat(chat) == [word, base.eos_id]


def test_the_revision_reaches_the_hubs_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "models--some--model", {"old": "1" * 40, "new": "2" * 40}
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commits["new"])
    for word, commit in commits.items():
        saved(repository / "snapshots" / commit, bytewise(words=[word]))
    revision = snapshot_revision(repository / "snapshots" / commits["old"] / "model.safetensors")
    assert "old" in load_tokenizer("some/model", tf.LlamaConfig(), revision).get_vocab()
    assert "new" in load_tokenizer("some/model", tf.LlamaConfig()).get_vocab()
    assert snapshot_revision(tmp_path) is None


def test_a_missing_tokenizer_is_told_from_a_damaged_one(tmp_path):
    for source in (tmp_path, tmp_path / "gone"):
        with pytest.raises(NoTokenizerError):
            load_tokenizer(str(source), tf.LlamaConfig())
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": 1}))
    with pytest.raises(CheckpointError) as caught:
        load_tokenizer(str(tmp_path), tf.LlamaConfig())
    assert not isinstance(caught.value, NoTokenizerError)


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("spaced"), sentencepiece())


def ids_of(tokenizer, *texts):
    return list(map(tokenizer.backend.token_to_id, texts))


def test_a_continuation_keeps_its_space_and_an_answer_has_none(spaced):
    word, decoder = ids_of(spaced, "▁b"), spaced.decoder()
    for prompt, wanted in (("a", " b"), ("a€€", " b"), ("a</s>", "b")):
        assert decoder.after(decoder.context(spaced.encode(prompt)), word) == wanted


def streamed(tokenizer, prompt, tokens, stops=(), shown=()):
    detokenizer, pieces = Detokenizer(tokenizer.decoder(shown), prompt, stops), []
    for count, token in enumerate(tokens, start=1):
        pieces.append(detokenizer.push(token, last=count == len(tokens)))
        if detokenizer.stopped:
            break
    return pieces, bool(detokenizer.stopped)


@given(
    st.lists(st.sampled_from(["<s>", "▁a", "▁", "b", "ab", "<0xE2> <0x82> <0xAC>"]), min_size=1),
    st.lists(st.text("ab €", min_size=1, max_size=4), max_size=2),
)
def test_pieces_join_to_the_decoded_text_up_to_a_stop(spaced, words, stops):
    prompt, tokens = spaced.encode("a"), ids_of(spaced, *" ".join(words).split())
    found, stopped = streamed(spaced, prompt, tokens, stops)
    whole = spaced.decode(prompt + tokens[: len(found)])[1:]
    starts = [whole.index(stop) for stop in stops if stop in whole]
    assert "".join(found) == whole[: min(starts, default=None)] and stopped == bool(starts)


def test_bytes_that_form_no_character_neither_stall_nor_end_a_stream(spaced):
    lead, second, third, word = ids_of(spaced, "<0xE2>", "<0x82>", "<0xAC>", "▁b")
    found, _ = streamed(spaced, [word], [lead, second, third, lead, word, word, lead])
    assert found == ["", "", "€", "", "\ufffd b", " b", "\ufffd"]
    found, _ = streamed(spaced, [word], [second] * 200)
    assert "".join(found) == "\ufffd" * 200 and any(found[:100])
    assert streamed(spaced, [word, lead], [word])[0] == ["b"]


def test_a_special_token_is_shown_only_on_request(spaced):
    tokens = ids_of(spaced, "▁a", "</s>", "b")
    assert streamed(spaced, [], tokens)[0] == ["a", "", "b"]
    assert streamed(spaced, [], tokens, shown=["</s>"])[0] == ["a", "</s>", "b"]
