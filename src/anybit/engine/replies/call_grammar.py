"""A grammar for calls to tools, in a family's own syntax."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from anybit.engine.decoding.grammar import Constraint, Grammars
from anybit.engine.decoding.schema import BOUNDS, Schema, alternatives, mapped, types_of
from anybit.engine.decoding.schema_rules import (
    NOTHING,
    JsonRules,
    Lark,
    SchemaRules,
    UnenforceableError,
    other_than,
    quoted,
)
from anybit.engine.replies.options import Tool
from anybit.engine.replies.syntaxes import BARE_KEY, CHANNEL, MESSAGE, START, Syntax, Tags
from anybit.errors import InputError, OptionError

ANY_ARGUMENTS = {"type": "object"}

_ANY = "(?s:.*)"
_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = (
    f"([0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|{_LEAP_YEAR}-02-29)"
)
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}


def lead(lark: Lark, syntax: Syntax, may_reason: bool) -> str:
    """What may come between the reasoning and the answer."""
    if syntax.shape == "harmony":
        return f"({lark.marked(f'{START}assistant')})?"
    return r"/\n{1,2}/?" if may_reason else ""


def call_grammar(
    grammars: Grammars, syntax: Syntax, tools: Sequence[Tool], may_reason: bool, is_single: bool
) -> Constraint:
    """A tool that is not strict is held to as much of its schema as can be enforced."""

    def compiled(tools: Sequence[Tool]) -> Constraint:
        lark = grammars.lark()
        calls = _calls(lark, syntax, tools, is_single)
        return grammars.from_lark(lark.source(f"{lead(lark, syntax, may_reason)} {calls}"))

    def enforceable(tool: Tool) -> Tool:
        for each in _loosened(tool):
            try:
                compiled([each])
                return each
            except InputError as error:
                failure = error
        raise OptionError(f"Tool {tool.name}: {failure}", "tools")

    for tool in tools:
        if "object" not in str(tool.schema["type"]):
            raise OptionError(f"The parameters of {tool.name} must have the type object.", "tools")
    try:
        return compiled(tools)
    except InputError:
        return compiled(list(map(enforceable, tools)))


def _loosened(tool: Tool) -> Iterator[Tool]:
    def without_patterns(schema: Schema) -> Schema:
        return {key: each for key, each in schema.items() if key not in ("pattern", "multipleOf")}

    yield tool
    if not tool.strict:
        yield replace(tool, parameters=mapped(tool.schema, without_patterns))
        yield replace(tool, parameters=ANY_ARGUMENTS)


def _calls(lark: Lark, syntax: Syntax, tools: Sequence[Tool], is_single: bool) -> str:
    after_name = _frame(lark, syntax.after_name)
    if syntax.shape == "harmony":  # whose header may name the tool before the channel, or after
        kind = f'((" " | " "? {lark.marked("<|constrain|>")}) "json")?'
        after_name = f"({lark.marked(f'{CHANNEL}commentary')})? {kind} {lark.marked(MESSAGE)}"
    after_name = lark.rule(after_name)
    named = [f"{quoted(each.name)} {after_name} {_arguments(lark, syntax, each)}" for each in tools]
    before, after = _frame(lark, syntax.before_name), _frame(lark, syntax.after_arguments)
    call = lark.rule(f"{before} {lark.rule(' | '.join(named))} {after}")
    more = "" if is_single else f"({_frame(lark, syntax.separator)} {call})*"
    last = '"\\n"?' if more and syntax.separator == "\n" else ""
    return f"{_frame(lark, syntax.opening)} {call} {more} {_frame(lark, syntax.ending)} {last}"


def _frame(lark: Lark, text: str) -> str:
    """Its layout is optional, since it differs between a family's versions."""
    pieces = re.split(r"(\n|(?<![a-z]) )", text)
    rules = [f"{quoted(each)}?" if each.isspace() else lark.marked(each) for each in pieces if each]
    return " ".join(rules) or NOTHING


def _arguments(lark: Lark, syntax: Syntax, tool: Tool) -> str:
    schema = tool.schema | {"type": "object"}
    if syntax.tags:
        return _TaggedArguments(lark, schema, tool.strict, syntax.tags).of_root()
    if syntax.quote:
        return _QuotedRules(lark, schema, tool.strict, syntax.quote).of_root()
    return JsonRules(lark, schema, tool.strict).of_root()


