import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from anybit.data import tokens
from anybit.data.examples import Example
from anybit.engine.text.tokenizer import Tokenizer

WORDS = ["the", "then", "cat", "cats", "12", "é.", "\nthe", "\n\nthe", " cat"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    backend = tokenizers.Tokenizer(models.BPE())
    is_bytewise = request.param == "bytes"
    split = pre_tokenizers.ByteLevel(False) if is_bytewise else pre_tokenizers.Metaspace()
    backend.pre_tokenizer = split
    backend.train_from_iterator([" ".join(WORDS)], trainers.BpeTrainer(show_progress=False))
    if not is_bytewise:  # as in Llama 2's file
        backend.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    backend.save(str((folder := tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"))
    return Tokenizer(folder)


@given(st.lists(st.sampled_from(WORDS), max_size=12))
def test_a_text_gives_the_same_ids_in_pieces_as_whole(tokenizer, words):
    text = " ".join(f"{each} the cat" for each in words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_PIECE_CHARACTERS", 16)
        assert list(tokens.text_ids(text, tokenizer)) == tokenizer.encode(text, False)


def test_a_start_token_that_only_the_template_writes_begins_every_window(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<end>"}')
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    tokenizer, chat = Tokenizer(folder), Example([{"role": "user", "content": "abcde"}], "line 1")
    windows = tokens.as_windows(tokens.example_ids(chat, tokenizer), tokenizer, 4)
    assert [tokenizer.decode(each, False) for each in windows] == ["<end>abc", "<end>de"]
