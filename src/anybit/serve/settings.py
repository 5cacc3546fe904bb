"""How the server listens, and its limits. Importing this needs no extra."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from anybit.errors import InputError

MAX_BODY_BYTES = 2**22
MAX_IMAGE_BODY_BYTES = 2**25  # where the rest is images
MAX_HELD_BYTES = 2**28  # of all the bodies that are arriving or being prepared
MAX_MESSAGES = 8192
MAX_CHAT_VALUES = 2**17  # texts, numbers, lists and objects in the messages and template variables
MAX_TOOL_VALUES = 2**18
MAX_CHOICES = 64  # prompts times n
MAX_TEXTS = 2048  # to embed or rank
MAX_TOKENIZED_CHARACTERS = 2**20
MAX_COUNTED_TOKENS = 2**18  # of a chat that is past the context
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**19  # in one answer, where each takes hundreds of bytes
MAX_BIASES = 1024  # each costs time in every step, which other requests share
PATIENCE_SECONDS = 30  # with a client that stops sending its request, or stops reading

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9_.*-]+)(:([0-9]+|\*))?")


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)  # by default, $ANYBIT_API_KEY
    origins: Sequence[str] = ()  # of the web pages that may call it, beside this machine's
    max_queue: int = 256  # completions, waiting or running
    drain_seconds: int = 60
    tool_format: str | None = None  # by default, from the chat template
    chat_template: str | None = field(default=None, repr=False)  # in place of the models' own

    def __post_init__(self) -> None:
        key = os.environ.get("ANYBIT_API_KEY") if self.api_key is None else self.api_key
        if key is not None and not (key.strip() and key.isascii()):
            raise InputError("The API key is empty, or not ASCII. Give another, or none.")
        object.__setattr__(self, "api_key", key and key.strip())
        typed = (each for several in self.origins for each in several.split(","))
        object.__setattr__(self, "origins", tuple(map(_origin, typed)))
        if self.chat_template is not None:
            _check_template(self.chat_template)


def _check_template(source: str) -> None:
    from jinja2 import TemplateSyntaxError

    from anybit.engine.text.template import ChatTemplate

    if "messages" not in source:
        raise InputError("--chat-template must be a file of Jinja that shows `messages`.")
    try:
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hello"}], {}, cue=True)
    except InputError as error:  # a sound one may refuse this chat
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise InputError(
                f"--chat-template must be a file of Jinja. Line {cause.lineno}: {cause.message}"
            ) from error


def _origin(typed: str) -> str:
    """As a browser would send it."""
    origin = typed.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise InputError(
            f"{typed[:100]!r} is no origin. Give a scheme and a host with no path, as in "
            "https://chat.example.com."
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.split(":")[0], ""))
