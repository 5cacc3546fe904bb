import itertools
import json

import pytest
import torch
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.data.columns import Columns, DataFile
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.tokenizer import own_tokenizer
from anybit.quantization.calibration import sources
from anybit.quantization.calibration.windows import builtin_prompts

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Héllo"}]


@pytest.fixture(scope="module")
def read(tiny_llama):
    model = load_model(tiny_llama)
    tokenizer = own_tokenizer(model)

    def read(given, effort="balanced"):
        source = sources.read_source(model, tokenizer, given, effort)
        windows = [each["input_ids"][0] for each in source.batches]
        return [list(map(tokenizer.decode, each)) for each in (windows, source.prompts)]

    return read


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"body": "b"}, "line 1 has no text"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "line 1: .*image"),
        ({"text": "short"}, "has 5 tokens, and effort 'balanced' needs at least 1,024"),
    ],
)
def test_bad_files_name_the_file_the_line_and_the_need(read, tmp_path, data, message):
    (tmp_path / "data.jsonl").write_text(json.dumps(data))
    with pytest.raises(anybit.AnybitError, match=rf"data\.jsonl.*{message}"):
        read(tmp_path / "data.jsonl")


def test_a_table_calibrates_by_its_cells(read, tmp_path):
    (path := tmp_path / "data.csv").write_text("Ask;Tell\nHi;Héllo\n", "utf-8")
    file = DataFile(path, Columns(instruction="ask", completion="tell"))
    assert read(file, "fast") == read(CHAT, "fast")


def test_every_window_begins_with_the_start_token(llama_with_start):
    tokenizer = own_tokenizer(model := load_model(llama_with_start))
    for given in (None, ["x" * 2000]):
        batches = sources.read_source(model, tokenizer, given, "fast").batches
        assert len(batches) > 3 and all(each["input_ids"][0, 0] == 0 for each in batches)


def test_a_string_is_a_prompt_unless_it_names_a_file(read, tmp_path):
    assert read("Once upon") == [[], ["Once upon"]]
    assert read("Once upon", "fast") == [["Once upon"], []]
    assert read(sources.Prompt("notes.txt")) == [[], ["notes.txt"]]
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
    first = "\n".join(builtin_prompts(own_tokenizer(load_model(tiny_llama)))[:8])
    assert all(each in first for each in ("The Battle", "user: Explain", "import os", "La ville"))


def test_an_endless_stream_of_batches_is_cut_short():
    source = sources.read_source(nn.Linear(8, 8), None, itertools.repeat(torch.ones(8)), "fast")
    assert len(source.batches) == sources.MAX_BATCHES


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


def test_calibration_grows_with_the_width_and_less_of_it_runs_backward_in_a_large_model():
    with torch.device("meta"):
        small, large = nn.Linear(1536, 576), nn.Sequential(nn.Linear(14336, 200_000))
    assert sources.statistics_tokens(small, "balanced") == 16_384
    assert sources.statistics_tokens(large, "balanced") == 35_840
    assert sources.statistics_tokens(large, "best") == 49_152
    assert sources.measured_windows(small, 70, "balanced") == 70
    assert [sources.measured_windows(large, 70, each) for each in ("balanced", "best")] == [14, 35]
