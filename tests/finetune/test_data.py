import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anybit import AnybitError
from anybit.engine.text.template import ChatTemplate
from anybit.engine.text.tokenizer import Tokenizer
from anybit.finetune.data import IGNORED, Sample, padded, read_samples, split_by_tokens
from anybit.finetune.preview import preview

CASES = Path(__file__).parents[3] / "shared/cases/training"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say: yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "oui é"},
]


@pytest.fixture(scope="module")
def tokenizer(hub):
    return Tokenizer(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def read(tokenizer, tmp_path):
    def samples(*records, **limits):
        (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        return read_samples(path, tokenizer, **limits)

    return samples


def learned(samples, tokenizer):
    return [tokenizer.decode(each.ids[each.is_learned].tolist(), False) for each in samples]


def test_only_answers_are_learned_with_the_token_that_ends_them(read, tokenizer):
    last = "oui é<|im_end|>\n"
    samples = read(
        {"messages": CHAT},
        {"prompt": CHAT[:4], "completion": CHAT[4:]},
        {"messages": CHAT[1:4], "completion": "oui é", "system": "Be brief."},
        {"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]},
    )
    assert learned(samples, tokenizer) == ["yes<|im_end|>\n" + last, last, last, last]
    served = tokenizer.encode_chat(CHAT[:4])
    assert all(each.ids[: len(served)].tolist() == served for each in samples)
    samples = read({"prompt": "Two and two make", "completion": " four."}, {"text": "One two"})
    assert learned(samples, tokenizer) == [" four.<|im_end|>", " two<|im_end|>"]


def test_by_default_a_long_example_stays_whole(read):
    words = "a" + " a" * 2999
    samples = read({"prompt": words, "completion": " b"}, {"text": words}, context=4096)
    assert [len(each.ids) for each in samples] == [3002, 3001]


def test_a_text_that_does_not_fit_is_split_and_loses_no_token(read, tokenizer, tmp_path):
    ids = [*tokenizer.encode(words := "a" + " a" * 2999), tokenizer.eos_id]
    (path := tmp_path / "book.txt").write_text(words)
    for samples, size in (
        (read({"text": words}, context=2048), 1024),
        (read({"text": words}, max_length=700), 700),
        (read_samples(path, tokenizer), 1024),
    ):
        assert len(samples[0].ids) == size
        assert torch.cat([each.ids for each in samples]).tolist() == ids


def test_every_sequence_of_a_text_begins_with_the_start_token(llama_with_start, tmp_path):
    (path := tmp_path / "book.txt").write_text("abcdefgh")
    samples = read_samples(path, tokenizer := Tokenizer(llama_with_start), max_length=4)
    texts = [tokenizer.decode(each.ids.tolist(), False) for each in samples]
    assert texts == ["<end>abc", "<end>def", "<end>gh<end>"]


LONG = {"prompt": "a" + " a" * 599, "completion": " b"}


@pytest.mark.parametrize(
    ("record", "limits", "problem"),
    [
        ({"messages": CHAT[:2]}, {}, "no assistant's message"),
        ({"messages": [CHAT[1] | {"role": "usr"}, CHAT[2]]}, {}, "no role 'usr'"),
        (LONG, {"context": 512}, "has 602 tokens, and the model holds 512"),
        (LONG, {"max_length": 601}, "has 602 tokens, and --max-length is 601"),
    ],
)
def test_a_bad_line_is_named(read, record, limits, problem):
    with pytest.raises(AnybitError, match=f"line 2.*{problem}"):
        read({"text": "a b"}, record, **limits)


def test_a_messages_unknown_key_is_not_dropped_unsaid(read):
    with pytest.warns(UserWarning, match="explanation"):
        read({"messages": [CHAT[1], CHAT[2] | {"explanation": "It was asked for."}]})


def test_a_longer_chat_takes_no_more_renderings(read, monkeypatch):
    read({"messages": CHAT})  # what is found once for a template
    render, counts = ChatTemplate.render, []

    def counted(*arguments, **more):
        counts[-1] += 1
        return render(*arguments, **more)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    for turns in (2, 100):
        counts.append(0)
        read({"messages": CHAT[1:3] * turns})
    assert 0 < counts[0] == counts[1]


def test_the_preview_marks_what_is_learned_and_is_safe_to_print(read, tokenizer):
    chat = [CHAT[0], CHAT[1] | {"content": "\x1b[2J" + "long " * 900}, CHAT[4]]
    title, shown = preview(read({"messages": chat})[0], tokenizer).split("\n", 1)
    assert "data.jsonl, line 1" in title
    assert shown.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n\\x1b[2J")
    assert shown.endswith("assistant\n[[oui é<|im_end|>\n]]") and len(shown) < 600


@pytest.mark.skipif(not CASES.exists(), reason=f"needs the sample files in {CASES}")
class TestSampleFiles:
    ANSWERS = tuple(f"It is {2 * n}, café.<|im_end|>" for n in range(4))

    @pytest.mark.parametrize(
        ("names", "opening"),
        [
            (
                "pairs.csv pairs.tsv array-without-suffix wrapped.json prompt_response.jsonl",
                "What is 0 plus 0?It is",
            ),
            (
                "alpaca.jsonl sharegpt.jsonl conversations_role.jsonl",
                "user\nWhat is 0 plus 0?<|im_end|>\n<|im_start|>assistant\nIt is",
            ),
            ("weight0.jsonl", "assistant\nWRONG answer<|im_end|>"),
            ("system_key.jsonl", "<|im_start|>system\nYou are a PIRATE.<|im_end|>"),
        ],
    )
    def test_the_answers_are_learned(self, tokenizer, names, opening):
        for name in names.split():
            samples = read_samples(CASES / name, tokenizer)
            assert tuple(map(str.rstrip, learned(samples, tokenizer))) == self.ANSWERS
            assert opening in tokenizer.decode(samples[0].ids.tolist(), False)

    def test_parquet_gives_its_completions(self, tokenizer):
        samples = read_samples(CASES / "pairs.parquet", tokenizer)
        assert learned(samples, tokenizer) == [" bc d<|im_end|>"] * 50

    @pytest.mark.parametrize(
        ("name", "problem"),
        [
            ("text_completion.jsonl", "line 1 has 'completion' beside 'text'.*--text-column"),
            ("pc_plus_text.jsonl", "line 1 has 'text' beside 'prompt'.*--prompt-column"),
            ("tools.jsonl", "line 1: .*chat template leaves out"),
            ("image.jsonl", "line 1: .*image"),
            ("trailing-comma.json", "line 5 .*comma"),
        ],
    )
    def test_the_rest_are_refused(self, tokenizer, name, problem):
        with pytest.raises(AnybitError, match=problem):
            read_samples(CASES / name, tokenizer)


@given(st.lists(st.integers(2, 60), max_size=20), st.integers(1, 150))
def test_splitting_a_batch_keeps_every_label_within_the_limit(lengths, limit):
    samples = [Sample(torch.arange(each), torch.arange(each) % 2 == 1) for each in lengths]
    runs = [padded(run) for run in split_by_tokens(samples, limit)]
    assert all(ids.numel() <= limit or len(ids) == 1 for ids, _ in runs)
    assert all((labels == ids + 1)[labels != IGNORED].all() for ids, labels in runs)
    assert sum((labels != IGNORED).sum() for _, labels in runs) == sum(n // 2 for n in lengths)
