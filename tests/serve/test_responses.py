import json
import random
import re
from itertools import groupby

import openai
import pydantic
import pytest
from agents import CITY, Script, call, events_of, reasoning_model
from openai.types.responses import Response, ResponseStreamEvent

from anybit.serve import delivery
from anybit.serve.dialects.responses import store
from anybit.serve.dialects.responses.items import Message
from anybit.serve.errors import ApiError

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.*/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
MAPS = {"type": "namespace", "name": "maps", "description": "Of maps.", "tools": [WEATHER]}
QUESTION = {"role": "user", "content": "Go."}
ASKED = {"model": "tiny", "input": "Go.", "max_output_tokens": 300}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(serving, tiny, tmp_path_factory):
    return serving(reasoning_model(tiny, tmp_path_factory.mktemp("reasons")))


@pytest.fixture(scope="module")
def responses(server):
    return server.client.responses


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


@pytest.fixture(params=["whole", "streamed"])
def ask(responses, request):
    def create(**fields):
        if request.param == "whole":
            return Response.model_validate(responses.create(**ASKED | fields).to_dict())
        with responses.stream(**ASKED | fields) as stream:
            return Response.model_validate(list(stream)[-1].response.to_dict(warnings=False))

    return create


def checked_events(server, **fields):
    """Each is valid and in its place, and the deltas add up to the items."""
    events = events_of(server, "/v1/responses", **ASKED | fields)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    written = [""] * len(output)
    for event in events:
        EVENT.validate_python(event)
        if (at := event.get("output_index")) is not None:
            assert (event.get("item_id") or event["item"]["id"]) == output[at]["id"]
            written[at] += event.get("delta", "")
    for item, text in zip(output, written, strict=True):
        parts = item.get("content") or item.get("summary")
        assert text == (parts[0]["text"] if parts else item.get("input") or item["arguments"])
    return events


def kinds_of(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(each["type"] for each in events)]


def output_for(item, output, kind="function_call_output"):
    return {"type": kind, "call_id": item.call_id, "output": output}


def test_the_answer_is_that_of_a_chat(server, responses, ask):
    sampling = {"temperature": 1.5, "top_p": 0.9, "extra_body": {"seed": 1}}
    response = ask(instructions="Be kind.", max_output_tokens=20, metadata={"a": "b"}, **sampling)
    messages = [{"role": "system", "content": "Be kind."}, QUESTION]
    chat = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=20, **sampling
    )
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.instructions, response.metadata) == ("Be kind.", {"a": "b"})
    count = responses.input_tokens.count(model="tiny", input=messages).input_tokens
    assert response.usage.input_tokens == chat.usage.prompt_tokens == count
    assert response.usage.total_tokens == count + 20


@pytest.mark.parametrize("way", ["items", "previous_response_id", "references"])
def test_a_second_turn_has_the_first_and_reuses_its_prefix(ask, script, way):
    said = f"<think>Hm.</think>Wait.{call('weather', city='Oslo')}{call('weather', city='Rome')}"
    script(said, "Cold.")
    first, before = ask(tools=[WEATHER], store=way != "items"), script.prompt
    reasoning, _, oslo, rome = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Wait.")
    assert json.loads(rome.arguments) == {"city": "Rome"} and first.status == "completed"
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    results = [output_for(oslo, "-3"), output_for(rome, [{"type": "input_text", "text": "9"}])]
    fields = {
        "items": {"input": [QUESTION, *first.output, *results]},
        "previous_response_id": {"input": results, "previous_response_id": first.id},
        "references": {"input": [QUESTION, *({"id": x.id} for x in first.output), *results]},
    }
    second = ask(tools=[WEATHER], **fields[way])
    assert script.prompt == f"{before}{said}<end>tool: -3<end>tool: 9<end>assistant: "
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


@pytest.mark.parametrize(
    ("summary", "part", "text"),
    [
        (None, "content_part", "reasoning_text"),
        ("auto", "reasoning_summary_part", "reasoning_summary_text"),
    ],
)
def test_every_event_of_a_stream(server, script, summary, part, text):
    calls = call("weather", city="Oslo").replace("Os", "\aOs\a") + call("patch", input='a\n"b"')
    script(f"<think>Hm.</think>Wait.{calls}")
    events = checked_events(server, tools=[WEATHER, PATCH], reasoning={"summary": summary})

    def item(text, part=None):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = [f"{part}.added", *inner, f"{part}.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert kinds_of(events) == [
        *("created", "in_progress", *item(text, part), *item("output_text", "content_part")),
        *(*item("function_call_arguments"), *item("custom_tool_call_input"), "completed"),
    ]
    assert sum(each["type"].endswith("arguments.delta") for each in events) > 1
    items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"] and items[-1]["input"] == 'a\n"b"'


