import contextlib
import csv
import gzip
import io
import json
import warnings

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from anybit import AnybitError
from anybit.data import files
from anybit.data.columns import Columns, DataFile
from anybit.data.files import read_examples, read_text

PAIRS = [("Say; this, then", ' "One",\n\ntwo'), ("Café?", "4"), ("a|b\tc", "x")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def lines(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows)


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, data, **columns):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_examples(DataFile(folder / name, Columns(**columns)))

    return read


def pairs(examples):
    return [(e.content[: e.prompt_size], e.content[e.prompt_size :]) for e in examples]


FORMS = {
    "a.jsonl": lines(ROWS),
    "windows.JSONL": "\ufeff\n" + lines(ROWS).replace("\n", " \r\n\r\n"),
    "joined.jsonl": "".join("\ufeff" + lines([each]) for each in ROWS),
    "lines.txt": lines(ROWS),
    "lines.json": lines(ROWS),
    "indented.jsonl": "".join(json.dumps(each, indent=1) for each in ROWS),
    "array.json": json.dumps(ROWS),
    "array": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "number.jsonl": lines(ROWS).replace('"4"', "4"),
    "case.jsonl": lines(ROWS).replace("prompt", "Prompt ").replace("completion", "RESPONSE"),
    "a.csv": table(ROWS),
    "excel.csv": "\ufeff" + table(ROWS, delimiter=";") + ";\r\n\r\n",
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "pipes.csv": table(ROWS, delimiter="|"),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "a.tsv": table(ROWS, delimiter="\t"),
    "table.txt": table(ROWS, delimiter="\t"),
    "a.parquet": as_parquet(ROWS),
    "parquet": as_parquet(ROWS),
    "a.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "a.csv.gz": gzip.compress(table(ROWS).encode()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS)
def test_rows_read_alike_in_every_form(read, name):
    assert pairs(read(name, FORMS[name])) == PAIRS


def test_a_title_above_the_header_is_left_out_aloud(read):
    with pytest.warns(UserWarning, match="line 2 is above the header"):
        found = read("a.csv", "\nQuestion, answer and text of 2024,\n,\n" + table(ROWS))
    assert pairs(found) == PAIRS
    assert [each.place.split()[-1] for each in found] == ["5", "8", "9"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'prompt\tcompletion\n"Hi," he said\t"No\n', [('"Hi," he said', '"No')]),
        ("a.csv", 'prompt, completion\na, "b, c"\n', [("a", "b, c")]),
        ("a.csv", "prompt,completion\na, b\n", [("a", " b")]),
        ("a.csv", f"prompt,completion\na,{'b' * 200_000}", [("a", "b" * 200_000)]),
    ],
    ids=["bare quotes", "spaced", "leading space", "long cell"],
)
def test_cells_keep_their_text(read, name, text, expected):
    assert pairs(read(name, text)) == expected


