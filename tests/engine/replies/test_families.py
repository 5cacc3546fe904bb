"""Each syntax against its family's published template, and its grammar against a validator."""

import json
import re

import jsonschema
import pytest
from replies import QUESTION, Chats, chats_of, inputs_of, prompt_of, sampled, scripted
from templates import CHATML, real_template

from anybit.engine.decoding.schema import Output
from anybit.engine.replies.options import ChatOptions, Tool
from anybit.engine.replies.syntaxes import SYNTAXES
from anybit.errors import OptionError


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


SCHEMA = closed(
    city={"type": "string"},
    days={"type": "integer"},
    exact={"type": "boolean"},
    place=closed(near={"type": "array", "items": {"type": "string"}}),
    zip={"type": "string"},
)
ARGUMENTS = {"city": 'A "b"\né', "days": 3, "exact": True, "place": {"near": ["c"]}, "zip": "75001"}
TOOLS = [Tool("weather", "Forecasts.", SCHEMA), Tool("time")]
FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3"), "hermes"),
    **dict.fromkeys(("qwen3_5_think", "qwen3_coder", "nemotron_3_nano"), "qwen-xml"),
    **dict.fromkeys(("glm4moe", "glm4_7"), "glm"),
    **dict.fromkeys(("llama3_1", "llama3_2"), "llama3"),
    "gemma4": "gemma4",
    "gptoss": "harmony",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-args",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "mistral_medium_3_5": "mistral-args",
    "deepseekv3": "deepseek-v3",
    "deepseekv3_v5": "deepseek-v3.1",
}


def calling(*arguments):
    calls = [
        {"id": f"call_{at:020}", "function": {"name": "weather", "arguments": json.dumps(each)}}
        for at, each in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": f"Result {at}."}
        for at, each in enumerate(calls)
    ]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def calls_of(reply):
    return [(each.name, json.loads(each.arguments)) for each in reply.calls]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_as_the_published_template_writes_it_is_allowed_and_read(family, choice):
    chats = chats_of(real_template(family))
    options = ChatOptions(tools=TOOLS, tool_choice=choice, reasoning_effort="none")
    turn = chats.prepare(QUESTION, options)
    syntax = turn.expected.syntax
    assert syntax is SYNTAXES[FAMILIES[family]] and "Forecasts." in prompt_of(turn)
    text = prompt_of(chats.prepare(QUESTION + calling(ARGUMENTS), options)).rpartition("Go.")[2]
    text = text[min(at for each in [*syntax.openers, "{"] if (at := text.find(each)) >= 0) :]
    if family == "gptoss":  # whose models name the channel first
        text = "<|channel|>commentary " + text.replace("<|channel|>commentary", "", 1)
    # Ids are for the history; models leave them out.
    text = re.sub(r'\[CALL_ID\]\w+|, "id": "\w+"', "", text)
    last = (syntax.ending or syntax.after_arguments or "}").split()[-1]
    text = text[: text.index(last, text.index("75001")) + len(last)]
    request, reply = scripted(turn, text)
    assert (request.finish_reason, reply.text) == ("stop", "")
    assert calls_of(reply) == [("weather", ARGUMENTS)]


@pytest.mark.parametrize("family", [*FAMILIES, "phi4_mini", "smollm2", "gemma", "gemma3", "phi3"])
def test_no_template_loses_or_refuses_part_of_an_agents_chat(family):
    systems = [{"role": role, "content": f"Be {role}."} for role in ("system", "developer")]
    call, *results = calling({"city": "Oslo"}, {"city": "Lima"})
    call |= {"content": "Wait.", "reasoning_content": "Hm."}
    call["tool_calls"][1]["function"]["arguments"] = '{"city": "Lima'
    turn = chats_of(real_template(family)).prepare(
        [*systems, *QUESTION, call, *results], ChatOptions(tools=TOOLS)
    )
    for each in ("Be system.", "Be developer.", "Forecasts.", "Oslo", "Lima", "t 0.", "t 1."):
        assert each in prompt_of(turn)


@pytest.mark.parametrize("family", ["llama3_1", "qwen3"])
def test_a_model_makes_only_as_many_calls_as_its_template_takes_back(family):
    turn = chats_of(real_template(family)).prepare(QUESTION, ChatOptions(tools=TOOLS))
    text = turn.expected.syntax.written([{"name": "time", "arguments": {}}] * 2)
    assert len(scripted(turn, text)[1].calls) == (1 if family == "llama3_1" else 2)


def test_phi_4_mini_gets_its_tools_in_the_system_message():
    special = ["<|/tool|>", "<|tool_call|>", "<|/tool_call|>"]
    chats = Chats(inputs_of(real_template("phi4_mini"), special))
    turn = chats.prepare(QUESTION + calling({"days": 1}), ChatOptions(tools=TOOLS[1:]))
    assert prompt_of(turn).endswith(
        '<|tool|>[{"name": "time"}]<|/tool|><|end|><|user|>Go.<|end|><|assistant|><|tool_call|>'
        '[{"name": "weather", "arguments": {"days": 1}}]<|/tool_call|><|end|>'
        "<|tool_response|>Result 0.<|end|><|assistant|>"
    )
    _, reply = scripted(turn, '<|tool_call|>[{"name": "time", "arguments": {}}]<|/tool_call|>')
    assert calls_of(reply) == [("time", {})]


