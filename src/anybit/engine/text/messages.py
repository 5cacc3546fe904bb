"""Brings messages and tools, in the shapes of the usual APIs and data sets, into one shape.

It is the one that Transformers' chat templates read:

    {"role": "system" | "user" | "assistant" | "tool",
     "content": a text, or a list of {"type": "text", "text": ...} and {"type": "image", ...},
     "reasoning_content": ..., "tool_call_id": ...,
     "tool_calls": [{"type": "function", "function": {"name": ..., "arguments": {...}}}]}
"""

import dataclasses
import difflib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anybit.errors import InputError, first_line, suggestion

Message = dict[str, Any]

_MAX_DEPTH = 128
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
    "function_response": "tool",
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_KEYS = ("role", "content", "tool_calls", "function_call", "weight", *REASONING_KEYS)
_BOOKKEEPING = ("id", "name", "tool_call_id", "refusal", "type", "cache_control")
_FUNCTION_KEYS = ("name", "description", "parameters")


def _no_role(role: str) -> bool:
    return False


def normalize_messages(
    messages: Any, is_own_role: Callable[[str], bool] = _no_role, keeps_images: bool = False
) -> list[Message]:
    """Raises InputError for whatever a text model cannot be shown. Other keys pass through.

    `is_own_role` admits a template's further roles, and `keeps_images` the parts that
    `take_images` leaves.
    """
    if not isinstance(messages, list | tuple):
        raise InputError(f"A chat is a list of messages, not {type(messages).__name__}.")
    normalized = []
    for number, message in enumerate(messages, 1):
        try:
            normalized += _messages(plain_data(message), is_own_role, keeps_images)
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from error
    return normalized


def message_text(message: Mapping[str, Any]) -> str:
    """A normalized message's content, with a line break between its parts."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(each["text"] for each in content)


def with_mended_arguments(message: Any) -> Any:
    """A model may have written arguments that are no JSON object, and the chat must still go on."""

    def mended(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": mended(call["function"])}
        try:
            arguments = _call({**call, "name": ""})["function"]["arguments"]
            json.dumps(arguments, ensure_ascii=False).encode()  # an escape may be half a character
            is_object = isinstance(arguments, dict)
        except (InputError, UnicodeEncodeError):
            is_object = False
        return call if is_object else {**call, "arguments": {"malformed": call.get("arguments")}}

    if not isinstance(message, Mapping):
        return message
    if isinstance(calls := message.get("tool_calls"), list):
        message = {**message, "tool_calls": list(map(mended, calls))}
    if call := message.get("function_call"):
        message = {**message, "function_call": mended(call)}
    return message


def check_keys(chat: Sequence[Message], template: str) -> None:
    """For training. A key that the template never names is a slip, or else a data set's note."""
    for number, message in enumerate(chat, 1):
        for key in map(str, message.keys() - {*_KEYS, *_BOOKKEEPING}):
            if (value := message.get(key)) in (None, "", [], {}) or (
                key == "is_error" and not value
            ):
                continue
            if nearest := difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.8):
                raise InputError(
                    f"Message {number} has a key {key!r}. Did you mean {nearest[0]!r}?"
                )
            if key not in template:
                warnings.warn(
                    f"The messages' {key[:40]!r} is not learned: the chat template lacks it.",
                    stacklevel=1,
                )


