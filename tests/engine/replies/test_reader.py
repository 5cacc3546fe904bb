import json
import random
import sys

import pytest

from anybit.engine.replies.events import Arguments, CallStart, Reasoning, Text
from anybit.engine.replies.reader import Expected, ReplyReader
from anybit.engine.replies.syntaxes import HARMONY_THINKING, SYNTAXES, THINKINGS

TYPES = {"s": "string", "n": "integer", "b": "boolean", "o": "object", "maybe": ["string", "null"]}
TOOLS = {
    "f": {"properties": {key: {"type": each} for key, each in TYPES.items()}},
    "g": {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"enum": ["1", "2"]}}},
}
ARGUMENTS = {
    "s": ' 7 "é" \\ <think>\n\t}]\n',
    "n": 2**64 + 1,
    "b": False,
    "o": {"a": [1.5, None, "x"], "b": {}},
    "maybe": None,
}


def read(name, pieces, **changes):
    """The reply, after checking that the events tell the same."""
    thinking = HARMONY_THINKING if name == "harmony" else THINKINGS[0]
    settings = {"syntax": SYNTAXES[name], "thinking": thinking, "tools": TOOLS} | changes
    reader = ReplyReader(Expected(**settings))
    events = [each for piece in pieces for each in reader.read(piece, is_last=False)]
    events += reader.read("", is_last=True)
    reply = reader.reply
    for kind, whole in ((Reasoning, reply.reasoning), (Text, reply.text)):
        assert "".join(each.text for each in events if isinstance(each, kind)) == whole
    streamed = [
        (start.id, start.name, "".join(each.text for each in events if _is_of(start, each)))
        for start in events
        if isinstance(start, CallStart)
    ]
    whole = [(each.id, each.name, each.arguments) for each in reply.calls]
    assert [each for each in streamed if _is_json(each[2])] == whole
    return (
        reply.reasoning,
        reply.text,
        [(each.name, json.loads(each.arguments)) for each in reply.calls],
    )


def _is_of(start, event):
    return isinstance(event, Arguments) and event.index == start.index


def _is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def written(name, *arguments):
    return SYNTAXES[name].written([{"name": "f", "arguments": each} for each in arguments])


A = [("f", {"n": 1})]
SAMPLES = [
    ("hermes", " a < b \n", ("", " a < b \n", [])),
    ("hermes", "\n<think>\nHm.\n</think>\n\nYes <think>", ("Hm.", "Yes <think>", [])),
    ("hermes", "<think>Hm <tool_call>", ("Hm <tool_call>", "", [])),
    ("hermes", 'So.\n<tool_call>{"arguments": {"n":1}, "name": "f"}</tool_call>\n', ("", "So.", A)),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', ("", "", A)),
    ("hermes", "<tool_call>{'name': 'f', 'arguments': {'n': 1,}</tool_call>", ("", "", A)),
    ("hermes", '<tool_call>{"name": "f"}</tool_call>Done.', ("", "Done.", [("f", {})])),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": {"s": "\\d\n\\u00e9</tool_call>\\uz"}}</tool_call>',
        ("", "", [("f", {"s": "\\d\né</tool_call>\\uz"})]),
    ),
    ("llama3", '{"type": "function", "name": "f", "parameters": {"n": 1}}', ("", "", A)),
    ("llama3", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}; ' * 2, ("", "", A * 2)),
    ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a"}]', ("", "", A)),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123[ARGS]{"n": 1}[TOOL_CALLS]f{"n":1}', ("", "", A * 2)),
    ("phi4", 'functools[{"name": "f", "arguments": {"n": 1}}]', ("", "", A)),
    ("phi4", '[{"name": "f", "arguments": {"n": 1}}]', ("", "", A)),
    ("qwen-xml", "<function=f>\n<parameter=n>1</parameter></function></tool_call>", ("", "", A)),
    (
        "qwen-xml",
        "<tool_call><function=f><parameter=s>\n1\n</parameter><parameter=b>\nTrue\n</parameter>"
        "<parameter=n>\nmany\n</parameter><parameter=x>\n[1]\n</parameter></function></tool_call>"
        "<tool_call><function=g><parameter=n>\n1\n</parameter></function></tool_call>",
        ("", "", [("f", {"s": "1", "b": True, "n": "many", "x": [1]}), ("g", {"n": "1"})]),
    ),
    ("mistral", '<think>Hm.[TOOL_CALLS]f[ARGS]{"n": 1}\n</think>', ("Hm.", "", A)),
    ("qwen-xml", "<think>Use <tool_call> now.</think>No.", ("Use <tool_call> now.", "No.", [])),
    ("glm", "<tool_call>f</tool_call>", ("", "", [("f", {})])),
    (
        "gemma4",
        '<|tool_call>call:f{ o : {<|"|>a b<|"|>:None}, s:"x"}<tool_call|>',
        ("", "", [("f", {"o": {"a b": None}, "s": "x"})]),
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        'Wait.<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"n":1}',
        ("Hm.", "Wait.", A),
    ),
    ("harmony", "<|channel|>final<|message|>Use to=functions.f", ("", "Use to=functions.f", [])),
]
NO_CALLS = [
    ("hermes", 'a <tool_call>{"name": "h", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "cut o'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000),
    ("llama3", '{"name": "f"}'),
    ("llama3", '{"answer": 1}'),
    ("qwen-xml", "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"),
    ("glm", "Write <tool_call> first."),
]


