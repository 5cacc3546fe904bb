import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from architectures import random_adapter
from transformers import AutoModelForCausalLM

from anybit import Engine, EngineConfig, SamplingParams
from anybit.serve.dialects.chat import ChatBody
from anybit.serve.dialects.completions import CompletionBody
from anybit.serve.errors import ApiError

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["big", "small"]}, "count": {"$ref": "#/$defs/digit"}},
    "required": ["size", "count"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ring"}},
]
NO_OBJECT = {"type": "function", "function": {"name": "say", "parameters": {"type": "string"}}}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("lora") for name in ("poet", "our/clerk")}
    for folder in folders.values():
        random_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), folder)
    (folders["poet"] / "chat_template.jinja").write_text("Verse on {{ messages[0].content }}:")
    return folders


@pytest.fixture(scope="module")
def server(serving, tiny, adapters):
    server = serving(tiny, *(f"--adapter={name}={folder}" for name, folder in adapters.items()))
    yield server
    assert b'status="500"' not in server.fetch("GET", "/metrics")[1]


@pytest.fixture(scope="module")
def engine(tiny, adapters):
    return Engine.from_pretrained(tiny, EngineConfig(adapters=adapters))


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(
        messages=messages, **{"model": "tiny", "max_tokens": 40} | options
    )


def test_it_lists_its_model_and_adapters_without_their_folders(server, adapters):
    assert [each.id for each in server.client.models.list()] == ["tiny", *adapters]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert server.client.models.retrieve("our/clerk").parent == "tiny"
    assert b"lora" not in server.fetch("GET", "/v1/models")[1]
    with pytest.raises(openai.NotFoundError):
        chat(server, model=str(adapters["poet"]))


def test_the_models_name_chooses_the_adapter(server, engine, adapters):
    params = [SamplingParams(max_tokens=40, adapter=name) for name in (None, *adapters)]
    expected = [each.text for each in engine.generate([HELLO] * 3, params)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda name: chat(server, model=name), ["tiny", *adapters]))
    assert [each.choices[0].message.content for each in found] == expected
    assert len(set(expected)) == 3 and found[1].model == "poet"
    assert found[1].usage.prompt_tokens == len("Verse on Hello:") != found[0].usage.prompt_tokens
    completion = server.client.completions.create(model="poet", prompt="a", max_tokens=40)
    assert completion.choices[0].text == engine.generate("a", params[1])[0].text


