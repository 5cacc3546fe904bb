"""Turns a JSON schema into rules of a Lark grammar, for llguidance.

llguidance compiles schemas itself, but only to JSON, and with numbers as doubles. These rules cover
the rest: the way to an integer past 2^53, and the other notations in which models write arguments.
They may allow fewer values than the schema does, and never more unless they are lenient.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from anybit.engine.decoding.schema import BOUNDS, KEYWORDS, Schema, mapped, referred, type_of
from anybit.errors import InputError

MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # what may be a token of its own
NOTHING = '""'

_EXACT = 2**53 - 1
_WIDEST = 10**40 - 1
_MAX_GRAMMAR_CHARACTERS = 2**23
_KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*BOUNDS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_UNDERSTOOD = {"type"}.union(*_KEYWORDS_OF.values())


class UnenforceableError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The JSON schema cannot be enforced: {reason}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """A grammar being written. `special_id` gives a text's id if it is a special token."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self.special_id = special_id
        self._bodies: dict[str, str] = {}
        self._size = 0

    def rule(self, body: str = "", prefix: str = "r") -> str:
        """Returns its name. A recursive rule gets its body later, from `define`."""
        return self.define(f"{prefix}{len(self._bodies)}", body)

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def define(self, name: str, body: str) -> str:
        self._size += len(name) + len(body)
        if self._size > _MAX_GRAMMAR_CHARACTERS:
            raise UnenforceableError("its grammar is too large.")
        self._bodies[name] = body
        return name

    def marked(self, text: str) -> str:
        """This text, in which a special token is that token."""
        parts: list[str] = []
        plain = ""
        for piece in MARKER.split(text):
            if (token := self.special_id(piece)) is None:
                plain += piece
            else:
                parts, plain = [*parts, *[quoted(plain)] * bool(plain), f"<[{token}]>"], ""
        return " ".join([*parts, *[quoted(plain)] * bool(plain)]) or NOTHING

    def source(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items()
        )