def tool_schemas(tools: Any) -> list[dict[str, Any]] | None:
    """Dicts stay as they are, and Python functions become dicts."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list, not {type(tools).__name__}.")
    schemas = [_described(each) if callable(each) else plain_data(each) for each in tools]
    if not all(isinstance(each, dict) for each in schemas):
        raise InputError("Each tool must be a JSON schema or a Python function.")
    return schemas


def normalize_tools(tools: Any) -> list[dict[str, Any]] | None:
    """In OpenAI's shape and order of keys, from that, a bare function's or Anthropic's."""
    if isinstance(tools, str):
        tools = _parsed(tools, "The tools") if tools.strip() else None
    normalized = []
    for number, tool in enumerate(
        tool_schemas([tools] if isinstance(tools, dict) else tools) or ()
    ):
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"Tool {number + 1} has no name. Give it one.")
        function = {key: value for key, value in function.items() if value is not None}
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        for key in ("type", "strict", "cache_control"):  # these speak to an API, not to the model
            function.pop(key, None)
        known = {key: function[key] for key in _FUNCTION_KEYS if key in function}
        normalized.append({"type": "function", "function": known | function})
    return normalized or None


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy in JSON's types, so that a template can call no method of the caller's objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > _MAX_DEPTH:
        raise InputError(f"The messages or tools are nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(each, depth + 1) for each in value]
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data(dataclasses.asdict(value), depth + 1)
    for method in ("model_dump", "tolist"):  # pydantic's and NumPy's
        if hasattr(value, method):
            return plain_data(getattr(value, method)(), depth + 1)
    return f"<{type(value).__name__}>"


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # of several types of its own
        raise InputError(f"A function cannot be a tool: {first_line(error)}") from error


def _messages(given: Any, is_own_role: Callable[[str], bool], keeps_images: bool) -> list[Message]:
    """Several where Anthropic's shape has tools' results inside a user's message."""
    if not isinstance(given, dict):
        raise InputError("It must be a dict with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    role, content = _take(message, "role", "from"), _take(message, "content", "value", "text")
    if not isinstance(role, str):
        raise InputError("It must be a dict with a role and a content.")
    for key in filter(message.get, _MEDIA):
        raise InputError(f"It holds {key!r}, and only its content is read. Move or drop that.")
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if not isinstance(message.get(key, ""), str):
            raise InputError(f"Its {key} must be a text.")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"Its weight must be 0 or 1, not {message['weight']!r:.40}.")
    calls = _listed(message.pop("tool_calls", [])) + _listed(message.pop("function_call", []))
    if role.strip().lower() in _CALLING_ROLES:
        role, content, calls = "assistant", "", calls + _listed(content)
    role = _role(role, is_own_role)
    if content is None:
        if role != "assistant" and not message.keys() & {"tools", "tool_call_id"}:
            raise InputError("It has no content.")
        content = message.get("refusal", "")
    if role == "tool" and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    results: list[Message] = []
    if isinstance(content, list):
        content = _content_parts(content, message, calls, results, keeps_images)
    elif not isinstance(content, str):
        raise InputError(f"Its content must be a text or a list of parts, not {content!r:.40}.")
    if calls and role != "assistant":
        raise InputError(f"Only the assistant calls tools, and its role is {role!r}.")
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    # Templates read reasoning under either name.
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message |= {"reasoning_content": reasoning[0], "thinking": reasoning[0]}
    if results and not content:
        return results
    return [*results, {"role": role, "content": content or "", **message}]


def _take(message: Message, *names: str) -> Any:
    return next((message.pop(name) for name in names if name in message), None)


def _role(role: str, is_own_role: Callable[[str], bool]) -> str:
    if known := _ROLES.get(role.strip().lower()):
        return known
    if is_own_role(role):
        return role
    hint = suggestion(role[:40].lower(), ("system", "user", "assistant", "tool"))
    raise InputError(
        f"There is no role {role[:40]!r}.{hint or ' Use system, user, assistant or tool.'}"
    )


def _is_text_or_parts(content: Any) -> bool:
    """As opposed to a tool's result that is JSON data."""
    if not isinstance(content, list):
        return isinstance(content, str)
    kinds = (*_TEXT_PARTS, *_MEDIA, "image_url", "input_image", "document", "tool_result")
    return any(isinstance(each, dict) and each.get("type") in kinds for each in content)


def _content_parts(
    parts: Sequence[Any],
    message: Message,
    calls: list[Any],
    results: list[Message],
    keeps_images: bool,
) -> list[dict[str, Any]]:
    """The texts and images. It moves the other parts to where they belong."""
    kept = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise InputError(f"A part of its content must be a dict, not {part!r:.40}.")
        kind = str(part.get("type") or next(iter(part), "text"))
        if kind in _TEXT_PARTS:
            kept.append({"type": "text", "text": _text_of(part, _TEXT_PARTS[kind])})
        elif kind == "image" and keeps_images and "number" in part:
            kept.append(part)
        elif kind == "thinking":
            earlier = message.get("reasoning_content")
            thought = _text_of(part, "thinking")
            message["reasoning_content"] = f"{earlier}\n{thought}" if earlier else thought
        elif kind == "tool_use":
            calls.append({**part, "arguments": part.get("input")})
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or ""}
            result |= {"tool_call_id": part.get("tool_use_id"), "is_error": part.get("is_error")}
            results += _messages(result, _no_role, keeps_images)
        else:
            known = "text and images are" if keeps_images else "text is"
            raise InputError(f"It holds {kind[:40]!r}, and only {known} supported. Leave that out.")
    return kept


def _text_of(part: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := part.get(key), str):
        raise InputError(f"A part of its content lacks its {key}.")
    return text


def _listed(calls: Any) -> list[Any]:
    if isinstance(calls, str):
        calls = _parsed(calls, "Its calls") if calls.strip() else []
    return list(calls) if isinstance(calls, list) else [calls]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise InputError("A call to a tool needs the function's name.")
    arguments = function.get("arguments", function.get("parameters"))
    # OpenAI's API has them as JSON text, which a template would encode a second time.
    while isinstance(arguments, str):
        arguments = _parsed(arguments.strip() or "{}", f"The arguments of a call to {name[:64]}")
    identity = {} if call.get("id") is None else {"id": str(call["id"])}
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return identity | {"type": "function", "function": function}


def _parsed(text: str, what: str) -> Any:
    try:
        return plain_data(json.loads(text, strict=False))  # models put raw line breaks in strings
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} are not valid JSON: {first_line(error)}") from error
