"""A tokenizer gives the same ids once it has been through a GGUF file."""

import json
import random

import pytest
import transformers as tf
from gguf_families import small_sentencepiece
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers

from anybit import AnybitError
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.importers.gguf.tokenizer import Vocabulary
from anybit.engine.text.tokenizer import Tokenizer
from anybit.integrations.exports.gguf.file import staged_gguf
from anybit.integrations.exports.gguf.layout import Layout, typed
from anybit.integrations.exports.gguf.vocabulary import vocabulary_values

MERGES = [("t", "h"), ("th", "e"), ("\u0120", "the"), ("1", "2"), ("\u0120", "1"), ("'", "S")]
PIECES = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
VOCABULARY = {piece: index for index, piece in enumerate(PIECES)}
WORDS = "the", "other", " ", "  ", "\n", "12", "121", "'S", "\xe9", "\u4e2d", "."


def written(folder, architecture="llama"):
    values = vocabulary_values(folder, architecture, 320)
    layout = Layout(typed({"general.architecture": architecture}) | values)
    with staged_gguf(folder / "vocabulary.gguf", False, layout, {}, "F16"):
        pass
    return Header(folder / "vocabulary.gguf")


def byte_level(kind="Qwen2Tokenizer"):
    return getattr(tf, kind)(vocab=VOCABULARY, merges=MERGES)


@pytest.mark.parametrize(
    ("make", "kind", "architecture", "names"),
    [
        (byte_level, "GPT2Tokenizer", "llama", ("gpt2", "gpt-2")),
        (byte_level, "Qwen2Tokenizer", "qwen2", ("gpt2", "qwen2")),
        (byte_level, "Qwen3_5Tokenizer", "qwen35", ("gpt2", "qwen35")),
        (small_sentencepiece, "LlamaTokenizer", "llama", ("llama", "default")),
        (small_sentencepiece, "GemmaTokenizer", "gemma3", ("llama", "default")),
        (small_sentencepiece, "GemmaTokenizer", "gemma4", ("gemma4", None)),
    ],
)
def test_each_structure_gets_its_name_and_keeps_its_ids(make, kind, architecture, names, tmp_path):
    make(kind).save_pretrained(tmp_path)
    header = written(tmp_path, architecture)
    assert tuple(header.values.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")) == names
    (back := tmp_path / "back").mkdir()
    Vocabulary(header).write(back)
    text = "".join(["the", *random.Random(0).choices(WORDS, k=500)])
    assert Tokenizer(back).encode(text) == Tokenizer(tmp_path).encode(text)


def test_templates_end_tokens_and_sampling_come_along(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>", "<stop>"]})
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(tmp_path)
    usual, odd = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<stop>"])
    settings = {"eos_token_id": [usual, odd], "temperature": 0.5, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    values = written(tmp_path).values
    assert [values[f"tokenizer.ggml.{each}_token_id"] for each in ("eos", "eot")] == [0, odd]
    assert values["tokenizer.ggml.eos_token_ids"] == [0, usual, odd]
    assert values["tokenizer.chat_template"] == "{{ messages }}"
    assert values["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert (values["general.sampling.temp"], values["general.sampling.top_k"]) == (0.5, 20)


@pytest.mark.parametrize(
    ("step", "value"),
    [
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("normalizer", normalizers.Lowercase()),
        ("normalizer", normalizers.NFKC()),
        ("model", models.WordLevel(VOCABULARY, PIECES[0])),
    ],
)
def test_an_unknown_structure_is_refused(step, value, tmp_path):
    byte_level().save_pretrained(tmp_path)
    backend = Backend.from_file(path := str(tmp_path / "tokenizer.json"))
    setattr(backend, step, value)
    backend.save(path)
    with pytest.raises(AnybitError, match=r"name for this tokenizer.*--like"):
        written(tmp_path)
