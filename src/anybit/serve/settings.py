"""How the server listens, and its limits. Importing this needs no extra."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field

from anybit.errors import InputError
from anybit.store.hub import split_revision

MAX_BODY_BYTES = 2**22
MAX_CHOICES = 64  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**19  # in one answer, where each takes hundreds of bytes
MAX_TOOLS = 128
MAX_BIASES = 1024  # each costs time in every step, which other requests share
PATIENCE_SECONDS = 30  # with a client that stops sending its request, or stops reading

TOOL_FORMATS = ("hermes", "llama3", "mistral")


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)  # by default, $ANYBIT_API_KEY
    max_queue: int = 256  # completions, waiting or running
    drain_seconds: int = 60
    tool_format: str | None = None  # by default, from the chat template

    def __post_init__(self) -> None:
        key = os.environ.get("ANYBIT_API_KEY") if self.api_key is None else self.api_key
        if key is not None and not (key.strip() and key.isascii()):
            raise InputError("The API key is empty, or not ASCII. Give another, or none.")
        object.__setattr__(self, "api_key", key and key.strip())

    def check_adapters(self, names: Collection[str]) -> None:
        if self.name in names:
            raise InputError(f"An adapter has the model's own name, {self.name!r}. Rename it.")


def public_name(model: str) -> str:
    """A Hub name, less its revision. Of a path only the end: the rest tells of this machine."""
    path = os.path.abspath(os.path.expanduser(model))
    return os.path.basename(path) if os.path.exists(path) else split_revision(model)[0]