def _raw_string(rules: SchemaRules, schema: Schema, closing: str, barred: str = "") -> str:
    """A string without escapes, and what closes it. It begins with no letter of `barred`."""
    from llguidance import regex_to_lark

    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    parts = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
    if (pattern := schema.get("pattern")) is not None:
        has_end = bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
        inner = regex_to_lark(pattern[pattern.startswith("^") : len(pattern) - has_end], "dw")
        parts.append(f"/{_ANY * (not pattern.startswith('^'))}(?:{inner}){_ANY * (not has_end)}/")
    if (name := schema.get("format")) in _FORMATS:
        parts.append(f"/{_FORMATS[name]}/")
    elif name is not None:
        rules.unsupported([f"the format {name!r:.40}"])
    parts += [f"~/[{barred}]{_ANY}/"] * bool(barred)
    parts.append(f"~(/{_ANY}/ {quoted(closing.strip())} /{_ANY}/)")
    text, lark = f"({' & '.join(parts)})", rules.lark
    if lark.special_id(closing) is None:  # one terminal, since the lexer never steps back
        return lark.terminal(f"{text} {quoted(closing)}")
    return f"{lark.terminal(text)} {lark.marked(closing)}"


def _raw_constant(lark: Lark, text: str, closing: str) -> str:
    if closing.strip() in text:
        raise UnenforceableError(f"this model cannot write {closing.strip()} within a string.")
    if lark.special_id(closing) is None:
        return quoted(text + closing)
    return f"{quoted(text)} {lark.marked(closing)}"


class _QuotedRules(SchemaRules):
    """Gemma's: like JSON, with bare keys in order and a marker around strings."""

    def __init__(self, lark: Lark, root: Schema, is_strict: bool, quote: str) -> None:
        super().__init__(lark, root, is_strict)
        self._quote = quote

    def typed(self, schema: Schema) -> str:
        if schema["type"] != "string":
            return super().typed(schema)
        return f"{self.lark.marked(self._quote)} {_raw_string(self, schema, self._quote)}"

    def constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return super().constant(value)
        return f"{self.lark.marked(self._quote)} {_raw_constant(self.lark, value, self._quote)}"

    def ordered(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)

    def member(self, key: str, value: str) -> str:
        return f'{quoted(key) if re.fullmatch(BARE_KEY, key) else self.constant(key)} ":" {value}'

    def other_member(self, known: Sequence[str], value: str) -> str:
        return f'{other_than(self.lark, f"/{BARE_KEY}/", list(map(quoted, known)))} ":" {value}'


class _TaggedArguments(SchemaRules):
    comma = NOTHING

    def __init__(self, lark: Lark, root: Schema, is_strict: bool, tags: Tags) -> None:
        super().__init__(lark, root, is_strict)
        self._tags, self._nested = tags, JsonRules(lark, root, is_strict)
        self._values: dict[str, _TaggedValue] = {}

    def typed(self, schema: Schema) -> str:
        return self.members(schema)

    def constant(self, value: Any) -> str:
        properties = {key: {"const": each} for key, each in value.items()}
        required = {"required": list(value), "additionalProperties": False}
        return self.members({"properties": properties, **required})

    def value(self, schema: Any) -> str:
        """A string must not pass for another type that the schema allows and has rules for."""
        types = types_of(schema, self.root) or {"array", "object", "number"}
        limits = {*BOUNDS, "multipleOf", "enum", "const"}
        has_limits = any(each.keys() & limits for each in alternatives(schema, self.root))
        barred = r"\[" * ("array" in types) + r"\{" * ("object" in types)
        barred += r"0-9\-" * bool(has_limits and types & {"integer", "number"})
        if barred not in self._values:
            self._values[barred] = _TaggedValue(self._nested, self._tags.after_value, barred)
        return self._values[barred].of(schema)

    def member(self, key: str, value: str) -> str:
        return self._tagged(quoted(key), value)

    def other_member(self, known: Sequence[str], value: str) -> str:
        return self._tagged(other_than(self.lark, f"/{BARE_KEY}/", list(map(quoted, known))), value)

    def _tagged(self, key: str, value: str) -> str:
        after_key = self._tags.after_key
        # A line break that ends it is not optional, since it could pass for the value's.
        after = (self.lark.marked if after_key[-1] == "\n" else self._loose)(after_key)
        return f'{self.lark.marked(self._tags.before_key)} {key} {after} {value} "\\n"?'

    def _loose(self, text: str) -> str:
        return _frame(self.lark, text)


class _TaggedValue(SchemaRules):
    """With the tag that closes it."""

    def __init__(self, nested: JsonRules, closing: str, barred: str) -> None:
        super().__init__(nested.lark, nested.root, nested.is_strict)
        self._nested, self._closing, self._barred = nested, closing, barred

    def body(self, schema: Schema) -> str:
        types = types_of(schema, self.root)
        if not schema:
            return _raw_string(self, schema, self._closing)
        if types and not types & {"string", "boolean"}:
            return self._as_json(schema)
        return super().body(schema)

    def typed(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return _raw_string(self, schema, self._closing, self._barred)
        if schema["type"] == "boolean":  # templates show earlier calls' in Python's way
            return " | ".join(map(self.constant, ("true", "false", "True", "False")))
        return self._as_json(schema)

    def constant(self, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return _raw_constant(self.lark, text, self._closing)

    def _as_json(self, schema: Schema) -> str:
        if schema == {"type": "null"}:
            return self.constant(None)
        return f"{self._nested.of(schema)} {self.lark.marked(self._closing)}"
