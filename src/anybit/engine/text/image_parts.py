"""Takes the images out of a chat, in the shapes of the usual APIs, and leaves numbered parts."""

from collections.abc import Mapping
from typing import Any

from anybit.errors import InputError

_TYPES = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "source")


def take_images(messages: Any) -> tuple[Any, list[Any]]:
    """Each image becomes {"type": "image", "number": its index in the list of what was given}.

    Whatever is not a chat passes through, for `normalize_messages` to refuse.
    """
    if not isinstance(messages, list | tuple):
        return messages, []
    sources: list[Any] = []
    taken = []
    for number, message in enumerate(messages, 1):
        try:
            taken.append(_without_images(message, sources))
        except InputError as error:
            raise InputError(f"Message {number}: {error}") from error
    return taken, sources


def image_numbers(message: Mapping[str, Any]) -> list[int]:
    """Of a normalized message."""
    parts = [] if isinstance(content := message["content"], str) else content
    return [each["number"] for each in parts if each["type"] == "image"]


def _without_images(holder: Any, sources: list[Any], is_message: bool = True) -> Any:
    """Of a message, or of a tool's result inside one."""
    if not isinstance(holder, Mapping) or not isinstance(holder.get("content"), list | tuple):
        return holder
    parts = []
    for part in holder["content"]:
        kind = part.get("type") or next(iter(part), None) if isinstance(part, Mapping) else None
        if kind in _TYPES:
            sources.append(_source(part))
            part = {"type": "image", "number": len(sources) - 1}
        elif kind == "tool_result" and is_message:
            part = _without_images(part, sources, is_message=False)
        parts.append(part)
    return {**holder, "content": parts}


def _source(part: Mapping[str, Any]) -> Any:
    source: Any = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
    encoded = part.get("base64")
    if isinstance(source, Mapping):  # OpenAI's image_url and Anthropic's source
        source, encoded = source.get("url"), source.get("data")
    if source is None and isinstance(encoded, str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    if source is None:
        raise InputError("One of its image parts holds no image. Put it under the key 'image'.")
    return source
