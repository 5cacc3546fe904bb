import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anybit.serve.reader import AnswerReader
from anybit.serve.tools import FORMATS, format_of

CALL = '{"name": "add", "arguments": {"a": "<é>"}}'
ADD = [("add", {"a": "<é>"})]


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content", "calls"),
    [
        (
            "hermes",
            "<think>\nHm. </t\n</think>\n\nSure." + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2,
            "Hm. </t",
            "Sure.",
            ADD * 2,
        ),
        ("hermes", " a <tool> b <think> \n", "", " a <tool> b <think> \n", []),
        (
            "hermes",
            'So <tool_call>{"name": "add", "argu',
            "",
            'So <tool_call>{"name": "add", "argu',
            [],
        ),
        (
            "hermes",
            '<tool_call>{"name": "other"}</tool_call>',
            "",
            '<tool_call>{"name": "other"}</tool_call>',
            [],
        ),
        ("hermes", "<think>Cut off", "Cut off", "", []),
        ("hermes", "<thi", "", "<thi", []),
        ("llama3", CALL.replace("arguments", "parameters"), "", "", ADD),
        ("llama3", f"<|python_tag|>{CALL}; {CALL}", "", "", ADD * 2),
        ("llama3", ' {"name": "add", "age": 3}', "", ' {"name": "add", "age": 3}', []),
        ("llama3", f"Like {CALL}", "", f"Like {CALL}", []),
        ("mistral", f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", ADD * 2),
        (
            "mistral",
            'Yes[TOOL_CALLS]add[ARGS]{"a": "<é>"}[TOOL_CALLS]add[ARGS]{}',
            "",
            "Yes",
            [*ADD, ("add", {})],
        ),
    ],
)
@settings(max_examples=25)
@given(st.sets(st.integers(0, 160)))
def test_an_answer_is_sorted_alike_however_it_is_cut(format, text, reasoning, content, calls, cuts):
    reader, edges = (
        AnswerReader(may_think=True, tools=FORMATS[format], names={"add"}),
        [0, *sorted(cuts), None],
    )
    deltas = [reader.read(text[start:end], end is None) for start, end in itertools.pairwise(edges)]
    assert "".join(each.get("reasoning_content", "") for each in deltas) == reasoning
    assert "".join(each.get("content", "") for each in deltas) == content
    made = [call["function"] for each in deltas for call in each.get("tool_calls", ())]
    assert [(each["name"], json.loads(each["arguments"])) for each in made] == calls


def test_reasoning_may_be_opened_by_the_prompt_and_streams_at_once():
    reader = AnswerReader(may_think=True, is_thinking=True)
    assert reader.read("First", False) == {"reasoning_content": "First"}
    assert reader.read(".</think>\nSo", False) == {"reasoning_content": ".", "content": "So"}


@pytest.mark.parametrize(
    ("template", "format"),
    [("<tool_call>", "hermes"), ("[TOOL_CALLS]", "mistral"), ("Environment: ipython", "llama3"),
     ("<tool_call>\n<function=name>", None), ("{{ messages }}", None)],
)  # fmt: skip
def test_the_format_is_read_from_the_template(template, format):
    assert format_of(template) is FORMATS.get(format)
