import json
from itertools import groupby

import pydantic
import pytest
from agents import CITY, Script, call, events_of, png, reasoning_model
from vision_models import asked, build, picture

from anybit import Engine, SamplingParams
from anybit.serve import delivery

anthropic = pytest.importorskip("anthropic")

WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
THINKS = {"type": "enabled", "budget_tokens": 1024}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ASKED = {"model": "tiny", "max_tokens": 300, "messages": [{"role": "user", "content": "Go."}]}


def client_of(server, **options):
    return anthropic.Anthropic(
        **{"api_key": server.client.api_key} | options,
        base_url=server.url.removesuffix("/v1"),
        max_retries=0,
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def server(serving, tiny, tmp_path_factory):
    return serving(reasoning_model(tiny, tmp_path_factory.mktemp("reasons")))


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def create(**fields):
        if request.param == "whole":
            return client.messages.create(**ASKED | fields)
        with client.messages.stream(**ASKED | fields) as stream:
            return stream.get_final_message()

    return create


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def image(seed):
    source = {"type": "base64", "media_type": "image/png", "data": png(picture(seed))}
    return {"type": "image", "source": source}


def calling(*ids):
    uses = [{"type": "tool_use", "id": id, "name": "weather", "input": {}} for id in ids]
    return [*ASKED["messages"], {"role": "assistant", "content": uses}]


def test_the_answer_is_that_of_a_chat(server, client, ask):
    message = ask(system=[text("Be"), text("kind.")], max_tokens=20)
    chat = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "system", "content": "Be\n\nkind."}, *ASKED["messages"]],
        max_tokens=20,
        reasoning_effort="none",
    )
    assert [each.text for each in message.content] == [chat.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 20)
    count = client.messages.count_tokens(
        model="tiny", system="Be\n\nkind.", messages=ASKED["messages"]
    )
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
    assert count.input_tokens == chat.usage.prompt_tokens


def test_sampling_fields_work(server):
    def answer(**fields):
        return server.post("/v1/messages", **ASKED | {"max_tokens": 30} | fields)[1]["content"]

    assert answer(temperature=1) != answer(temperature=0) == answer(temperature=1, top_k=1)
    assert answer(temperature=1, top_p=1e-6) == answer(temperature=0)


