"""Against Transformers' own parser."""

import json
import random

import pytest
from replies import QUESTION, Chats, inputs_of, scripted
from templates import CHATML, real_template
from transformers.utils.chat_parsing import parse_response
from trl import chat_template_utils as published

from anybit.engine.replies.events import Reasoning, Text
from anybit.engine.replies.options import ChatOptions, Tool
from anybit.engine.replies.reader import Expected, ReplyReader
from anybit.engine.replies.response_template import ResponseTemplate
from anybit.engine.replies.syntaxes import SYNTAXES

TYPES = {"city": "string", "days": "integer", "near": "array", "zip": "string"}
TOOL = Tool("weather", "?", {"properties": {key: {"type": each} for key, each in TYPES.items()}})
FUNCTION = {"name": "weather", "parameters": TOOL.parameters, "description": "?"}
ARGUMENTS = {"city": "São, Paulo", "days": 3, "near": ["a", "b"], "zip": "75001"}
AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def ours(template, prefix, pieces, ends=()):
    template = ResponseTemplate(template)
    expected = Expected(syntax=SYNTAXES["hermes"], tools={"weather": TOOL.schema})
    reader = template.reader(expected, template.begun(prefix), ends)
    for piece in pieces:
        reader.read(piece, is_last=False)
    reader.read("", is_last=True)
    calls = [{"name": it.name, "arguments": json.loads(it.arguments)} for it in reader.reply.calls]
    return reader.reply.reasoning, reader.reply.text.strip(), calls


def theirs(template, prefix, text):
    found = parse_response(text, template, prefix=prefix, tools=[FUNCTION])
    reasoning = found.get("reasoning_content") or found.get("thinking", "")
    calls = [each["function"] for each in found.get("tool_calls", ())]
    return reasoning, found.get("content", "").strip(), calls


@pytest.mark.parametrize("calls", [0, 1, 2])
@pytest.mark.parametrize(
    ("family", "name", "end"),
    [
        ("qwen3", "qwen3", "<|im_end|>"),
        ("qwen3_5_think", "qwen3_5", "<|im_end|>"),
        ("nemotron_3_nano", "nemotron_3", "<|im_end|>"),
        ("glm4_7", "glm4moe", "<|observation|>"),
        ("gemma4", "gemma4", "<|tool_response>"),
        ("llama3_1", "llama3", "<|eot_id|>"),
        ("gptoss", "gptoss", "<|call|>"),
        ("lfm2_2_5", "lfm2_2_5", "<|im_end|>"),
        ("deepseekv3_v5", "deepseekv3_v5", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_published_templates_read_as_in_transformers(family, name, end, calls):
    template = getattr(published, f"{name}_template")
    calls = min(calls, 1) if name in ("llama3", "gptoss") else calls
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    answer = {
        "role": "assistant",
        "content": "" if calls else "Yes, a < b.",
        "thinking": "Hm. " * 90,
    }
    whole = inputs_of(real_template(family)).tokenizer.render_chat(
        [*QUESTION, answer | ({"tool_calls": [call] * calls} if calls else {})],
        add_generation_prompt=False,
    )
    text = ResponseTemplate(template).begun(whole)
    prefix, expected = whole.removesuffix(text), theirs(template, "", text)
    assert len(expected[2]) == calls and (calls or expected[1] == "Yes, a < b.")
    # The engine keeps the end token out of the text.
    text = text.rstrip().removesuffix(end)
    chance = random.Random(0)
    cuts = sorted(chance.choices(range(len(text)), k=len(text) // 4))
    pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    for each in ([text], text, pieces):
        assert ours(template, prefix, each, [end]) == expected


OWN = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": ["<plan>", "<plan>!"], "close_pattern": r"</plan>\s*(?:<go>)?"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "kv-lines",
            "transform": AS_CALL,
        },
    },
}
TYPED = {
    "tag_pattern": r"<(?P<key>\w+) (?P<kind>\w+)>(?P<value>.*?)</>",
    "merge_duplicates": True,
    "value_parser_by": {"group": "kind", "parsers": {"n": {"name": "int"}, "b": {"name": "bool"}}},
}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "<plan>!Hm.</plan> <go>Wait.<use weather>\nzip: 1\ndays: 2\n</use>"),
        (
            {"content": "xml-inline", "content_args": TYPED},
            "<use weather><zip n>1</><a b>true</><near s>x</><near s>y</></use>",
        ),
        (
            {"content": "python-call-list", "repeats": False, "transform_each": True}
            | {"transform": EACH},
            "<use x>[weather(city='a\\'b', near=[1.5, {'k': None}], days='2'), weather()]</use>",
        ),
        (
            {
                "content": "json",
                "transform": {"function": {"name": "{content.to}", "arguments": {}}},
            },
            '<use x>{"to": "weather"}</use>',
        ),
    ],
)
def test_each_kind_of_content_reads_as_in_transformers(changes, text):
    template = OWN | {
        "fields": OWN["fields"] | {"tool_calls": OWN["fields"]["tool_calls"] | changes}
    }
    expected = theirs(template, "", text)
    assert expected[2] and ours(template, "", text) == ours(template, "", [text]) == expected


@pytest.mark.parametrize("text", ["<use other>a: 1</use>", "a <use weather>\nzip: 750"])
def test_a_call_that_is_unknown_or_cut_off_stays_text(text):
    assert ours(OWN, "", text) == ("", text, [])


def test_a_models_own_template_is_used_and_streams_from_where_the_prompt_ends():
    inputs = inputs_of(CHATML.replace("assistant\n", "assistant\n<plan>"), ["</use>"], OWN)
    turn = Chats(inputs).prepare(QUESTION, ChatOptions(tools=[TOOL]))
    _, reply = scripted(turn, "Hm.</plan>So.<use weather>days: 2</use>")
    assert (reply.reasoning, reply.text, reply.calls[0].arguments) == ("Hm.", "So.", '{"days": 2}')
    reader = turn.reader()
    assert reader.read("Hm.", False) == [Reasoning("Hm.")]
    assert reader.read("</plan>So.", False) == [Text("So.")]


@pytest.mark.parametrize(("family", "name"), [("gemma4", "gemma4"), ("gptoss", "gptoss")])
def test_one_that_describes_the_familys_syntax_leaves_the_arguments_streaming(family, name):
    inputs = inputs_of(real_template(family), (), getattr(published, f"{name}_template"))
    turn = Chats(inputs).prepare(QUESTION, ChatOptions(tools=[TOOL]))
    assert isinstance(turn.reader(), ReplyReader)


@pytest.mark.parametrize(
    "broken", [OWN | {"version": 2}, [], {"fields": {"a": {"open_pattern": "("}}}]
)
def test_one_that_cannot_be_followed_gives_a_warning(broken):
    with pytest.warns(UserWarning, match="response_template is not used"):
        turn = Chats(inputs_of(CHATML, (), broken)).prepare(QUESTION)
    assert scripted(turn, "Yes.")[1].text == "Yes."
