"""Finds out what a chat template can show, and rewrites a chat so that it loses nothing."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from anybit.engine.replies.options import EFFORTS, Tool
from anybit.engine.replies.syntaxes import SYNTAXES, Syntax
from anybit.engine.text.messages import REASONING_KEYS, Message, normalize_tools
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError

PROBE_TOOL = Tool("anybit_probe", "?", {"type": "object", "properties": {"a": {"type": "integer"}}})
_QUESTION: Message = {"role": "user", "content": "?"}
_INSTRUCTIONS = (
    "You can call these tools. Each has a JSON schema for its arguments.\n\n{tools}\n\n"
    "To call one, write this and nothing after it:\n\n{example}\n\n"
    "You will then be shown its result. If you need no tool, just answer."
)


def described(tools: Sequence[Tool], in_full: bool = False) -> list[dict[str, Any]] | None:
    """As templates take them. Some need each to have a description and parameters."""
    description, parameters = (
        ("", {"type": "object", "properties": {}}) if in_full else (None, None)
    )
    return normalize_tools(
        [
            {
                "name": each.name,
                "description": description if each.description is None else each.description,
                "parameters": parameters | dict(each.parameters or {})
                if parameters
                else each.parameters,
            }
            for each in tools
        ]
    )


def _round(names: Sequence[str], key: str = "12345678", **fields: str) -> list[Message]:
    """A question, calls to these tools, and their results."""
    calls = [
        {"id": f"{key}{at}", "function": {"name": name, "arguments": {"a": 1}}}
        for at, name in enumerate(names)
    ]
    result = {"role": "tool", "content": "anybit-result", "name": PROBE_TOOL.name}
    results = [result | {"tool_call_id": each["id"]} for each in calls]
    return [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls, **fields},
        *results,
    ]


class Habits:
    """Templates never say what they take, so each property renders an example to see."""

    def __init__(self, tokenizer: Tokenizer, chat_template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, chat_template
        own = tokenizer.chat_templates
        self.source = (
            own.get(chat_template, chat_template) if chat_template else "".join(own.values())
        )

    def _tried(self, messages: list[Message], tools: Any = (PROBE_TOOL,), **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._tokenizer.render_chat(
                messages, tools=described(tools), chat_template=self._template, **variables
            )
        except InputError:
            return ""

    @cached_property
    def example(self) -> str:
        """A chat with a tool and a call to it, as far as the template shows them."""
        return self._with_call + self._with_tools + self._with_tools_in_system

    @cached_property
    def example_turn(self) -> str:
        """The same, up to the end of the call."""
        return self._tried(_round([PROBE_TOOL.name])[:2], add_generation_prompt=False)

    @cached_property
    def _with_call(self) -> str:
        return self._tried(_round(["anybit_called"]))

    @cached_property
    def _with_tools(self) -> str:
        return self._tried([_QUESTION])

    @cached_property
    def _with_tools_in_system(self) -> str:
        """As Phi-4-mini's takes them."""
        return self._tried([{"role": "system", "content": "?", "tools": "[anybit]"}, _QUESTION], ())

    @property
    def shows_tools(self) -> bool:
        return PROBE_TOOL.name in self._with_tools or "[anybit]" in self._with_tools_in_system

    @property
    def shows_calls(self) -> bool:
        return "anybit_called" in self._with_call and "anybit-result" in self._with_call

    @cached_property
    def takes_several_calls(self) -> bool:
        text = self._tried(_round(["anybit_first", "anybit_second"]))
        return not self.shows_calls or ("anybit_first" in text and "anybit_second" in text)

    @cached_property
    def needs_full_tools(self) -> bool:
        return bool(self._with_tools) and not self._tried([_QUESTION], [Tool(PROBE_TOOL.name)])

    @cached_property
    def _needs_short_ids(self) -> bool:
        return not self._tried(_round([PROBE_TOOL.name], key="call_0123456789"))

    @cached_property
    def _takes_text_and_reasoning(self) -> bool:
        """Both, beside a call."""
        return bool(self._tried(_round([PROBE_TOOL.name], content="a", reasoning_content="b")))

    @cached_property
    def _shows_system(self) -> bool:
        return "anybit" in self._tried([{"role": "system", "content": "anybit"}, _QUESTION], ())

    @cached_property
    def _shows_system_after_calls(self) -> bool:
        """Mistral Nemo's shows it only in a chat that ends with the user."""
        system = {"role": "system", "content": "anybit-system"}
        return "anybit-system" in self._tried([system, *_round([PROBE_TOOL.name])])

    @cached_property
    def _shows_later_system(self) -> bool:
        """Both beside the first and in the middle, since a template may take only leading ones."""
        first, second, third = ({"role": "system", "content": f"anybit-{at}"} for at in range(3))
        answer = {"role": "assistant", "content": "!"}
        text = self._tried([first, second, _QUESTION, answer, third, _QUESTION], ())
        return all(each["content"] in text for each in (first, second, third))

    @cached_property
    def efforts(self) -> list[str]:
        """The values of `reasoning_effort` that it takes, if it reads that."""
        if "reasoning_effort" not in self.source:
            return []
        return [each for each in EFFORTS if self._tried([_QUESTION], (), reasoning_effort=each)]

    def rewritten(
        self, chat: list[Message], tools: Any, syntax: Syntax | None, is_plain: bool
    ) -> tuple[list[Message], Any]:
        """Of a normalized chat and its tools. `is_plain` explains the tools in words, and
        `syntax` is None where the template's own is unknown."""
        if any("tool_calls" in each or each["role"] == "tool" for each in chat):
            if self.shows_calls and (syntax or not is_plain):
                chat = self._fitted_calls(chat)
            else:
                chat = self._calls_as_text(chat, syntax or SYNTAXES["hermes"])
        functions = [each["function"] for each in tools or ()]
        if tools and is_plain:
            example = {"name": "tool_name", "arguments": {"argument_name": "value"}}
            instructions = _INSTRUCTIONS.format(
                tools="\n".join(json.dumps(each, ensure_ascii=False) for each in functions),
                example=(syntax or SYNTAXES["hermes"]).written([example]),
            )
            chat, tools = _with_system(chat, instructions), None
        elif tools and PROBE_TOOL.name not in self._with_tools:
            if chat[0]["role"] != "system":
                chat = _with_system(chat, "You are a helpful assistant with some tools.")
            chat = [chat[0] | {"tools": json.dumps(functions, ensure_ascii=False)}, *chat[1:]]
        return self._fitted_systems(chat), tools

    def _fitted_systems(self, chat: list[Message]) -> list[Message]:
        """Those that the template has no place for join their neighbours."""
        places = [at for at, each in enumerate(chat) if each["role"] == "system"]
        if not places:
            return chat
        shows = self._shows_system_after_calls if chat[-1]["role"] == "tool" else self._shows_system
        if shows and (places == [0] or self._shows_later_system):
            return chat
        leading = sum(at == place for at, place in enumerate(places)) if shows else 0
        return _merged(
            [
                each | {"role": "user"} if each["role"] == "system" and at >= leading else each
                for at, each in enumerate(chat)
            ]
        )

    def _fitted_calls(self, chat: list[Message]) -> list[Message]:
        if not self.takes_several_calls:
            chat = list(_one_call_at_a_time(chat))
        if self._needs_short_ids:
            chat = list(map(_with_short_ids, chat))
        if not self._takes_text_and_reasoning:
            chat = [
                _without(each, *REASONING_KEYS)
                if "tool_calls" in each and each["content"]
                else each
                for each in chat
            ]
        return chat

    def _calls_as_text(self, chat: list[Message], syntax: Syntax) -> list[Message]:
        rewritten = []
        for message in chat:
            if calls := message.get("tool_calls"):
                text = syntax.written([each["function"] for each in calls])
                content = _joined([message["content"], text], "\n")
                message = _without(message, "tool_calls") | {"content": content}
            elif message["role"] == "tool" and syntax is SYNTAXES["phi4"]:
                message = message | {"role": "tool_response"}
            elif message["role"] == "tool":
                content = _joined(["<tool_response>", message["content"], "</tool_response>"], "\n")
                message = {"role": "user", "content": content}
            rewritten.append(message)
        return _merged(rewritten)


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _with_system(chat: list[Message], text: str) -> list[Message]:
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": text}, *chat]
    return [chat[0] | {"content": _joined([chat[0]["content"], text], "\n\n")}, *chat[1:]]


