import json

import pytest

from anybit import AnybitError
from anybit.data.columns import Columns
from anybit.data.examples import as_examples

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Add\n\n1 and 1"}
ANSWER = {"role": "assistant", "content": "Two"}
QUESTION = ASKED["content"]

pytestmark = pytest.mark.filterwarnings("error")


def read(*records, **columns):
    rows = [(f"line {number}", each) for number, each in enumerate(records, 1)]
    return as_examples(rows, "file", Columns(**columns))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED, ANSWER]},
        [ASKED, ANSWER],
        {"Conversations": [{"Role": "USER", "Content": QUESTION}, ANSWER]},
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "Two"}]},
        {"messages": json.dumps([ASKED, ANSWER]), "system": "", "tools": None},
        {"instruction": "Add", "input": "1 and 1", "output": "Two"},
        {"instruction": QUESTION, "input": "", "output": "Two"},
        {"instruction": "Add", "context": "1 and 1", "response": "Two"},
        {"Question": QUESTION, "Answer": "Two"},
        {"prompt": [ASKED], "completion": [ANSWER]},
        {"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWER])},
        {"prompt": QUESTION, "completion": [ANSWER]},
        {"messages": [ASKED], "completion": "Two"},
    ],
)
def test_every_shape_of_a_chat_gives_the_same_messages(record):
    assert [each.content for each in read(record)] == [[ASKED, ANSWER]]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "messages": [ASKED, ANSWER]},
        {"system": "Be brief.", "messages": [SYSTEM, ASKED, ANSWER]},
        {"System Prompt": "Be brief.", "question": QUESTION, "response": "Two"},
        {"system": "Be brief.", "prompt": QUESTION, "completion": "Two"},
    ],
)
def test_a_system_prompt_is_the_first_message(record):
    assert read(record)[0].content == [SYSTEM, ASKED, ANSWER]


def test_one_system_prompt_makes_all_of_a_files_prompts_chats():
    row = {"prompt": QUESTION, "completion": "Two"}
    assert read(row, row | {"system": "Be brief."})[0].content == [ASKED, ANSWER]


def test_a_prompts_answers_are_context_and_a_historys_are_learned():
    (example,) = read({"prompt": [ASKED, ANSWER, ASKED], "completion": [ANSWER]})
    assert (example.content, example.prompt_size) == ([ASKED, ANSWER] * 2, 3)
    (example,) = read({"history": [[QUESTION, "Two"]], "instruction": QUESTION, "output": "Two"})
    assert (example.content, example.prompt_size) == ([ASKED, ANSWER] * 2, None)


def test_an_answer_that_is_json_stays_text():
    answer = '[{"from": "Ada", "to": "Bob"}]'
    (example,) = read({"question": QUESTION, "answer": answer})
    assert example.content == [ASKED, ANSWER | {"content": answer}]


def test_empty_rows_and_cells_are_passed_over():
    blank = {"text": None, "prompt": "", "completion": ""}
    rows = [{}, blank, {"text": " \n"}, blank | {"text": "a"}, blank | {"completion": "b"}]
    assert [(each.content, each.prompt_size) for each in read(*rows)] == [("a", None), ("b", 0)]


def test_metadata_and_copies_are_left_out_in_one_warning():
    extras = {"id": 1, "Source": "a web page", "shard": "CC-12", "stars": "4.5", "prompt": QUESTION}
    with pytest.warns(UserWarning) as caught:
        found = read(*[{"messages": [ASKED, ANSWER], "answer": "Two", **extras}] * 2)
    assert [each.content for each in found] == [[ASKED, ANSWER]] * 2
    (warning,) = caught
    assert all(repr(name) in str(warning.message) for name in (*extras, "answer"))


PAIR = {"prompt": "a", "completion": "b"}
BAD_ROWS = [
    ({"text": "a", "completion": "b"}, "'completion' beside 'text'.*--text-column 'text'"),
    (PAIR | {"text": "c"}, "'text' beside .*--prompt-column 'prompt' --completion-column"),
    (PAIR | {"why": "For a reason."}, "'why' beside"),
    (PAIR | {"answer": "c"}, "'answer' beside"),
    (PAIR | {"image": "cat.png"}, "'image' beside"),
    ({"text": "a", "label": 1}, "'label' beside"),
    ({"text": "a", "system": "b"}, "'system' beside"),
    ({"messages": [ASKED, ANSWER], "completion": "Three"}, "'completion' beside 'messages'"),
    ({"prompt": [ASKED], "input": "c", "completion": [ANSWER]}, "'input' beside"),
    ({"prompt": "a", "chosen": "b", "rejected": "c"}, "no completion.*'chosen'"),
    ({"prompt": "a", "completion": ""}, "no completion"),
    ({"prompt": None, "completion": "b"}, "no text, messages, prompt"),
    ({"body": "b"}, "no text, messages, prompt or instruction. Its columns are 'body'"),
    ({"system": "Be long.", "messages": [SYSTEM, ASKED]}, "two different system prompts"),
    ({"text": 5}, "int where text is needed"),
    ({"text": "\ud800"}, "half of a surrogate pair"),
    ({"messages": "Hi"}, "no list of messages"),
    ({"messages": [ASKED, {"role": "user"}]}, "message 2 needs a role and a content"),
    ({"messages": [ASKED | {"value": "b"}]}, "message 1 has its content twice"),
]


@pytest.mark.parametrize(("record", "message"), BAD_ROWS, ids=[each[1] for each in BAD_ROWS])
def test_what_would_be_dropped_is_refused_by_its_line(record, message):
    with pytest.raises(AnybitError, match=f"line 2.*{message}"):
        read({"text": "fine"}, record)


@pytest.mark.parametrize(
    ("columns", "content"),
    [
        ({"text": "text"}, "a note"),
        ({"text": "Long Form"}, "two words"),
        ({"prompt": "prompt", "completion": "completion"}, "ab"),
        ({"completion": "long_form"}, "atwo words"),
        ({"prompt": "text"}, "a noteb"),
        ({"instruction": "prompt"}, [ASKED | {"content": "a"}, ANSWER | {"content": "b"}]),
        ({"messages": "turns"}, [ASKED, ANSWER]),
    ],
)
def test_flags_choose_among_columns(columns, content):
    row = PAIR | {"text": "a note", "long form": "two words", "turns": [ASKED, ANSWER]}
    with pytest.warns(UserWarning, match="left out"):
        assert read(row, **columns)[0].content == content


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": "body"}, "no column 'body' for --text-column. Its columns are 'prompt'"),
        ({"text": "prompt", "completion": "completion"}, "do not go together"),
        ({"prompt": "prompt", "completion": "Prompt"}, "the same column"),
    ],
)
def test_a_mistaken_flag_is_named(columns, message):
    with pytest.raises(AnybitError, match=message):
        read(PAIR, **columns)