WORD = {"type": "string", "maxLength": 3}
HARD = closed(
    word=WORD,
    code={"type": "string", "pattern": "^[a-c]{2}/\\d$"},
    day={"type": "string", "format": "date"},
    kind={"enum": ["<|im_end|>", "<think>", "7", 2**63 + 1, None]},
    maybe={"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    either={"anyOf": [WORD, {"type": "integer", "minimum": 500, "maximum": 599}]},
    some={"anyOf": [WORD, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
    untyped={
        "minimum": 500,
        "maximum": 599,
        "maxLength": 1,
        "maxItems": 0,
        "additionalProperties": False,
    },
    tree={"$ref": "#/$defs/tree"},
    **{"odd key": {"const": {"a": [1, "b"]}}},
) | {
    "required": ["word", "kind", "tree"],
    "$defs": {
        "word": WORD,
        "tree": closed(id={"type": "integer", "minimum": 2**63, "maximum": 2**63 + 20})
        | {"properties": {"child": {"$ref": "#/$defs/tree"}, "id": {"const": 2**53 + 1}}},
    },
}


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_forced_call_follows_its_schema_in_each_syntax(name):
    tools = [Tool("f", None, HARD, strict=True), Tool("g")]
    options = ChatOptions(
        tools=tools,
        tool_choice="required",
        allowed_tools=["f"],
        parallel_calls=False,
        reasoning_budget=3,
    )
    replies = sampled(chats_of(CHATML, name).prepare(QUESTION, options), 6)
    assert len(replies) == 6
    for reply in replies:
        ((tool, arguments),) = calls_of(reply)
        assert (tool, reply.text) == ("f", "")
        jsonschema.validate(arguments, HARD, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_strict_tool_is_held_once_the_model_opens_a_call(name):
    tool = Tool("f", None, closed(n={"const": 5}) | {"required": ["n"]}, strict=True)
    turn = chats_of(CHATML, name).prepare(QUESTION, ChatOptions(tools=[tool], parallel_calls=False))
    assert scripted(turn, "No need.")[1].text == "No need."
    wanted = SYNTAXES[name].written([{"name": "h", "arguments": {"n": 6}}])
    assert calls_of(scripted(turn, wanted)[1]) == [("f", {"n": 5})]
    if SYNTAXES[name].ends_reasoning:
        assert calls_of(scripted(turn, f"<think>Hm.{wanted}")[1]) == [("f", {"n": 5})]


@pytest.mark.parametrize("name", SYNTAXES)
def test_with_tools_and_a_schema_the_reply_is_a_call_or_follows_the_schema(name):
    options = ChatOptions(
        tools=[Tool("f", strict=True)],
        output=Output(json_schema=closed(a=WORD)),
        reasoning_budget=2,
    )
    replies = sampled(chats_of(CHATML, name).prepare(QUESTION, options), 16)
    assert {bool(each.calls) for each in replies} == {True, False}
    for reply in replies:
        assert bool(reply.calls) != bool(reply.text)
        jsonschema.validate(json.loads(reply.text or "{}"), closed(a=WORD))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "object", "propertyNames": {"pattern": "a"}},
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "^(?!a)"},
        {"$ref": "#/nowhere"},
        {"type": "object", "properties": 7},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(name, odd):
    schema, chats = closed(n={"const": 5}, odd=odd) | {"required": ["n"]}, chats_of(CHATML, name)
    lenient, strict = (
        chats.prepare(QUESTION, ChatOptions(tools=[tool, Tool("g")], tool_choice="required"))
        for tool in (Tool("f", None, schema), Tool("f", None, schema, strict=True))
    )
    text = SYNTAXES[name].written([{"name": "f", "arguments": {"n": 5}}])
    assert calls_of(scripted(lenient, text)[1]) == [("f", {"n": 5})]
    with pytest.raises(OptionError, match=r"Tool f: .* cannot be enforced"):
        scripted(strict, text)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_as_many_tools_as_agents_send_can_be_forced(name):
    def tool(number):
        text = {"type": "string", "description": "説明" * 20}
        return Tool(
            f"tool_{number}", None, closed(**{f"key_{number}_{at}": text for at in range(6)})
        )

    options = ChatOptions(tools=list(map(tool, range(200))), tool_choice="required")
    turn = chats_of("{{ tools[0] }}", name).prepare(QUESTION, options)
    call = {"name": "tool_199", "arguments": {"key_199_5": "a"}}
    assert calls_of(scripted(turn, SYNTAXES[name].written([call]))[1]) == [tuple(call.values())]
