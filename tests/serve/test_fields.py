"""A prompt's logprobs, the fields that vLLM adds, and bodies that cannot fit."""

import json
import socket

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anybit.serve import delivery, settings

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {"logit_bias": {str(token): 50 for token in range(66, 91)}, "seed": 1, "temperature": 1}


@pytest.fixture(scope="module")
def server(serving, llama_with_start):
    return serving(llama_with_start, "--no-quantize", "--name", "tiny")


@pytest.fixture(scope="module")
def logprobs_of(llama_with_start):
    """Transformers' own, of each token after the first."""
    model = AutoModelForCausalLM.from_pretrained(llama_with_start)

    def compute(ids):
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [rows[at, token].item() for at, token in enumerate(ids[1:])]

    return compute


def complete(server, **fields):
    status, body = server.post("/v1/completions", **{"prompt": "a"} | fields)
    assert status == 200, body
    return body["choices"][0]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_transformers_logprobs(server, llama_with_start, logprobs_of, max_tokens):
    prompt = "Naïve words, and more than a page of them"
    ids = AutoTokenizer.from_pretrained(llama_with_start).encode(prompt)
    options = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens} | LETTERS
    (choice,) = server.client.completions.create(model="tiny", **options).choices
    table = choice.logprobs
    assert choice.text[: len(prompt)] == prompt and len(choice.text) == len(prompt) + max_tokens
    assert table.token_logprobs[0] is table.top_logprobs[0] is None
    assert table.token_logprobs[1 : len(ids)] == pytest.approx(logprobs_of(ids), abs=0.01)
    assert len(table.tokens) == len(ids) + max_tokens
    for word, at in list(zip(table.tokens, table.text_offset, strict=True))[1:]:
        assert word.startswith("bytes:") or choice.text[at] == word
    chunks = list(server.client.completions.create(model="tiny", stream=True, **options))
    streamed = [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs]
    assert streamed == table.token_logprobs
    assert complete(server, echo=True, max_tokens=0)["text"] == "a"


@pytest.mark.slow
def test_lm_eval_scores_multiple_choice_as_transformers_does(server, logprobs_of, monkeypatch):
    pytest.importorskip("tenacity")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", key := server.client.api_key)
    monkeypatch.setenv("NO_PROXY", "*")
    url = f"{server.url}/completions"
    model = LocalCompletionsAPI(model="tiny", base_url=url, auth_token=key, batch_size=4)
    assert model.tokenizer_backend == "remote"
    pairs = [("The sky is", answer) for answer in (" blue", " green", " a fish")]
    found = model.loglikelihood([Instance("loglikelihood", {}, each, 0) for each in pairs])
    wanted = [sum(logprobs_of(model.tok_encode(a + b))[-len(b) :]) for a, b in pairs]
    assert [score for score, _ in found] == pytest.approx(wanted, abs=0.02)


def test_vllms_sampling_fields_work(server):
    text = complete(server, **LETTERS)["text"]
    token = server.post("/tokenize", content=text[5])[1]["tokens"][0]
    stopped = text[: text.index(text[5])]
    assert complete(server, stop_token_ids=[token], **LETTERS)["text"] == stopped
    kept = complete(server, stop=text[5], include_stop_str_in_output=True, **LETTERS)
    assert kept["text"] == stopped + text[5]
    assert text[5] not in complete(server, bad_words=[text[5]], **LETTERS)["text"]
    assert complete(server, allowed_token_ids=[token])["text"] == text[5] * 16
    ending = {"logit_bias": LETTERS["logit_bias"] | {"0": 100}}
    assert len(complete(server, min_tokens=4, **ending)["text"]) == 4
    shown = complete(server, ignore_eos=True, skip_special_tokens=False, max_tokens=2, **ending)
    assert shown["text"] == "<end><end>"
    assert complete(server, guided_choice=["yes", "no"])["text"] in ("yes", "no")
    assert complete(server, structured_outputs={"regex": "[0-9]{3}"})["text"].isdecimal()
    bare = {"echo": True, "logprobs": 0, "max_tokens": 0, "return_tokens_as_token_ids": True}
    words = complete(server, prompt=text[5], add_special_tokens=False, **bare)["logprobs"]["tokens"]
    assert words == [f"token_id:{token}"]


def test_a_final_message_is_continued_and_a_repeated_prompt_counts_as_cached(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well, " * 20}]
    fields = {"messages": messages, "continue_final_message": True, "max_tokens": 1}
    first, second = (server.post("/v1/chat/completions", **fields)[1]["usage"] for _ in range(2))
    assert first["prompt_tokens"] == len("user: Hello_assistant: " + "Well, " * 20)
    cached = [each["prompt_tokens_details"]["cached_tokens"] for each in (first, second)]
    assert cached[0] < 32 < 100 < cached[1] <= first["prompt_tokens"]


@pytest.mark.parametrize(
    ("name", "changes", "neutral"),
    [
        ("use_beam_search", True, False),
        ("length_penalty", 0, 1.0),
        ("truncate_prompt_tokens", 5, None),
        ("prompt_logprobs", 0, None),
        ("best_of", 2, 1),
        ("logits_processors", ["a.b"], []),
        ("chat_template", "{{ 1 }}", None),
        ("documents", [{"text": "a"}], []),
        ("cache_salt", "a", None),
        ("skip_special_tokens", False, True),
        ("add_special_tokens", True, False),
        ("echo", True, False),
        ("verbosity", "low", "medium"),
        ("return_token_ids", True, False),
        ("repetition_detection", {"min_count": 2}, None),
        ("web_search_options", {}, None),
    ],
    ids=str,
)
def test_a_field_that_it_lacks_is_refused_unless_it_changes_nothing(server, name, changes, neutral):
    def ask(value):
        return server.post("/v1/chat/completions", messages=HELLO, max_tokens=1, **{name: value})

    status, body = ask(changes)
    assert (status, body["error"]["param"], ask(neutral)[0]) == (400, name, 200)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (lambda: [{"role": "user", "content": ""}] * 250_000, "too many values"),
        (lambda: [{"role": "user", "content": ""}] * 9000, "8,192 messages"),
        (lambda: [{"role": "user", "content": [""] * 200_000}], "131,072 values"),
        (lambda: [{"role": "system", "content": "data:" + "a" * 2**22}], "4,194,304 characters"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_huge_chat_never_reaches_the_template(server, monkeypatch, messages, problem):
    monkeypatch.setattr("anybit.serve.answers.Answers.turn", None)
    status, body = server.post("/v1/chat/completions", messages=messages())
    assert status == 400 and problem in body["error"]["message"]


def test_large_bodies_that_wait_are_bounded_and_hold_up_no_small_one(server, monkeypatch):
    monkeypatch.setattr(settings, "MAX_HELD_BYTES", 2**18)
    service, large = server._server._service, {"prompt": "a", "user": "a" * 2**17}
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {2**20}\r\n"
        f"x-api-key: {server.client.api_key}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        slow.sendall(head.encode() + b" " * 2**18)
        server.wait_until(lambda: service.held_bytes == 2**18)
        assert server.post("/v1/completions", **large)[0] == 429 and complete(server)
    server.wait_until(lambda: not service.held_bytes)
    assert complete(server, **large)


def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(delivery, "_KEEP_ALIVE_SECONDS", 0.01)
    with server.pool.loaded[0].turn():
        body = json.dumps({"prompt": "a", "stream": True})
        response = (connection := server.send("POST", "/v1/completions", body)).getresponse()
        assert response.readline() == b": keep-alive\n"
    assert response.read().endswith(b"data: [DONE]\n\n")
    connection.close()
