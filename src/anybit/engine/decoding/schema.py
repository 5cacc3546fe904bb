"""What an answer must look like: JSON schemas, their limits, and the shapes that APIs give them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import unquote

from anybit.errors import InputError, OptionError, check_unicode

MAX_SCHEMA_BYTES = 2**20
MAX_SCHEMA_DEPTH = 120  # of objects and arrays in its JSON; llguidance reads 128
MAX_PROPERTIES = 5000  # compiling an object's optional ones takes quadratic time
MAX_GRAMMAR_BYTES = 2**16

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_INNER = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
)
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The keywords that rule some values out.
KEYWORDS = frozenset(
    {
        *_BY_NAME[:3],
        *_INNER,
        *BOUNDS,
        *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "multipleOf"),
        *("minLength", "maxLength", "pattern", "format", "required", "dependentRequired"),
        *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
        *("minProperties", "maxProperties", "dependencies"),
    }
)
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "definitions")
_WRAPPING = {"name", "description", "strict", "type"}
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# The fields in which vLLM and llama.cpp take an output, and what each holds.
_FIELDS = {
    "guided_json": "json_schema",
    "guided_choice": "choices",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "grammar": "grammar",
}
_STRUCTURED = {"json": "json_schema", "choice": "choices", "regex": "regex", "grammar": "grammar"}


@dataclass(frozen=True, kw_only=True)
class Output:
    """One of: a schema, some texts, a regular expression, or a grammar in GBNF or Lark."""

    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    choices: Sequence[str] | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, each.name) is not None for each in fields(self)) != 1:
            raise InputError("An output is one of a JSON schema, choices, a regex or a grammar.")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", checked_schema(self.json_schema))
        elif (choices := self.choices) is not None:
            is_list = isinstance(choices, list | tuple) and choices
            if not is_list or not all(isinstance(each, str) for each in choices):
                raise InputError("The choices must be a list of one or more texts.")
            _check_size("list of choices", ",".join(choices), MAX_SCHEMA_BYTES)
            object.__setattr__(self, "choices", tuple(choices))
        else:
            kind = "grammar" if self.regex is None else "regex"
            if not isinstance(text := getattr(self, kind), str):
                raise InputError(f"The {kind} must be a text, not {type(text).__name__}.")
            _check_size(kind, text, MAX_GRAMMAR_BYTES)


def read_output(body: Mapping[str, Any]) -> Output | None:
    """From the fields of a request to OpenAI, vLLM or llama.cpp. It passes over none of them."""
    outputs: list[Output] = []
    for name in ("response_format", "structured_outputs", *_FIELDS):
        try:
            outputs += _outputs(name, body.get(name))
        except InputError as error:
            raise OptionError(f"{name}: {error}", name) from error
        if len(outputs) > 1:  # any schema says more than json_object
            outputs = [each for each in outputs if each != _ANY_OBJECT] or outputs
        if any(each != outputs[0] for each in outputs):
            raise OptionError(f"{name} is a second format for the answer. Give one.", name)
    return outputs[0] if outputs else None


def _outputs(name: str, given: Any) -> Iterator[Output]:
    if given is None or given == "":
        return
    if name in _FIELDS:
        yield _output(_FIELDS[name], given)
        return
    if not isinstance(given, Mapping):
        raise InputError("It must be an object.")
    given = {key: value for key, value in given.items() if value is not None}
    if name == "response_format":
        yield from _response_format(given)
        return
    for key, value in given.items():
        if key in _STRUCTURED:
            yield _output(_STRUCTURED[key], value)
        elif key == "json_object" and value is True:
            yield _ANY_OBJECT
        elif value is not False and key != "disable_fallback":
            raise InputError(f"{key[:40]!r} is not supported. Use {', '.join(_STRUCTURED)}.")


def _response_format(given: Schema) -> Iterator[Output]:
    kind = given.get("type")
    if kind not in ("text", "json_object", "json_schema"):
        raise InputError(f"Its type must be text, json_object or json_schema, not {kind!r:.40}.")
    schemas = [given[key] for key in ("json_schema", "schema") if key in given]
    for key in sorted(given.keys() - {"json_schema", "schema", *_WRAPPING}):
        raise InputError(f"It has no key {key[:40]!r}. Put a schema in json_schema.schema.")
    if schemas and kind == "text":
        raise InputError("A schema needs the type json_schema, not text.")
    wrapper = given.get("json_schema", {})
    is_empty = isinstance(wrapper, Mapping) and wrapper.keys() <= {"name", "description", "strict"}
    if kind == "json_schema" and is_empty and "schema" not in given:
        raise InputError("It needs json_schema.schema.")
    if kind == "json_object":
        yield _ANY_OBJECT
    yield from (_output("json_schema", each) for each in schemas if each or kind == "json_schema")


def _output(kind: str, value: Any) -> Output:
    if kind == "json_schema" and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The schema is not valid JSON: {error}") from error
    return Output(**{kind: value})


def checked_schema(schema: object) -> Schema:
    """A copy within the limits, out of any `{name, schema}` wrapper that it came in."""
    if not isinstance(schema, Mapping):
        raise InputError(
            f"json_schema must be a dict, not {type(schema).__name__}. "
            "Of a pydantic model, pass model_json_schema()."
        )
    copy = limited_schema(schema)
    for key in ("schema", "json_schema"):
        if key in copy:
            if (copy.keys() - _WRAPPING) & KEYWORDS:
                raise InputError(f"The JSON schema has another under {key!r}. Give one of them.")
            return checked_schema(copy[key])
    if not copy.keys() & KEYWORDS:
        for key in copy:
            if key not in _ANNOTATIONS and not key.startswith(("$", "x-")):
                raise InputError(
                    f"The JSON schema would allow anything, since {key[:40]!r} is no keyword. "
                    "Give it a type, such as object, and properties."
                )
    return copy


def limited_schema(schema: Mapping[str, Any]) -> Schema:
    """A copy, in JSON's types and within the limits."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [each for own in inner for each in own if isinstance(each, Mapping | list | tuple)]
        if not (level := list({id(each): each for each in level}.values())):
            break
    else:
        raise InputError(
            f"The JSON schema has brackets nested more than {MAX_SCHEMA_DEPTH} deep. Use $defs."
        )
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema must hold only JSON's types: {error}") from error
    _check_size("JSON schema", text, MAX_SCHEMA_BYTES)
    copy = dict(json.loads(text))
    if (count := property_count(copy)) > MAX_PROPERTIES:
        raise InputError(
            f"The JSON schema has {count:,} properties, and the limit is {MAX_PROPERTIES:,}."
        )
    return copy