def test_a_chat_is_what_the_engine_writes_whole_or_streamed(server, engine):
    options = {"n": 2, "seed": 7, "temperature": 1}
    expected = engine.generate(HELLO, SamplingParams(max_tokens=40, **options))
    whole = chat(server, **options)
    assert [each.message.content for each in whole.choices] == [each.text for each in expected]
    assert expected[0].text != expected[1].text
    assert whole.usage.prompt_tokens == len("user: Hello") + 1 + len("assistant: ")
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    with server.client.chat.completions.stream(
        model="tiny",
        messages=HELLO,
        max_tokens=40,
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        chunks = [each.chunk for each in stream if each.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert chunks[-1].usage == whole.usage and not chunks[-1].choices
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason


def test_completions_take_many_prompts_stops_and_echo(server, engine):
    create = server.client.completions.create
    expected = [each.text for each in engine.generate(["ab", "cde"], SamplingParams(max_tokens=16))]
    found = create(model="tiny", prompt=["ab", "cde"], n=2, echo=True)
    assert [each.text for each in found.choices] == ["ab" + expected[0]] * 2 + [
        "cde" + expected[1]
    ] * 2
    assert found.usage.prompt_tokens == 5 and found.choices[3].finish_reason == "length"
    letters = {
        "logit_bias": {str(token): 50 for token in range(66, 91)},
        "seed": 1,
        "temperature": 1,
    }
    text = create(model="tiny", prompt=[5, 6], **letters).choices[0].text
    chunks = list(create(model="tiny", prompt=[5, 6], stop=text[9:12], stream=True, **letters))
    assert "".join(each.choices[0].text for each in chunks) == text[: text.index(text[9:12])]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_logprobs_are_the_engines(server, engine):
    (expected,) = engine.generate(HELLO, SamplingParams(max_tokens=40, logprobs=3))
    chances = [own[token] for token, own in zip(expected.token_ids, expected.logprobs, strict=True)]
    content = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [each.logprob for each in content] == pytest.approx(chances)
    assert all(len(each.top_logprobs) == 3 for each in content)
    assert (
        bytes(byte for each in content for byte in each.bytes).decode(errors="replace")
        == expected.text
    )
    chunks = chat(server, logprobs=True, top_logprobs=3, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == content
    table = (
        server.client.completions.create(model="tiny", prompt="a", logprobs=2).choices[0].logprobs
    )
    assert [
        own[token] for token, own in zip(table.tokens, table.top_logprobs, strict=True)
    ] == table.token_logprobs


def test_a_stream_that_falls_behind_loses_no_logprobs(server):
    options = {"n": 32, "logprobs": True, "seed": 1, "temperature": 1}
    streamed = [[] for _ in range(32)]
    for chunk in chat(server, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.content
    assert streamed == [each.logprobs.content for each in chat(server, **options).choices]


def test_a_random_model_is_held_to_a_schema(server):
    held = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}
    for choice in chat(server, response_format=held, n=6, temperature=1, max_tokens=99).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"

    class Verdict(pydantic.BaseModel):
        agrees: bool

    parsed = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Verdict
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)


def test_a_required_call_follows_its_schema_and_can_be_sent_back(server):
    options = {"tools": TOOLS, "max_tokens": 120, "temperature": 1, "seed": 0}
    options["parallel_tool_calls"] = False
    (choice,) = chat(
        server, tool_choice={"type": "function", "function": {"name": "order"}}, **options
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "order",
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    deltas = [
        each.choices[0].delta
        for each in chat(server, tool_choice="required", stream=True, n=8, **options)
    ]
    names = {call.function.name for each in deltas for call in each.tool_calls or ()}
    assert names - {None} == {"order", "ring"}
    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, tool_choice="required", **options
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (whole,) = chat(server, tool_choice="required", **options).choices[0].message.tool_calls
    assert streamed.function.arguments == whole.function.arguments
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    choices = chat(server, tool_choice=allowed, n=8, **options).choices
    assert {each.message.tool_calls[0].function.name for each in choices} == {"ring"}
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    shown = json.dumps({"name": "order", "arguments": json.loads(call.function.arguments)})
    rendered = f"user: Hello_assistant: <tool_call>{shown}</tool_call>_tool: Done_assistant: "
    assert chat(server, history).usage.prompt_tokens == len(rendered)


def test_a_strict_tool_leaves_text_free_and_needs_a_schema_that_can_be_held(server):
    def tool(strict, parameters=SCHEMA):
        function = {"name": "order", "parameters": parameters, "strict": strict}
        return {"tools": [{"type": "function", "function": function}]}

    strict, lax = (chat(server, **tool(each)).choices[0].message for each in (True, False))
    assert strict == lax and strict.content
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(server, **tool(True, {"properties": {"a": {"type": "array", "uniqueItems": True}}}))


def test_a_long_prompt_has_openais_code(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        chat(server, [{"role": "user", "content": "a" * 600}])
    assert caught.value.code == "context_length_exceeded"


def test_a_special_token_in_a_message_stays_text(server):
    plain, typed = (
        chat(server, [{"role": "user", "content": each}]) for each in ("<abc>", "<end>")
    )
    assert typed.usage.prompt_tokens == plain.usage.prompt_tokens


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def held_to(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "../tiny"}, 404, "no model '../tiny'"),
        ({"messages": []}, 400, "messages: List should have at least 1"),
        ({"messages": [{"role": "end", "content": ""}]}, 400, "no role 'end'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "holds no image",
        ),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, 400, "has 618 tokens"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "characters, too many"),
        ({"n": 65}, 400, "n: Input should be less than or equal to 64"),
        ({"max_tokens": "9"}, 400, "max_tokens: Input should be a valid integer"),
        ({"top_p": 3}, 400, "top_p must be"),
        ({"logit_bias": {"257": 1}}, 400, "logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, 400, "at most 1024 entries"),
        ({"messages": ["Hello"]}, 400, "must be a dict"),
        ({"n": 64, "logprobs": True, "top_logprobs": 20, "max_tokens": 400}, 400, "at most 390"),
        ({"modalities": ["audio"]}, 400, "modalities.0"),
        ({"tools": [NO_OBJECT], "tool_choice": "required"}, 400, "must have the type object"),
        (held_to({"$ref": "#"}), 400, "no text satisfies it"),
        (held_to({"type": "string", "pattern": "(a"}), 400, "unclosed group"),
        ({"stop": ["a"] * 65}, 400, "stop must be"),
        ({"functions": [{"name": "old"}]}, 400, "functions is not supported"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        (held_to(nested(150)), 400, "nested more than"),
        (held_to({"description": "a" * 2**21}), 400, "bytes, and the limit"),
        (held_to({"type": "thing"}), 400, "cannot be enforced"),
        (held_to({"type": "array", "uniqueItems": True}), 400, "cannot be enforced"),
        (held_to({"type": "integer", "minimum": 2, "maximum": 1}), 400, "cannot be enforced"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_requests_get_openais_errors(server, options, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        server.client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)
    assert caught.value.status_code == status and caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("GET", "/health", None, {"Authorization": ""}, 200),
        ("GET", "/metrics", None, {"Authorization": ""}, 401),
        ("GET", "/nowhere", None, {"Authorization": "Bearer wröng"}, 401),
        ("GET", "/nowhere", None, {}, 404),
        ("GET", "/v1/completions", None, {}, 405),
        (
            "POST",
            "/v1/completions",
            b'\xef\xbb\xbf{"model": "tiny", "prompt": "a", "n": null, "new": 1}',
            {},
            200,
        ),
        ("POST", "/v1/completions", b"{", {}, 400),
        ("POST", "/v1/completions", b"[" * 100_000, {}, 400),
        ("POST", "/v1/completions", b'{"model": "tiny", "prompt": "\\ud800"}', {}, 400),
        ("POST", "/v1/completions", b'{"model": "tiny", "prompt": []}', {}, 400),
        ("POST", "/v1/completions", b'{"model": "tiny", "prompt": [[1], [-1]]}', {}, 400),
        ("POST", "/v1/completions", None, {"Content-Length": str(2**30)}, 413),
        ("POST", "/v1/completions", iter([b" " * (2**22 + 1)]), {}, 413),
    ],
    ids=lambda each: str(each) if isinstance(each, str | int) else "",
)
def test_raw_requests(server, method, path, body, headers, status):
    found, data = server.fetch(method, path, body, headers)
    assert found == status
    assert status == 200 or json.loads(data)["error"].keys() == {"message", "type", "param", "code"}


def test_a_schema_cannot_read_a_file(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 7}')
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(server, **held_to({"$ref": (tmp_path / "schema.json").as_uri()}))


@pytest.mark.parametrize("field", ["prompt", "stop", "bad_words", "tools"])
def test_checking_stops_at_the_first_bad_item(field):
    body = {"model": "tiny", "prompt": "a", "messages": HELLO, field: [0.5] * 1000}
    with pytest.raises(ApiError, match=f"{field}") as caught:
        (CompletionBody if field == "prompt" else ChatBody).parse(json.dumps(body).encode())
    assert caught.value.__cause__.error_count() < 10


def test_concurrent_requests_are_answered_as_if_alone_and_counted(server):
    def ask(seed):
        return (
            chat(server, seed=seed, temperature=1, extra_body={"ignore_eos": True})
            .choices[0]
            .message.content
        )

    names = "anybit_generated_tokens_total", "anybit_time_to_first_token_seconds_count"
    before = list(map(server.metric, names))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))
    server.wait_for(names[0], before[0] + 24 * 40)
    assert server.metric(names[1]) == before[1] + 24
    assert server.metric("anybit_cache_blocks_used") == 0 < server.metric("anybit_cache_blocks")
