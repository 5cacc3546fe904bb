"""A served model that writes what a test tells it to, for the dialects of coding agents."""

import base64
import contextlib
import io
import json
import shutil
import time

import numpy as np

from anybit.engine.scheduling.request import Request
from anybit.serve.answers import Answers

# It takes a system message only at the start, as many real ones do.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
    "{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def reasoning_model(tiny, parent, context=2048):
    folder = shutil.copytree(tiny, parent / "tiny")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    return folder


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class Script:
    """The engine runs as ever, but for its logits. Where a grammar forbids the script, the model
    writes the first token that it may. A NUL makes it fail, and a BEL makes it pause."""

    def __init__(self, monkeypatch):
        self.prompt = self.chat = None
        self._replies, self._rests = [], {}
        turn, extend = Answers.turn, Request.extend

        def watched(answers, chat):
            self.chat, self._tokenizer = chat, answers.inputs.tokenizer
            prepared = turn(answers, chat)
            self.prompt = self._tokenizer.decode(prepared.ids, skip_special_tokens=False)
            return prepared

        monkeypatch.setattr(Answers, "turn", watched)
        monkeypatch.setattr(Request, "extend", lambda *given: self._extend(extend, *given))

    def __call__(self, *replies):
        """The last is repeated."""
        self._replies = list(replies)

    def _extend(self, extend, request, logits):
        if not self._replies:
            return extend(request, logits)
        tokenizer = self._tokenizer
        if not request.generated:
            reply = self._replies.pop(0) if self._replies[1:] else self._replies[0]
            self._rests[id(request)] = tokenizer.encode(reply, False)
        rest = self._rests[id(request)]
        if rest[:1] == tokenizer.encode("\a", False):
            del rest[0]
            time.sleep(0.15)
        logits = np.zeros(len(logits), np.float32)
        logits[tokenizer.eos_id] = 1
        logits[rest[:1]] = np.nan if rest[:1] == tokenizer.encode("\0", False) else 100
        if [token := extend(request, logits)] == rest[:1]:
            del rest[0]
        return token


def events_of(server, path, **fields):
    """The stream as it is on the wire, where each event is named for its type."""
    body = json.dumps(fields | {"stream": True})
    with contextlib.closing(server.send("POST", path, body)) as connection:
        response = connection.getresponse()
        assert response.getheader("content-type").startswith("text/event-stream"), response.read()
        frames = [each.split("\n") for each in response.read().decode().split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {each['type']}" for each in events]
    return events