def property_count(data: Any) -> int:
    """In all of a schema's objects."""
    if not isinstance(data, dict | list):
        return 0
    if isinstance(data, list):
        return sum(map(property_count, data))
    own = len(data["properties"]) if isinstance(data.get("properties"), dict) else 0
    return own + sum(map(property_count, data.values()))


def _check_size(what: str, text: str, most: int) -> None:
    check_unicode(text)
    if (size := len(text.encode())) > most:
        raise InputError(f"The {what} has {size:,} bytes, and the limit is {most:,}. Shorten it.")


def mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """With `change` applied to it, and then to each schema within."""
    if isinstance(schema, list):
        return [mapped(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(change(schema))
    for key, inner in changed.items():
        if key in _BY_NAME and isinstance(inner, dict):
            changed[key] = {name: mapped(each, change) for name, each in inner.items()}
        elif key in _INNER:
            changed[key] = mapped(inner, change)
    return changed


def referred(reference: Any, root: Schema) -> Any:
    """What a `$ref` points at, or None if it is no pointer into this schema."""
    start, *steps = str(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or is combined from."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        waiting.append(referred(each.get("$ref"), root))
        for key in ("allOf", "anyOf", "oneOf"):
            waiting += each[key] if isinstance(each.get(key), list) else []


def types_of(schema: Any, root: Schema) -> set[str]:
    """Those that it names. Empty where it names none."""
    types: set[str] = set()
    for each in alternatives(schema, root):
        named = each.get("type", [])
        types |= set(map(str, named if isinstance(named, list) else [named]))
        values = [each["const"]] if "const" in each else each.get("enum")
        types |= set(map(type_of, values)) if isinstance(values, list) and not named else set()
        types |= {"null"} if named and each.get("nullable") is True else set()
    return types & set(_TYPES.values())


_ANY_OBJECT = Output(json_schema={"type": "object"})
