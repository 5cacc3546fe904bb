"""A model that was trained to call tools, through the server and OpenAI's client.

It takes minutes, so it runs only where ANYBIT_TEST_TOOLS_MODEL names one, such as a folder made by
`anybit quantize HuggingFaceTB/SmolLM3-3B`.
"""

import json
import os

import pytest

MODEL = os.environ.get("ANYBIT_TEST_TOOLS_MODEL")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's weather.", "parameters": CITY},
    }
]
BRIEF = {"role": "system", "content": "Be brief."}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not MODEL, reason="ANYBIT_TEST_TOOLS_MODEL names no model"),
]


@pytest.fixture(scope="module")
def chat(serving):
    client = serving(MODEL, "--name", "real", "--max-model-len", "1024").client
    completions = client.with_options(timeout=900).chat.completions
    return lambda **fields: completions.create(
        model="real", temperature=0, max_tokens=100, **fields
    )


def test_a_whole_round_with_a_tool(chat):
    messages = [BRIEF, {"role": "user", "content": "What is the weather in Oslo?"}]
    asked = {"tools": TOOLS, "reasoning_effort": "none"}
    chunks = [each.choices[0] for each in chat(messages=messages, stream=True, **asked)]
    first, *rest = [call for each in chunks for call in each.delta.tool_calls or ()]
    arguments = "".join(each.function.arguments for each in (first, *rest))
    assert (first.function.name, json.loads(arguments)) == ("weather", {"city": "Oslo"})
    assert len(rest) > 1 and chunks[-1].finish_reason == "tool_calls"
    assert not any(each.delta.content for each in chunks)

    call = {"id": first.id, "function": {"name": "weather", "arguments": arguments}}
    messages += [
        {"role": "assistant", "tool_calls": [call | {"type": "function"}]},
        {"role": "tool", "tool_call_id": first.id, "content": '{"celsius": 17, "sky": "fog"}'},
    ]
    (answer,) = chat(messages=messages, **asked).choices
    assert answer.finish_reason == "stop" and "17" in answer.message.content


def test_it_reasons_within_its_budget_and_then_keeps_to_a_schema(chat):
    (answer,) = chat(
        messages=[
            BRIEF | {"content": "Think first."},
            {"role": "user", "content": "Which city is the capital of Peru?"},
        ],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}},
        extra_body={"thinking_token_budget": 8},
    ).choices
    assert answer.message.reasoning_content and "think>" not in answer.message.reasoning_content
    assert json.loads(answer.message.content)["city"] == "Lima"


def test_it_reasons_and_then_makes_a_forced_call(chat):
    (answer,) = chat(
        messages=[BRIEF, {"role": "user", "content": "I live in Lima."}],
        tools=TOOLS,
        tool_choice="required",
        extra_body={"thinking_token_budget": 10},
    ).choices
    assert answer.message.reasoning_content and answer.finish_reason == "tool_calls"
    assert [json.loads(it.function.arguments) for it in answer.message.tool_calls] == [
        {"city": "Lima"}
    ]
