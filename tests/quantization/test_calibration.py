import itertools
import json

import pytest
import torch
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.data.files import read_examples
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.tokenizer import own_tokenizer
from anybit.quantization.calibration import sources as calibration
from anybit.quantization.calibration import windows as text

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Héllo"}]
LINES = [{"text": "one"}, {"messages": CHAT}, {"prompt": "a", "completion": "b"}]
CLEAN = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in LINES)


@pytest.fixture(scope="module")
def read(tiny_llama):
    model = load_model(tiny_llama)
    tokenizer = own_tokenizer(model)

    def read(given, effort="balanced"):
        source = calibration.read_source(model, tokenizer, given, effort)
        windows = [each["input_ids"][0] for each in source.batches]
        return [list(map(tokenizer.decode, each)) for each in (windows, source.prompts)]

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.JSONL", ("\ufeff\n" + CLEAN.replace("\n", " \r\n\r\n")).encode()),
        ("a.txt", CLEAN.replace("\n", "\n\ufeff").removesuffix("\ufeff").encode("utf-16")),
        ("a.jsonl", CLEAN.replace('"text"', '"Text"').replace('"user"', '"USER"').encode()),
        ("a.jsonl", json.dumps(LINES, indent=2).encode()),
        ("a.json", json.dumps(LINES, indent=2).encode()),
    ],
)
def test_json_lines_read_alike_however_they_were_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [each.content for each in read_examples(tmp_path / name)] == ["one", CHAT, "ab"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{"text": "a"}\n\n{"text": "b"\n', "line 3 is not valid JSON"),
        (b'{"text": "a"}\n{"body": "b"}\n', "line 2 has neither text nor messages"),
        (b'{"text": 5}', "line 1 has int where text is needed"),
        (b'{"messages": [{"role": "user"}]}', "line 1: message 1 needs a role and a content"),
        (b'{"text": "\\ud800"}', "line 1 holds half of a surrogate pair"),
        (b"[" * 100_000, "line 1 is nested too deeply"),
        (b"{}\n\x89PNG\xff", r"not UTF-8 text \(line 2\)"),
        (b"{}\n\n\0\0", r"NUL bytes \(line 3\)"),
        (b'{"text": "short"}', "has 5 tokens, and effort 'balanced' needs at least 1,024"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_files_name_the_file_the_line_and_the_need(read, tmp_path, data, message):
    (tmp_path / "data.jsonl").write_bytes(data)
    with pytest.raises(anybit.AnybitError, match=rf"data\.jsonl.*{message}"):
        read(tmp_path / "data.jsonl")


def test_a_string_is_a_prompt_unless_it_names_a_file(read, tmp_path):
    assert read("Once upon") == [[], ["Once upon"]]
    assert read("Once upon", "fast") == [["Once upon"], []]
    assert read(calibration.Prompt("notes.txt")) == [[], ["notes.txt"]]
    (tmp_path / "notes").write_text("x" * 1100)
    assert list(map(len, read(str(tmp_path / "notes"))[0])) == [510, 510, 80]
    for missing in ("notes.txt", "My Data/notes.TXT", "data/train", "train.parquet", "wikitext2"):
        with pytest.raises(anybit.AnybitError, match=r"Cannot read|downloads no dataset"):
            read(missing)


def test_chats_take_the_models_template(read):
    expected = "user: Hi<end>assistant: Héllo<end>assistant: "
    assert read([CHAT, "plain"], "fast")[0] == [expected + "plain"]
    assert read(CHAT, "fast")[0] == [expected]


def test_a_long_file_is_sampled_from_end_to_end(read):
    windows, _ = read([f"{number:04}" * 6 + " " for number in range(4000)])
    numbers = [int(each.split()[1][:4]) for each in windows]
    assert {len(each) for each in windows[:-1]} == {510}  # short texts are joined
    assert 16_384 <= sum(map(len, windows)) < 17_000 and min(numbers) < 500 < 3500 < max(numbers)


def test_the_builtin_prompts_mix_their_kinds(tiny_llama):
    first = "\n".join(text.builtin_prompts(own_tokenizer(load_model(tiny_llama)))[:8])
    assert all(each in first for each in ("The Battle", "user: Explain", "import os", "La ville"))


def test_an_endless_stream_of_batches_is_cut_short():
    source = calibration.read_source(nn.Linear(8, 8), None, itertools.repeat(torch.ones(8)), "fast")
    assert len(source.batches) == calibration.MAX_BATCHES


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize(
    ("batch", "message"),
    [(torch.ones(3), "cannot run a batch"), (torch.ones(0, 8), r"\[0\] is empty")],
)
def test_a_bad_batch_is_refused_and_leaves_the_model_whole(effort, batch, message):
    layer = nn.Linear(8, 8)
    with pytest.raises(anybit.AnybitError, match=message):
        anybit.quantize(layer, QuantConfig(effort=effort), calibration=[batch])
    assert type(layer) is nn.Linear