def test_one_column_may_have_bare_commas(read):
    assert [each.content for each in read("a.csv", "Text\nOne, two\nanswer\n")] == [
        "One, two",
        "answer",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "[1] A note.\n[2] Another.\n",
        "{curly} prose\n",
        "Question\nWhat is text, then?\nanswer, or not\n",
        'To send it:\n{"text": "a"}\nThat is all.\n',
        "# Notes\n| question | answer |\n|---|---|\n",
        "name,age\nAda,36\n",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prose_stays_one_text(read, text, newline):
    assert [each.content for each in read("a.txt", "\ufeff" + text.replace("\n", newline))] == [
        text
    ]


def test_an_array_names_each_entrys_line(read):
    places = [each.place for each in read("a.json", json.dumps({"rows": ROWS}, indent=1))]
    assert places[1].endswith("a.json, line 7 (entry 2)")


BAD_FILES = [
    ("a.txt", " \n", "is empty"),
    ("a.txt", b"\xef\xbb\xbfa\n\xe9t", r"not UTF-8 text \(line 2\)"),
    ("a.txt", "text".encode("utf-16"), "Save it as UTF-8"),
    ("a.txt", "a\n\n\0", r"NUL bytes \(line 3\)"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3 is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\nText\n', "line 2 is not valid JSON"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"},\n\n]', "line 3 .*a comma before the closing"),
    ("a.txt", '{"text": "a"\n', "line 1 is not valid JSON"),
    ("a.txt", "{'text': 'a'}\n", "line 1 is not valid JSON"),
    ("a.txt", "Chats\n" + lines(ROWS), "line 1 is not valid JSON"),
    ("a.jsonl", "[" * 100_000, "line 1 is nested too deeply"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "line 1 .* 'text' twice"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists: 'train', 'test'"),
    ("a.jsonl", '["Why?", "So."]\n["How?", "Thus."]', "line 1: message 1 needs a role"),
    ("a.json", "[]", "has no examples"),
    ("a.csv", "ask,tell\na,b\n", "no header .* 'ask,tell'.*--prompt-column"),
    ("a.csv", "ask,tell\na,text\nb,c\n", "no header"),
    ("a.csv", 'prompt,completion\n"a\n",b\nc,d,e\n', "line 4 has 3 cells, and the header 2"),
    ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3 has a quote out of place"),
    ("a.csv", "prompt,completion\na,b\nc\n", "line 3 has 'prompt' and no completion"),
    ("a.csv", "text,Text\na,b\n", "two columns named 'Text'"),
    ("a.parquet", as_parquet(ROWS)[:-9], "damaged Parquet"),
    ("a.gz", gzip.compress(b"text" * 9)[:-9], "damaged gzip"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD_FILES, ids=[e[2] for e in BAD_FILES])
def test_a_bad_file_is_named_with_its_line(read, name, data, message):
    with pytest.raises(AnybitError, match=f"{name}.*{message}"):
        read(name, data)


@pytest.mark.parametrize(
    "data",
    [b"a" * 2**21, gzip.compress(b"a" * 2**21), as_parquet([{"text": "a" * 2**10}] * 2**11)],
    ids=["plain", "gzip", "parquet"],
)
def test_the_limit_holds_for_what_a_file_unpacks_to(read, monkeypatch, data):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(AnybitError, match="over the limit of 1 MiB"):
        read("a", data)


def test_read_text_does_not_look_for_rows(tmp_path):
    (tmp_path / "a.json").write_bytes(b'\xef\xbb\xbf{"text": 1}\r\n')
    assert read_text(tmp_path / "a.json") == '{"text": 1}\n'


def test_parquet_adds_no_keys_to_messages_or_tools(read):
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    other = {"function": {"name": "say", "arguments": {"word": "hi"}}}
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call, other]}]
    assert read("a.parquet", as_parquet([{"messages": chat}]))[0].content == chat


CELLS = st.text(st.sampled_from("ab é,;|\t\n\"'{}[]\\"), min_size=1, max_size=8).filter(str.strip)
WRITERS = {
    "a.jsonl": lines,
    "a.json": json.dumps,
    "a.csv": table,
    "b.csv": lambda rows: table(rows, delimiter=";"),
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
    "a.parquet": as_parquet,
}


@settings(max_examples=100)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(list(WRITERS)))
def test_whatever_a_library_wrote_is_read_back(read, written, name):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in written]
    assert pairs(read(name, WRITERS[name](rows))) == written


KEYS = st.sampled_from(
    "text messages prompt completion instruction input system tools history role content x".split()  # noqa: SIM905
)
JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["", "a b", "user", "assistant", "[{"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(
    st.binary(max_size=40) | CELLS.map("text,".__add__) | st.lists(JSON, max_size=2).map(lines),
    st.sampled_from(["a.txt", "a.jsonl", "a.csv"]),
)
def test_any_file_gives_examples_or_our_error(read, data, name):
    with contextlib.suppress(AnybitError), warnings.catch_warnings(action="ignore"):
        found = read(name, data)
        assert found and all(each.content for each in found)