def test_a_round_as_codex_sends_it(ask, script):
    fields = {
        "model": "gpt-5.9-codex",
        "instructions": "Rules.",
        "tools": [PATCH, {"type": "web_search"}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a",
    }
    more = {"type": "additional_tools", "role": "developer", "tools": [MAPS]}
    history = [more, {"role": "developer", "content": "Sandbox."}, QUESTION]
    said = (
        f"<think>Hm.</think>{call('patch', input='*** Begin')}{call('maps__weather', city='Oslo')}"
    )
    script(said)
    first, before = ask(input=history, **fields), script.prompt
    reasoning, patch, weather = first.output
    assert (patch.type, patch.input, first.model) == ("custom_tool_call", "*** Begin", "tiny")
    assert (weather.namespace, weather.name) == ("maps", "weather")
    assert [each.type for each in first.tools] == ["custom"] and "web_search" not in before
    assert "start:" in before and "Of maps." in before
    assert "system: Rules.\n\nKeep your answers short.\n\nSandbox.<end>" in before
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    history += [opaque, patch, weather, output_for(patch, "Done", "custom_tool_call_output")]
    history += [output_for(weather, [{"type": "input_image", "image_url": "data:,"}])]
    ask(input=[*history, {"role": "developer", "content": "Later."}], **fields)
    assert script.prompt.startswith(f"{before}{said}<end>tool: Done<end>")
    assert script.prompt.endswith("you cannot see.]<end>user: Later.<end>assistant: ")


def test_a_sub_agent_gets_its_task_and_the_tools_that_it_searches_for(ask, script):
    parts = [{"type": "input_text", "text": "Task:"}]
    parts += [{"type": "encrypted_content", "encrypted_content": "Go."}]
    tools = [{"type": "tool_search", "execution": "client", "parameters": CITY}]
    script(call("tool_search", city="Oslo"), call("maps__weather", city="Oslo"))
    first = ask(input=[{"type": "agent_message", "content": parts}], tools=tools)
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [MAPS]}
    second = ask(input=[found], tools=tools, previous_response_id=first.id)
    assert second.output[0].namespace == "maps" and "user: Task:\nGo.<end>" in script.prompt
    assert script.prompt.endswith("</tool_call><end>tool: Found: maps__weather.<end>assistant: ")


def test_tool_choice(ask, script):
    script(call("weather", city="Oslo") + call("patch", input="12"))
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[7-9]{3}"}}

    def calls(tools=(WEATHER, PATCH), **fields):
        return [each for each in ask(tools=tools, **fields).output if "call" in each.type]

    assert [each.name for each in calls()] == ["weather", "patch"]
    assert len(calls(parallel_tool_calls=False)) == 1 and not calls(tool_choice="none")
    (forced,) = calls([WEATHER, digits], tool_choice={"type": "custom", "name": "patch"})
    assert re.fullmatch("[7-9]{3}", forced.input)
    script("No.")
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}
    assert not calls(tool_choice=allowed | {"mode": "auto"})
    required = calls(tool_choice=allowed | {"mode": "required"}, reasoning={"effort": "none"})
    assert required[0].name == "weather"


def test_a_broken_call_is_incomplete_and_a_custom_one_is_only_text(server, script):
    script(call("weather", city="Oslo"))
    events = checked_events(server, tools=[WEATHER], max_output_tokens=55)
    assert events[-1]["type"] == "response.incomplete"
    assert [each["status"] for each in events[-1]["response"]["output"]] == ["incomplete"] * 2
    _, whole = server.post("/v1/responses", **ASKED | {"max_output_tokens": 55}, tools=[WEATHER])
    assert [each["type"] for each in whole["output"]] == ["message"]
    script(call("patch", input="*** Begin and more"))
    events = checked_events(server, tools=[PATCH], max_output_tokens=55)
    assert [each["type"] for each in events[-1]["response"]["output"]] == ["message"]


def test_a_schema_holds_after_the_reasoning(responses, script):
    class Answer(pydantic.BaseModel):
        is_cold: bool

    script("<think>Hm.</think>No.")
    parsed = responses.parse(**ASKED, text_format=Answer)
    assert isinstance(parsed.output_parsed, Answer) and parsed.output[0].content[0].text == "Hm."
    with responses.stream(**ASKED, text_format=Answer, reasoning={"effort": "none"}) as stream:
        final = stream.get_final_response()
    assert isinstance(final.output_parsed, Answer) and len(final.output) == 1