def test_a_round_with_thinking_and_two_calls(ask, script):
    said = f"<think>Hm.</think>Wait.{call('weather', city='Oslo')}{call('weather', city='Rome')}"
    script(said, "Cold.")
    first = ask(tools=[WEATHER], thinking=THINKS)
    thinking, words, oslo, rome = first.content
    assert (thinking.thinking, words.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert thinking.signature and first.usage.output_tokens_details.thinking_tokens == 3
    assert (oslo.input, rome.input) == ({"city": "Oslo"}, {"city": "Rome"}) and oslo.id != rome.id
    before = script.prompt
    results = user(text("So?"), result(oslo.id, "-3"), result(rome.id, [text("No")], is_error=True))
    history = [*ASKED["messages"], {"role": "assistant", "content": first.content}, results]
    second = ask(tools=[WEATHER], thinking=THINKS, messages=history)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    assert script.prompt == (
        f"{before}{said}<end>tool: -3<end>tool: Error:\nNo<end>user: So?<end>assistant: "
    )


def test_events_come_in_order_and_arguments_as_they_are_written(server, script):
    script("<think>Hm.</think>" + call("weather", city="Oslo").replace("Os", "\aOs\a"))
    events = events_of(server, "/v1/messages", **ASKED, tools=[WEATHER], thinking=THINKS)
    kinds = [each.get("delta", {}).get("type", each["type"]) for each in events]
    assert [kind for kind, _ in groupby(kinds)] == [
        *("message_start", "content_block_start", "thinking_delta", "signature_delta"),
        *("content_block_stop", "content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert kinds.count("input_json_delta") > 1


def test_claude_codes_second_turn_reuses_the_prefix(client, script):
    def turn(nonce, messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"
        with client.beta.messages.stream(
            model="claude-sonnet-9",
            max_tokens=128_000,
            system=[text(billing), text("Rules. " * 40, cache_control={"type": "ephemeral"})],
            messages=messages,
            tools=[WEATHER | {"defer_loading": True}, SEARCH],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        ) as stream:
            return stream.get_final_message()

    script("<think>Hm.</think>" + call("weather", city="Oslo"), "Cold.")
    reminder = {"role": "system", "content": "You have skills."}
    first = turn("a1", [user(text("Go.", cache_control={"type": "ephemeral"})), reminder])
    answer = {"role": "assistant", "content": first.content}
    second = turn(
        "b2", [*ASKED["messages"], reminder, answer, user(result(first.content[1].id, ""))]
    )
    assert second.model == "tiny" and "You have skills." in script.prompt
    assert "billing" not in script.prompt and "web_search" not in script.prompt
    prompt_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > prompt_tokens > 400
    assert second.usage.input_tokens < 100


def test_a_model_thinks_only_when_asked_and_within_its_budget(ask, script):
    script("Yes.")
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}
    for fields in ({}, off, {"thinking": {"type": "between_tools"}}):
        assert ask(**fields).content[0].text == "Yes." and script.prompt.endswith("</think>")
    script("<think>" + "a" * 60 + "</think>Yes.")
    thought = ask(thinking=THINKS | {"budget_tokens": 20}).content[0].thinking
    assert 5 < len(thought) <= 20
    ask(thinking={"type": "adaptive"}, output_config={"effort": "low"})
    assert script.chat.options.reasoning_effort == "low"


def test_omitted_thinking_comes_back_in_its_signature(ask, script):
    script("<think>Hm, é.</think>Yes.")
    first = ask(thinking=THINKS | {"display": "omitted"})
    assert first.content[0].thinking == ""
    foreign = [{"type": "redacted_thinking", "data": "x"}]
    foreign += [{"type": "thinking", "thinking": "", "signature": "EqQB"}]
    answer = {"role": "assistant", "content": [*foreign, *first.content]}
    ask(messages=[*ASKED["messages"], answer, user(text("More."))])
    assert "assistant: <think>Hm, é.</think>Yes.<end>" in script.prompt


def test_old_thinking_and_passing_reminders_are_cleared_on_request(server, script):
    history = []
    for word in ("one", "two"):
        thought = {"type": "thinking", "thinking": word, "signature": ""}
        history += [{"role": "assistant", "content": [thought, text("A")]}, user(text("Q"))]
        history += [{"role": "system", "content": word.upper(), "clear_at": "next_user_message"}]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    fields = {"messages": [user(text("Q")), *history], "context_management": {"edits": [edit]}}
    assert server.post("/v1/messages/count_tokens", **fields)[0] == 200
    assert [each in script.prompt for each in ("one", "ONE", "two", "TWO")] == [0, 0, 1, 1]


def test_tool_choice(ask, script):
    tools = [WEATHER, WEATHER | {"name": "time", "input_examples": [{"city": "Bern"}]}]
    script(call("weather", city="Oslo") + call("time", city="Rome"))

    def names(**choice):
        content = ask(tools=tools, tool_choice=choice).content
        return [each.name for each in content if each.type == "tool_use"]

    assert names(type="auto") == ["weather", "time"] and "Bern" in script.prompt
    assert names(type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert names(type="none") == []
    assert names(type="tool", name="time") == ["time"]
    script("No.")
    assert names(type="any")


def test_a_schema_is_enforced(client, script):
    class Answer(pydantic.BaseModel):
        is_cold: bool

    script("No.")
    for messages in (client.messages, client.beta.messages):
        assert isinstance(messages.parse(**ASKED, output_format=Answer).parsed_output, Answer)


def test_a_prefilled_turn_goes_on_until_a_stop_sequence(ask, script):
    script(" two, three, four")
    begun = [*ASKED["messages"], {"role": "assistant", "content": "One,"}]
    message = ask(messages=begun, stop_sequences=["x", "three"])
    assert script.prompt.endswith("assistant: One,") and message.content[0].text == " two, "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "three")


def test_half_a_call_is_never_one_to_run(server, script):
    whole, broken = (
        call("weather", city="Oslo"),
        call("weather", city="Rome").replace('e"}', 'e" x'),
    )
    script(whole + broken)
    _, message = server.post("/v1/messages", **ASKED, tools=[WEATHER])
    assert [each.get("input") or each["text"] for each in message["content"]] == [
        {"city": "Oslo"},
        broken,
    ]
    events = events_of(server, "/v1/messages", **ASKED, tools=[WEATHER])
    assert (message["stop_reason"], events[-2]["delta"]["stop_reason"]) == ("tool_use", "end_turn")


def test_a_full_context_is_told_in_the_words_that_agents_know(ask, script):
    script("a" * 200)
    assert ask(system="a" * 1950).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(system="a" * 3000)


def test_documents_are_read_and_a_tools_unreadable_result_ends_no_session(ask, script):
    def document(kind, media_type):
        source = {"type": kind, "media_type": media_type, "data": "Body"}
        return {"type": "document", "title": "Title", "source": source}

    script("Yes.")
    pdf, reference = document("base64", "application/pdf"), {"type": "tool_reference"}
    found = result("a", [image(1), pdf, reference | {"tool_name": "time"}])
    ask(messages=[*calling("a"), user(found, document("text", "text/plain"))])
    for words in ("you cannot see", "PDF", "call time", "user: Title\nBody"):
        assert words in script.prompt
    for block, problem in ((image(1), "cannot see"), (pdf, "PDF")):
        with pytest.raises(anthropic.BadRequestError, match=problem):
            ask(messages=[user(block)])


def test_images_are_seen_from_the_user_and_from_tools(serving, tmp_path, script):
    build("llava", folder := tmp_path / "llava")
    sees = serving(folder, "--no-quantize")
    fields = {"model": "llava", "max_tokens": 12}
    with Engine.from_pretrained(folder) as engine:
        (wanted,) = engine.generate([asked(picture(1), "What?")], SamplingParams(max_tokens=12))
    message = client_of(sees).messages.create(**fields, messages=[user(image(1), text("What?"))])
    assert message.content[0].text == wanted.text
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{png(picture(1))}"}
    question = user(part, {"type": "input_text", "text": "What?"})
    response = sees.client.responses.create(model="llava", input=[question], max_output_tokens=12)
    assert response.output_text == wanted.text
    results = user(result("a", [image(1)]), result("b", [image(2)]))
    client_of(sees).messages.create(**fields, messages=[*calling("a", "b"), results])
    assert [each["role"] for each in script.chat.messages[2:]] == ["tool", "tool", "user"]
    assert len(script.chat.checked_images()) == 2


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [user()]}, "message"),
        ({"messages": [user({"type": "audio"})]}, "audio"),
        ({"messages": [user({"type": "text"})]}, "text: Field required"),
        ({"messages": [user(*calling("a")[1]["content"])]}, "role user"),
        ({"messages": [user({"type": "image", "source": {"type": "url", "url": "a"}})]}, "base64"),
        ({"tools": [SEARCH]}, "web_search"),
        ({"tools": [WEATHER, {"type": "bash_20250124", "name": "bash"}]}, "bash"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "a"}}, "not in tools"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "schema"),
    ],
)
def test_what_cannot_work_is_refused(server, fields, problem):
    status, body = server.post("/v1/messages?beta=true", **ASKED | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert problem in body["error"]["message"]


@pytest.mark.parametrize(("path", "key"), [("messages", "messages"), ("responses", "input")])
def test_countless_parts_are_refused_before_they_are_validated(server, path, key):
    status, body = server.post(f"/v1/{path}", **{key: [user(*[{"type": 0}] * 70_000)]})
    assert status == 400 and "65,536 parts" in body["error"]["message"]


def test_errors_have_anthropics_shape(server, client, script):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client_of(server, api_key="wrong").messages.create(**ASKED)
    assert raised.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="has 'tiny'") as raised:
        client.messages.create(**ASKED | {"model": "tiyn"})
    assert raised.value.body["error"]["type"] == "not_found_error"
    script("Yes\0")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**ASKED, stream=True))


def test_a_silent_stream_gets_pings(server, monkeypatch):
    monkeypatch.setattr(delivery, "_KEEP_ALIVE_SECONDS", 0.01)
    with server.pool.loaded[0].turn():
        body = json.dumps(ASKED | {"stream": True, "max_tokens": 1})
        response = (connection := server.send("POST", "/v1/messages", body)).getresponse()
        assert [response.readline() for _ in range(4)][3] == b"event: ping\n"
    assert b"message_stop" in response.read()
    connection.close()
