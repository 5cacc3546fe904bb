"""A model that opens a call as it was trained to, and then writes noise."""

import json

import jsonschema
import numpy as np
import pytest

from anybit import Engine
from anybit.serve.answers import Answers
from anybit.serve.bodies import ChatBody

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["big", "small"]}},
    "required": ["size"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("tool_format", "opening", "content"),
    [
        ("hermes", "Let me see. <tool_call>", "Let me see."),
        ("hermes", "<think>Shall I write <tool_call>? Yes.</think> <tool_call>", None),
        ("mistral", "[TOOL_CALLS]", None),
        ("llama3", " {", None),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_call_to_a_strict_tool_follows_its_schema(
    quantized_llama, monkeypatch, tool_format, opening, content, strict
):
    template = "{# </think> #}{{ tools | length }}{{ messages[0].content }}"
    (quantized_llama / "chat_template.jinja").write_text(template)
    engine = Engine.from_pretrained(quantized_llama)
    scripted, noise = engine.tokenizer.encode(opening), np.random.default_rng(0)

    def run(chunks, adapters):
        logits = noise.random((1, 257), np.float32)
        if scripted:
            logits[0, scripted.pop(0)] = 9
        return logits

    monkeypatch.setattr(engine.core.program, "run", run)
    function = {"name": "order", "parameters": SCHEMA, "strict": strict}
    body = ChatBody(
        model="tiny",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": function}],
        max_tokens=150,
    )
    (choice,) = Answers(engine, None, tool_format).chat(body).choices
    engine.core.run([choice.request])
    message = choice.whole()["message"]
    assert ("tool_calls" in message) == strict
    if strict:
        (call,) = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert message["content"] == content