def _merged(chat: Sequence[Message]) -> list[Message]:
    """A row of the system's or the user's messages becomes one, as roles may have to alternate."""
    rows: list[list[Message]] = []
    for message in chat:
        if rows and rows[-1][0]["role"] == message["role"] in ("system", "user"):
            rows[-1].append(message)
        else:
            rows.append([message])
    return [
        row[0] | {"content": _joined([each["content"] for each in row], "\n\n")} for row in rows
    ]


def _joined(contents: Sequence[Any], gap: str) -> Any:
    """Each is a text or a list of parts."""
    contents = list(filter(None, contents))
    if all(isinstance(each, str) for each in contents):
        return gap.join(contents)
    parts: list[Any] = []
    for content in contents:
        first, *rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts and "text" in parts[-1] and "text" in first:
            first = first | {"text": parts.pop()["text"] + gap + first["text"]}
        parts += [first, *rest]
    return parts


def _one_call_at_a_time(chat: Sequence[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    waiting: dict[Any, Message] = {}
    first: Message = {}

    def released(key: Any) -> Message:
        nonlocal first
        message, first = first, {"role": "assistant", "content": ""}
        return message | {"tool_calls": [waiting.pop(key)]}

    for message in chat:
        if message["role"] == "tool" and waiting:
            key = message.get("tool_call_id")
            yield released(key if key in waiting else next(iter(waiting)))
        elif message["role"] != "tool":
            yield from map(released, list(waiting))
        if len(calls := message.get("tool_calls", ())) > 1:
            first = message
            for at, call in enumerate(calls):
                waiting[at if call.get("id", at) in waiting else call.get("id", at)] = call
        else:
            yield message
    yield from map(released, list(waiting))


def _with_short_ids(message: Message) -> Message:
    def short(key: str) -> str:
        is_short = re.fullmatch("[A-Za-z0-9]{9}", key)
        return key if is_short else hashlib.sha256(ascii(key).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [each | {"id": short(each.get("id", ""))} for each in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