def test_responses_are_retrieved_continued_and_deleted(responses, ask, script):
    script("One.", "Two.")
    first = ask(instructions="Only once.")
    assert responses.retrieve(first.id).output_text == "One."
    second = ask(input="More.", previous_response_id=first.id)
    responses.delete(first.id)
    ask(input="Last.", previous_response_id=second.id)
    assert script.prompt == (
        "user: Go.<end>assistant: One.<end>user: More.<end>assistant: Two.<end>"
        "user: Last.<end>assistant: "
    )
    for id in (first.id, ask(store=False).id):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(id)
        with pytest.raises(openai.BadRequestError, match="not stored") as raised:
            ask(previous_response_id=id)
        assert raised.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="twice"):
        ask(input=[{"id": second.output[0].id}] * 2)


def test_the_store_is_bounded_in_bytes_and_counts_a_shared_turn_once(monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 200_000)
    kept, chance, texts = store.Store(), random.Random(0), {None: []}

    def add(id, previous, size):
        item = Message(type="message", role="user", content=id.ljust(size))
        thread = kept.thread(previous, [item])
        texts[id] = [*texts[previous], item.content]
        assert [each.content for each in thread.items] == texts[id]
        kept.keep(thread, {"id": id, "output": []})

    for number in range(30):  # 150 kB, or 2.3 MB if each had its own copy
        add(f"a{number}", f"a{number - 1}" if number else None, 5000)
    assert kept.response("a0")
    for number in range(300):
        add(f"b{number}", chance.choice([None, *kept._records]), chance.randrange(20_000))
        held = {id(x): len(x) for each in kept._records.values() for x in (each[0], *each.turns)}
        assert sum(held.values()) <= 200_000
    with pytest.raises(ApiError):
        kept.response("a0")
    for each in list(kept._records):
        kept.delete(each)
    assert not kept._bytes and not kept._holders


def test_a_full_context_is_told_as_agents_know_it(server, ask):
    with pytest.raises(openai.APIError, match="exceeds the context window") as raised:
        ask(input="a" * 3000)
    assert raised.value.code == "context_length_exceeded"
    last = events_of(server, "/v1/responses", input="a" * 3000)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_stream_that_fails_says_so(server, script):
    script("Yes\a.\a\0")
    events = checked_events(server)
    assert kinds_of(events)[-2:] == ["error", "failed"]
    assert events[-1]["response"]["error"]["code"] == "server_error"


def test_a_silent_stream_gets_events_that_its_reader_survives(responses, script, monkeypatch):
    monkeypatch.setattr(delivery, "_KEEP_ALIVE_SECONDS", 0.06)
    script("Yes\a, \aso.")
    with responses.stream(**ASKED) as stream:
        assert sum(each.type == "response.in_progress" for each in stream) > 1
        assert stream.get_final_response().output_text == "Yes, so."


@pytest.mark.parametrize(
    ("fields", "param", "problem"),
    [
        ({"input": []}, "input", "at least one"),
        ({"input": [{"type": "compaction"}]}, "input", "compaction"),
        ({"input": [{"role": "user"}]}, "input", "content: Field required"),
        ({"input": [QUESTION | {"content": [{"type": "input_file"}]}]}, None, "file"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "a"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format", "Use text.format"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format", "schema"),
        ({"reasoning": {"effort": "some"}}, "reasoning", "some"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools", "file_search"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools", "no name"),
        ({"tools": [MAPS, WEATHER | {"name": "maps__weather"}]}, "tools", "Two tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
    ],
)
def test_what_cannot_work_is_refused(server, fields, param, problem):
    status, body = server.post("/v1/responses", **ASKED | fields)
    assert (status, body["error"]["param"]) == (400, param) and problem in body["error"]["message"]


def test_only_a_lone_model_stands_in_and_only_for_an_agents_own(server, serving, tiny, tmp_path):
    assert server.post("/v1/responses", **ASKED | {"model": "gpt-oss-20b"})[0] == 404
    other = reasoning_model(tiny, tmp_path).rename(tmp_path / "other")
    status, body = serving(tiny, other).post("/v1/responses", **ASKED | {"model": "gpt-5"})
    assert status == 404 and "'other'" in body["error"]["message"]
