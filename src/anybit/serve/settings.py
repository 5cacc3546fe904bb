"""How the server listens, and its limits. Importing this needs no extra."""

from dataclasses import dataclass, field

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
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256  # completions, waiting or running
    drain_seconds: int = 60
    tool_format: str | None = None  # by default, from the chat template
