"""Reads calls to tools, from just after the marker that opened them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from anybit.engine.decoding.schema import Schema, alternatives, type_of, types_of
from anybit.engine.replies import literals
from anybit.engine.replies.cursor import Cursor, MalformedError, Reading
from anybit.engine.replies.events import Transcript
from anybit.engine.replies.options import NAME_LETTERS
from anybit.engine.replies.syntaxes import MESSAGE, Syntax, Tags

_NAME = re.compile(f"{NAME_LETTERS}*")
_WORDS = re.compile(r"\s+|(?<=>)(?=<)")  # a frame's markers may have any space between them
_LONGEST_CONSTANT = len("false")


class BareArgument:
    """One that is written without quotes, so that only the tool's schema tells 7 from "7"."""

    def __init__(self, schema: Schema, key: str) -> None:
        objects = list(alternatives(schema, schema))
        listed = [each.get("properties") for each in objects]
        own = [each[key] for each in listed if isinstance(each, dict) and key in each]
        union = {"anyOf": own or [each.get("additionalProperties") for each in objects]}
        self.types = types_of(union, schema)  # empty where the schema does not say
        self._options = list(alternatives(union, schema))

    def as_json(self, text: str) -> str:
        types, as_string = self.types, json.dumps(text, ensure_ascii=False)
        try:
            found = literals.to_json(text)
            if types and "string" not in types:
                return found
            kind = type_of(json.loads(found if text in ("True", "False", "None") else text))
        except (MalformedError, ValueError):
            return as_string
        fits = not types or kind in types or (kind == "integer" and "number" in types)
        is_word = any(
            text == each.get("const")
            or (isinstance(each.get("enum"), list) and text in each["enum"])
            for each in self._options
        )
        return (
            found
            if fits and kind != "string" and text == text.strip() and not is_word
            else as_string
        )