class SchemaRules:
    """For the schemas within `root`. A subclass says how its notation writes each type."""

    comma = '","'

    def __init__(self, lark: Lark, root: Schema, is_strict: bool) -> None:
        self.lark, self.root, self.is_strict = lark, root, is_strict
        self._names: dict[str, str] = {}

    def of_root(self) -> str:
        try:
            return self.of(self.root)
        except RecursionError as error:
            raise UnenforceableError("its references are nested too deep.") from error
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise UnenforceableError(f"a keyword has the wrong kind of value: {error}") from error

    def of(self, schema: Any) -> str:
        if schema is False:
            raise UnenforceableError("no text satisfies it.")
        schema = {} if schema is True else _keywords(schema)
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = name = self.lark.rule()
            self.lark.define(name, self.body(schema))
        return self._names[key]

    def body(self, schema: Schema) -> str:
        rest = dict(schema)
        if "$ref" in rest:
            return self.of(self._merged([self._target(rest.pop("$ref")), rest]))
        if "allOf" in rest:
            return self.of(self._merged([*rest.pop("allOf"), rest]))
        if options := rest.pop("anyOf", None) or (not self.is_strict and rest.pop("oneOf", None)):
            return " | ".join(self.of(self._merged([each, rest])) for each in options)
        types = rest.get("type") or list(_KEYWORDS_OF)
        types = [types] if isinstance(types, str) else types
        if "const" in rest or "enum" in rest:
            values = [rest.pop("const")] if "const" in rest else rest.pop("enum")
            self.unsupported(rest.keys() - {"type", "format"}, " beside enum or const")
            types = [*types, "integer"] if "number" in types else types
            if not (values := [each for each in values if type_of(each) in types]):
                raise UnenforceableError("no text satisfies it.")
            return " | ".join(map(self.constant, values))
        self.unsupported(rest.keys() - _UNDERSTOOD)
        return " | ".join(self._typed(each, rest) for each in types)

    def _typed(self, name: str, schema: Schema) -> str:
        if (own := _KEYWORDS_OF.get("number" if name == "integer" else name)) is None:
            raise UnenforceableError(f"there is no type {name!r:.40}.")
        return self.typed({"type": name} | {key: schema[key] for key in schema if key in own})

    def typed(self, schema: Schema) -> str:
        """Of a schema with one type, and only that type's keywords."""
        kind = schema["type"]
        if kind == "object":
            return f'"{{" {self.members(schema)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        if _has_large_bounds(schema) and "multipleOf" not in schema:
            return self.lark.terminal(f"/{_integers(schema)}/")
        return self.delegated(schema)

    def constant(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = [self.member(key, self.constant(each)) for key, each in value.items()]
            return f'"{{" {f" {self.comma} ".join(pairs)} "}}"'
        if isinstance(value, list):
            return f'"[" {f" {self.comma} ".join(map(self.constant, value))} "]"'
        return quoted(json.dumps(value, ensure_ascii=False))

    def member(self, key: str, value: str) -> str:
        raise NotImplementedError

    def other_member(self, known: Sequence[str], value: str) -> str:
        raise NotImplementedError

    def value(self, schema: Any) -> str:
        """Of a member."""
        return self.of(schema)

    def ordered(self, keys: list[str]) -> list[str]:
        return keys

    def members(self, schema: Schema) -> str:
        """Keys that it does not list are allowed only if it says so, or lists none."""
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        others = schema.get("additionalProperties", True)
        keys = self.ordered([*properties, *sorted(required - properties.keys())])
        members = [
            (self.lark.rule(self.member(key, self.value(inner))), key in required)
            for key in keys
            if (inner := properties.get(key, others)) is not False or key in required
        ]
        if schema.get("additionalProperties", not properties) is not False:
            other = self.lark.rule(self.other_member(keys, self.value(others)))
            members.append((self.lark.rule(f"{other} ({self.comma} {other})*"), False))
        if not members:
            return NOTHING
        return f"({self._some(members)})" + "?" * (not required)

    def _some(self, members: Sequence[tuple[str, bool]]) -> str:
        """One or more, in order. It halves them, since llguidance recurses along a chain."""
        if len(members) == 1:
            return members[0][0]
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        rest = " ".join(f"({self.comma} {rule})" + "?" * (not needed) for rule, needed in right)
        skipping = "" if any(needed for _, needed in left) else f" | {self._some(right)}"
        return self.lark.rule(f"{self._some(left)} {rest}{skipping}")

    def _items(self, schema: Schema) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if not least and (most == 0 or schema.get("items") is False):
            return NOTHING
        item = self.of(schema.get("items", True))
        more = f"{{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
        rest = "" if most == 1 and least < 2 else f" ({self.comma} {item}){more}"
        return f"({item}{rest})" + "?" * (not least)

    def unsupported(self, keys: Any, where: str = "") -> None:
        if keys and self.is_strict:
            raise UnenforceableError(f"{', '.join(sorted(keys))} is not supported{where}.")

    def delegated(self, schema: Schema) -> str:
        """To llguidance's own compiler."""
        return self._json(self._standalone(schema, _narrowed))

    def _json(self, schema: Schema) -> str:
        # Free whitespace would let a model pad for ever.
        options = {"whitespace_pattern": "[ ]?", "lenient": not self.is_strict}
        return self.lark.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _standalone(self, schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
        """With copies of all that it refers to."""
        references: list[str] = []
        numbers: dict[str, int] = {}

        def moved(node: Schema) -> Schema:
            node = change(_keywords(node))
            if (reference := node.get("$ref")) is None:
                return node
            if numbers.setdefault(reference, len(references)) == len(references):
                references.append(reference)
            return node | {"$ref": f"#/$defs/{numbers[reference]}"}

        whole = mapped(schema, moved)
        # The list grows meanwhile.
        targets = [mapped(self._target(each), moved) for each in references]
        return dict(whole, **{"$defs": dict(enumerate(targets))} if targets else {})

    def _target(self, reference: str) -> Any:
        if (target := referred(reference, self.root)) is None:
            raise UnenforceableError(f"{reference!r:.80} is no pointer into it.")
        return target

    def _merged(self, schemas: Sequence[Any]) -> Schema | bool:
        """One that asks what they all ask."""
        merged: Schema = {}
        for schema in schemas:
            if schema is False:
                return False
            schema = {} if schema is True else _keywords(schema)
            for one, other in ((schema, merged), (merged, schema)):
                if "additionalProperties" in one and "properties" in other:
                    self.unsupported(["additionalProperties"], " in combined schemas")
            for key, value in schema.items():
                earlier = merged.get(key, value)
                if key == "required":
                    value = sorted({*earlier, *value})
                elif key == "properties" and not earlier.keys() & value.keys():
                    value = earlier | value
                elif earlier != value:
                    self.unsupported([key], " in two combined schemas")
                merged[key] = value
        return merged


class JsonRules(SchemaRules):
    comma = '"," " "?'

    def of_root(self) -> str:
        scopes: list[bool] = []

        def noted(node: Schema) -> Schema:
            scopes.append(node is not self.root and str(node.get("$id", "#"))[:1] != "#")
            scopes.append("$ref" in node and referred(node["$ref"], self.root) is None)
            return node

        mapped(self.root, noted)
        # References by name or address are for llguidance to follow.
        return self._json(mapped(self.root, _narrowed)) if any(scopes) else super().of_root()

    def body(self, schema: Schema) -> str:
        found: list[bool] = []

        def noted(node: Schema) -> Schema:
            found.append(_has_large_constant(node) or _has_large_bounds(node))
            return node

        self._standalone(schema, noted)
        if not any(found):
            return self.delegated(schema)
        try:
            return super().body(schema)
        except UnenforceableError:
            return self.delegated(schema)

    def member(self, key: str, value: str) -> str:
        return f'{self.constant(key)} ":" " "? {value}'

    def other_member(self, known: Sequence[str], value: str) -> str:
        key = other_than(self.lark, r'/"[^"\\\x00-\x1f]*"/', list(map(self.constant, known)))
        return f'{key} ":" " "? {value}'


def other_than(lark: Lark, pattern: str, literals: Sequence[str]) -> str:
    return lark.terminal(pattern + f" & ~({' | '.join(literals)})" * bool(literals))


def _keywords(schema: Schema) -> Schema:
    """Only those that rule something out."""
    return {
        key: value
        for key, value in schema.items()
        if key in KEYWORDS and not (key == "uniqueItems" and value is False)
    }


def _is_large(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) > _EXACT


def _has_large_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and _is_large(value)


def _has_large_constant(schema: Schema) -> bool:
    return _has_large_integer([schema.get("enum"), schema.get("const")])


def _has_large_bounds(schema: Schema) -> bool:
    return "integer" in str(schema.get("type")) and any(map(_is_large, map(schema.get, BOUNDS)))


def _narrowed(schema: Schema) -> Schema:
    """With no number that a double would round."""
    schema = dict(schema)
    for key in BOUNDS:
        if _is_large(bound := schema.get(key, 0)) and (bound > 0) == ("aximum" in key):
            schema[key] = _EXACT if bound > 0 else -_EXACT
    if _has_large_constant(schema) or any(map(_is_large, map(schema.get, BOUNDS))):
        raise UnenforceableError("a number past 2^53 is not supported among these keywords.")
    return schema


def _integers(schema: Schema) -> str:
    """A regular expression for those within its bounds."""
    lows, highs = [-_WIDEST], [_WIDEST]
    for key, sign, found in (("minimum", 1, lows), ("maximum", -1, highs)):
        exclusive = schema.get(f"exclusive{key.title()}", False)
        if isinstance(exclusive, bool):  # as in draft 4, where it only qualifies the other
            exclusive = schema.get(key) if exclusive else None
        if key in schema:
            found.append(sign * math.ceil(sign * schema[key]))
        if exclusive is not None:
            found.append(sign * (math.floor(sign * exclusive) + 1))
    low, high = max(lows), min(highs)
    if low > high:
        raise UnenforceableError("no integer of up to 40 digits lies within its bounds.")
    negative = [f"-{each}" for each in _naturals(max(1, -high), -low)]
    return "|".join([*negative, *_naturals(max(0, low), high)])


def _naturals(low: int, high: int) -> list[str]:
    """An expression for each number of digits."""
    return [
        _digits(str(max(low, 10 ** (size - 1) * (size > 1))), str(min(high, 10**size - 1)))
        for size in range(len(str(low)), len(str(high)) + 1)
        if low <= high
    ]


def _digits(low: str, high: str) -> str:
    if low == high:
        return low
    first, last, rest = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        return low[0] + _digits(low[1:], high[1:])
    if low[1:] == "0" * rest and high[1:] == "9" * rest:
        return f"[{first}-{last}][0-9]{{{rest}}}"
    options = [low[0] + _digits(low[1:], "9" * rest), high[0] + _digits("0" * rest, high[1:])]
    options += [f"[{first + 1}-{last - 1}][0-9]{{{rest}}}"] * (last - first > 1)
    return f"(?:{'|'.join(options)})"
