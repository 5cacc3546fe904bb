"""The chat at a terminal, with its line editor and its commands."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from anybit.apps.chat import Chat
from anybit.cli.chat_display import remark, show_reply
from anybit.engine.inputs import PromptTooLongError
from anybit.errors import InputError

_QUOTES = '"""'
_COMMAND = re.compile(r"/[A-Za-z?]*")  # so "/usr/bin holds what?" is a message
_HELP = f"""\
/clear     forget the chat so far
/bye       leave, as Ctrl-D does
/help      show this

Enter      send
Alt-Enter  start a new line; or put several lines between {_QUOTES} and {_QUOTES}
Up, Down   recall earlier messages; Ctrl-R searches them
Ctrl-C     stop an answer"""


def converse(chat: Chat, images: Sequence[Any], verbose: bool) -> None:
    """The images go with the first message, and again with the first after /clear."""
    editor, unsent = _editor(), images
    remark("/help lists the commands and keys, and /bye leaves.")
    while (typed := _read(editor)) is not None:
        command = typed.lower() if _COMMAND.fullmatch(typed) else None
        if command in ("/bye", "/exit", "/quit"):
            return
        if command == "/clear":
            chat.clear()
            unsent = images
            remark("The chat starts afresh.")
        elif command in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        elif command:
            remark(f"There is no command {typed[:40]}. See /help.")
        elif message := _unquoted(typed):
            before = chat.messages
            _answer(chat, message, unsent, verbose)
            unsent = unsent if chat.messages is before else ()


def _answer(chat: Chat, message: str, images: Sequence[Any], verbose: bool) -> None:
    try:
        show_reply(chat, message, images, verbose)
    except KeyboardInterrupt:
        print(flush=True)
    except InputError as error:
        is_full = isinstance(error, PromptTooLongError) and len(chat.messages) > 1
        print(f"{error}{' Or start afresh with /clear.' * is_full}", file=sys.stderr)


def _read(editor: PromptSession[str]) -> str | None:
    """None at the end of input."""
    print(file=sys.stderr)
    try:
        return editor.prompt().rstrip().lstrip("\n")
    except KeyboardInterrupt:
        if not editor.default_buffer.text:
            remark("Ctrl-D or /bye leaves.")
        return ""
    except EOFError:
        return None


def _unquoted(typed: str) -> str:
    if typed.startswith(_QUOTES) and typed[len(_QUOTES) :].endswith(_QUOTES):
        return typed[len(_QUOTES) : -len(_QUOTES)].rstrip().lstrip("\n")
    return typed


def _editor() -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def enter(event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        # Lines that arrive together were pasted, by a terminal that does not mark a paste.
        waiting = (each.key for each in event.key_processor.input_queue)
        is_pasted = any(each != Keys.CPRResponse for each in waiting)
        is_open = text.startswith(_QUOTES) and text.count(_QUOTES) == 1
        if is_open or (is_pasted and not _COMMAND.fullmatch(text)):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    return PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=lambda width, line, wraps: "" if wraps else ". ",
        key_bindings=keys,
        history=_history(),
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not end the chat
            super().store_string(string)


def _history() -> History:
    """Not in the cache, which people share and copy into images."""
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    if name := os.environ.get("ANYBIT_HISTORY", os.path.join(home, "anybit", "history")):
        with suppress(OSError):
            (path := Path(os.path.expanduser(name))).parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            return _History(path)
    return InMemoryHistory()
