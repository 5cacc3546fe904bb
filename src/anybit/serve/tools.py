"""The ways in which models write calls to tools."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from anybit.serve.bodies import Function

_DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks in strings


@dataclass(frozen=True)
class ToolFormat:
    """From a marker on, or from a leading "{" if `starts_bare`, the answer may be calls."""

    markers: tuple[str, ...]
    read: Callable[[str], Iterator[Any]]  # yields objects, or raises ValueError
    sign: str  # a pattern that only this format's chat templates match
    starts_bare: bool = False
    other_tokens: tuple[str, ...] = ()  # special ones that `read` needs

    def calls(self, text: str) -> list[dict[str, Any]]:
        """Empty unless all of the text is calls."""
        try:
            return [_call(each) for each in self.read(text)]
        except (ValueError, RecursionError):
            return []


def _values(text: str, separator: str) -> Iterator[Any]:
    gap = re.compile(rf"(?:\s|{separator})*")
    at = 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        value, at = _DECODER.raw_decode(text, at)
        yield from value if isinstance(value, list) else [value]


def _read_mistral(text: str) -> Iterator[Any]:
    """A list of objects, or in newer models `name[ARGS]{...}` for each call."""
    for piece in text.split("[TOOL_CALLS]"):
        if named := re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?=\s*\{)", piece):
            yield {"name": named[1], "arguments": _DECODER.decode(piece[named.end() :])}
        else:
            yield from _values(piece, ",")


def _call(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no call")
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("no arguments")
    function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    # Mistral's templates take back only ids of nine letters and digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


FORMATS = MappingProxyType(
    {
        "hermes": ToolFormat(
            ("<tool_call>",),
            lambda text: _values(text, "</?tool_call>"),
            r"(?s)<tool_call>(?!.*<function=)",
            other_tokens=("</tool_call>",),
        ),
        "mistral": ToolFormat(
            ("[TOOL_CALLS]",),
            _read_mistral,
            r"\[TOOL_CALLS\]",
            other_tokens=("[ARGS]", "[CALL_ID]"),
        ),
        "llama3": ToolFormat(
            ("<|python_tag|>",),
            lambda text: _values(text, r"<\|python_tag\|>|;"),
            "ipython",
            starts_bare=True,
        ),
    }
)
# What a model writes when a grammar holds it to a call.
FORCED = ToolFormat((), lambda text: _values(text, ","), "(?!)", starts_bare=True)


def format_of(template: str) -> ToolFormat | None:
    return next((each for each in FORMATS.values() if re.search(each.sign, template)), None)


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """Of one call to one of them."""
    options = []
    for index, function in enumerate(functions):
        parameters = function.parameters or {"additionalProperties": False}
        # With an id of its own, the "#" of its references still means this schema.
        arguments = {"type": "object", **parameters, "$id": f"urn:anybit:tool:{index}"}
        options.append(
            {
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": options}