class CallReader:
    """A call is announced once it names a tool and its arguments begin. If the model leaves the
    syntax, MalformedError says so, and the cursor has what it wrote since the last whole call."""

    def __init__(
        self, syntax: Syntax, tools: Mapping[str, Schema], cursor: Cursor, transcript: Transcript
    ) -> None:
        self._syntax, self._tools = syntax, tools
        self._cursor, self._transcript = cursor, transcript

    def read(self, begun: str, is_bare: bool) -> Reading[None]:
        """`begun` is the part of the syntax that the opener stands for."""
        cursor, syntax = self._cursor, self._syntax
        yield from cursor.spaces()
        is_object = (yield from cursor.peek()) in ("[", "{")
        if syntax.shape == "object" or (syntax.shape == "mistral" and is_object):
            yield from self._objects(is_bare)
        elif syntax.shape == "mistral":
            name = yield from self._name()
            if (yield from cursor.take("[CALL_ID]")):
                yield from cursor.run(_NAME)
            yield from cursor.take("[ARGS]")
            yield from self._json_arguments(name)
        elif syntax.shape == "harmony":
            name = yield from self._name()
            yield from cursor.until((MESSAGE,), len)
            yield from self._json_arguments(name)
        else:
            yield from self._expect((syntax.opening + syntax.before_name).removeprefix(begun))
            name = yield from self._name()
            yield from self._expect(syntax.after_name)
            if syntax.tags:
                yield from self._tagged_arguments(name, syntax.tags)
            else:
                yield from self._json_arguments(name)
            yield from self._skip(*_words(syntax.after_arguments), *_words(syntax.ending))

    def _name(self) -> Reading[str]:
        yield from self._cursor.spaces()
        return self._offered((yield from self._cursor.run(_NAME)))

    def _offered(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._tools:
            raise MalformedError
        return name

    def _expect(self, frame: str) -> Reading[None]:
        for word in _words(frame):
            yield from self._cursor.expect(word)

    def _skip(self, *words: str) -> Reading[None]:
        yield from self._cursor.spaces()
        while (yield from self._cursor.take(*words)):
            yield from self._cursor.spaces()

    def _end_call(self) -> None:
        self._transcript.end_call()
        self._cursor.mark()

    def _json_arguments(self, name: str) -> Reading[None]:
        yield from self._cursor.spaces()
        if (yield from self._cursor.peek()) != "{":
            raise MalformedError
        self._transcript.start_call(name)
        quotes = {quote: quote} if (quote := self._syntax.quote) else {}
        yield from literals.value(self._cursor, self._transcript.arguments, quotes)
        self._end_call()

    def _objects(self, is_bare: bool) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        closers = _words(f"{syntax.after_arguments} {syntax.ending.removeprefix(']')}")
        yield from cursor.take("[")
        while True:
            yield from self._object(is_bare)
            yield from self._skip(*"}],;", *closers)
            if self._transcript.is_full or (yield from cursor.peek()) != "{":
                return
            cursor.mark()

    def _object(self, is_bare: bool) -> Reading[None]:
        cursor = self._cursor
        name, arguments = "", None
        yield from cursor.expect("{")
        while key := (yield from self._key()):
            if key == "name":
                name = self._offered(json.loads((yield from literals.whole_value(cursor))))
            elif key in ("type", "id"):
                yield from literals.whole_value(cursor)
            elif key not in ("arguments", "parameters"):
                raise MalformedError
            elif name and (yield from cursor.peek()) == "{":
                yield from self._json_arguments(name)
                while (yield from self._key()):
                    yield from literals.whole_value(cursor)
                return
            else:
                arguments = yield from literals.whole_value(cursor)
        yield from cursor.expect("}")
        if not name or (is_bare and arguments is None):  # an answer in JSON may have a name too
            raise MalformedError
        if arguments and arguments.startswith('"'):
            arguments = literals.to_json(json.loads(arguments) or "{}")
        if not (arguments := "{}" if arguments in (None, "null") else str(arguments))[0] == "{":
            raise MalformedError
        self._transcript.start_call(name)
        self._transcript.arguments(arguments)
        self._end_call()

    def _key(self) -> Reading[str]:
        """The next of an object's keys, or nothing."""
        yield from self._skip(",")
        if (yield from self._cursor.peek()) not in ('"', "'"):
            return ""
        key = yield from literals.whole_value(self._cursor)
        yield from self._cursor.expect(":")
        yield from self._cursor.spaces()
        return key[1:-1]

    def _tagged_arguments(self, name: str, tags: Tags) -> Reading[None]:
        cursor, write = self._cursor, self._transcript.arguments
        closers = _words(self._syntax.after_arguments)
        key_end, *before_value = _words(tags.after_key)
        yield from cursor.spaces()
        if not (yield from cursor.ahead(tags.before_key, *closers)):
            raise MalformedError
        self._transcript.start_call(name)
        write("{")
        separator = ""
        while (yield from cursor.take(tags.before_key)):
            letters: list[str] = []
            yield from cursor.until((key_end,), letters.append)
            yield from self._expect(" ".join(before_value))
            if tags.after_key.endswith("\n"):
                yield from cursor.take("\n")
            key = "".join(letters).strip()
            write(f'{separator}"{literals.escaped(key)}": ')
            yield from self._tagged_value(tags, BareArgument(self._tools[name], key))
            yield from cursor.spaces()
            separator = ", "
        if not (yield from cursor.take(*closers)):
            raise MalformedError
        write("}")
        self._end_call()

    def _tagged_value(self, tags: Tags, argument: BareArgument) -> Reading[None]:
        """A string is passed on as it comes, once it can be nothing else."""
        write, held, size = self._transcript.arguments, [], 0
        streams = "string" in argument.types and argument.types <= {"string", "null", "boolean"}

        def take(text: str) -> None:
            nonlocal size
            was_held = not streams or size <= _LONGEST_CONSTANT
            size += len(text)
            if not was_held:
                write(literals.escaped(text))
                return
            held.append(text)
            if streams and size > _LONGEST_CONSTANT:
                write('"' + literals.escaped("".join(held)))

        if not (yield from self._cursor.until((tags.after_value, tags.after_value.strip()), take)):
            raise MalformedError
        is_begun = streams and size > _LONGEST_CONSTANT
        write('"' if is_begun else argument.as_json("".join(held)))


def _words(frame: str) -> list[str]:
    return list(filter(None, _WORDS.split(frame)))