@pytest.mark.parametrize(
    ("name", "text", "expected"), SAMPLES + [(*each, ("", each[1], [])) for each in NO_CALLS]
)
def test_replies_are_sorted_and_what_is_no_call_stays_text(name, text, expected):
    assert read(name, [text]) == read(name, text) == expected


@pytest.mark.parametrize("name", SYNTAXES)
def test_any_cutting_of_any_text_gives_the_same_reply(name):
    chance = random.Random(name)
    calls = written(name, ARGUMENTS, *[{}] * (name != "harmony"))
    assert read(name, calls)[2][0] == ("f", ARGUMENTS)
    scraps = [text for _, text, _ in SAMPLES] + [calls] * 10 + ["<think>", "</think>", " ", "\n"]
    for _ in range(60):
        text = "".join(chance.choices(scraps, k=chance.randint(1, 3)))
        for _ in range(chance.randint(0, 2)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + text[at + chance.randint(1, 9) :]
        cuts = sorted(chance.choices(range(len(text) + 1), k=len(text) // 3))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        most = chance.choice([None, 1])
        assert read(name, pieces, most_calls=most) == read(name, [text], most_calls=most), text


@pytest.mark.parametrize("key", ["s", "maybe"])
@pytest.mark.parametrize("name", SYNTAXES)
def test_arguments_come_as_they_are_written(name, key):
    reader = ReplyReader(Expected(syntax=SYNTAXES[name], tools=TOOLS))
    begun, _ = written(name, {key: "Once upon|"}).split("upon|")
    start, arguments = reader.read(begun + "upon", is_last=False)
    assert (start.name, arguments.text) == ("f", f'{{"{key}": "Once upon')
    assert reader.read(" a", is_last=False) == [Arguments(0, " a")]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "harmony"])
def test_a_piece_takes_no_more_work_for_coming_late(name):
    """It counts the calls made and the characters that wait, which a clock would only suggest."""

    def work(size):
        text = " " * size + "<think>" + "a " * size + "</think>" + "<" * size + " " * size
        text += written(name, {"s": "\\<\n" * size, "o": {"a": [1] * size}})
        reader, count = ReplyReader(Expected(syntax=SYNTAXES[name], tools=TOOLS)), [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            for letter in text:
                reader.read(letter, is_last=False)
                assert len(reader._cursor.unread) < 30
        finally:
            sys.setprofile(None)
        return count[0]

    assert work(400) < 4.2 * work(100)
