"""Renders normalized messages through a model's Jinja chat template, as Transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from anybit.engine.text.image_parts import image_numbers
from anybit.engine.text.messages import Message, message_text
from anybit.errors import AnybitError, InputError, first_line

_CONTINUES = "anybit-continues-here"
_PROBES = ("anybit-first", "anybit-second")
_QUESTION: Message = {"role": "user", "content": "?"}


def example_call(name: str = "f") -> Message:
    """An assistant's message to probe a template with."""
    function = {"name": name, "arguments": {"a": 1}}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {"tools": None, "documents": None, **named_tokens}
        self._forms: dict[tuple[str, bool], int] = {}

    def has_role(self, role: str) -> bool:
        """Whether it compares a message's role with this one."""
        quoted = f"[\"']{re.escape(role)}[\"']"
        return role.isidentifier() and bool(
            re.search(rf"role\W{{0,4}}(==|!=|(not )?in [\[(][^\])]*)\s*{quoted}", self.source)
        )

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], cue: bool) -> str:
        """`cue` adds the generation prompt, which opens the assistant's turn."""
        return self._render(list(map(self._fitted, messages)), variables, cue)

    def render_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's content."""
        *earlier, last = messages
        # The space after the mark shows whether the template trims the content.
        mark, content = f"{_CONTINUES} ", last["content"]
        if isinstance(content, str):
            content += mark
        elif "text" not in content[-1]:
            content = [*content, {"type": "text", "text": mark}]
        else:
            content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + mark}]
        text = self.render([*earlier, last | {"content": content}], variables, cue=False)
        text, found, rest = text.rpartition(_CONTINUES)
        if not found:
            raise InputError("The chat template drops the last message, so it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any], cue: bool) -> str:
        context = {**self._defaults, **variables}
        try:
            return str(self._compiled.render(context, messages=messages, add_generation_prompt=cue))
        except AnybitError:
            raise
        except Exception as error:  # a template can fail in any way
            raise InputError(
                f"The chat template cannot render these messages: {first_line(error)}"
            ) from error

    def _fitted(self, message: Message) -> Message:
        """Templates take content as a text, as parts or as either, and never say which."""
        role, content = message["role"], message["content"]
        if image_numbers(message):
            if not self._shows(role, parts=True):
                raise InputError(f"The chat template has no place for an image from the {role}.")
        elif isinstance(content, str) or self._shows(role, parts=True) < len(_PROBES):
            content = message_text(message)
            if not self._shows(role, parts=False) and self._shows(role, parts=True):
                content = [{"type": "text", "text": content}]
            message = message | {"content": content}
        if "tool_calls" in message and self._needs_arguments_as_text:
            message = _with_arguments_as_text(message)
        return message

    def _shows(self, role: str, parts: bool) -> int:
        """How many of two texts come through in this form."""
        if (role, parts) not in self._forms:
            content = [{"type": "text", "text": each} for each in _PROBES]
            probe: Message = {"role": role, "content": content if parts else " ".join(_PROBES)}
            chat = {
                "system": [probe, _QUESTION],
                "user": [probe],
                "tool": [_QUESTION, example_call(), probe | {"tool_call_id": "123456789"}],
            }.get(role, [_QUESTION, probe])
            text = self._tried(chat) or ""
            is_dumped = re.search(f"text[\"']: [\"']{_PROBES[0]}", text)
            self._forms[role, parts] = 0 if is_dumped else sum(each in text for each in _PROBES)
        return self._forms[role, parts]

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        """As DeepSeek's does, which appends them to a string."""
        as_object, as_text = (
            self._tried([_QUESTION, each])
            for each in (example_call(), _with_arguments_as_text(example_call()))
        )
        return (as_object is None or "{'a': 1}" in as_object) and '{"a": 1}' in (as_text or "")

    def _tried(self, messages: Sequence[Message]) -> str | None:
        try:
            return self._render(messages, {}, cue=False)
        except InputError:
            return None

    @cached_property
    def _compiled(self) -> Any:
        """In a sandbox, and with what Transformers gives its templates."""
        from jinja2.ext import Extension
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        class Generation(Extension):
            """{% generation %} marks text for Transformers' masks, and changes nothing here."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
        }
        return environment.from_string(self.source)


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        each | {"function": function | {"arguments": _to_json(function["arguments"])}}
        for each in message["tool_calls"]
        for function in [each["function"]]
    ]
    return message | {"tool_calls": calls}


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")
