"""Prints a reply as it is written: the answer to stdout, and its reasoning to stderr."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from anybit.engine.replies.events import Event, Reasoning, Text

if TYPE_CHECKING:
    from anybit.apps.chat import Chat, Outcome

# With these, a model's text could retitle the window, set the clipboard or hide what was printed.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_reply(chat: "Chat", message: str, images: Sequence[Any], verbose: bool) -> None:
    is_reasoning = False

    def show(event: Event) -> None:
        nonlocal is_reasoning
        if isinstance(event, Reasoning):
            _write(sys.stderr, event.text, dim=True)
        elif isinstance(event, Text):
            _write(sys.stderr, "\n\n" if is_reasoning else "")
            _write(sys.stdout, event.text)
        is_reasoning = isinstance(event, Reasoning)

    outcome = chat.reply(message, show, images)
    _write(sys.stderr, "\n" if is_reasoning else "")
    _write(sys.stdout, "\n")
    if not outcome.is_whole:
        remark("[cut off at the limit on tokens]")
    if verbose:
        remark(_rates(outcome))


def remark(line: str) -> None:
    _write(sys.stderr, line, dim=True)
    _write(sys.stderr, "\n")


def _rates(outcome: "Outcome") -> str:
    def part(name: str, count: str, timed: int, seconds: float) -> str:
        return f"{name}: {count}" + (f", {timed / seconds:,.1f} a second" if timed > 0 else "")

    total, cached, written = outcome.prompt_tokens, outcome.cached_tokens, outcome.answer_tokens
    count = f"{total:,} tokens" + (f" ({cached:,} reused)" if cached else "")
    prompt = part("prompt", count, total - cached, outcome.prompt_seconds)
    answer = part("answer", f"{written:,} tokens", written - 1, outcome.answer_seconds)
    return f"[{prompt}; {answer}]"


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    """Each piece ends its own dimming, so that no interruption leaves the terminal dim."""
    if not text:
        return
    if stream.isatty():
        text = _CONTROLS.sub("", text)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[2m{text}\x1b[22m"
    print(text, end="", file=stream, flush=True)
