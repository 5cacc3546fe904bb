"""The standard streams, in whatever state a shell or another program leaves them."""

import io
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from typing import Any, TextIO

from anybit.checkpoint.text import without_bom
from anybit.errors import AnybitError, InputError

MAX_PIPED_BYTES = 2**24
# A pipe that nobody writes to looks just like one whose writer is slow.
PATIENCE_SECONDS = 3


class _Guarded:
    """After one failed write, the rest go nowhere, or Python's own flush at exit would fail too."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream, self._on_failure = stream, on_failure
        if isinstance(stream, io.TextIOWrapper) and (
            stream.errors == "strict" or stream.encoding.lower() != "utf-8"
        ):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._on_failure(error)


class ReaderLeft(BaseException):
    """As in `anybit inspect MODEL | head`. Like SIGPIPE, it ends the command without a word."""


def _fail(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise ReaderLeft from error
    raise AnybitError(f"Cannot write to stdout: {error.strerror or error}.") from error


@contextmanager
def guarded_output() -> Iterator[None]:
    """What an encoding lacks is escaped. A stdout that fails ends the command with a message; a
    stderr that fails does not end it. A stream that was closed at the start stands for /dev/null.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # this takes its number, which a model's file must not get
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    out: Any = _Guarded(sys.stdout, _fail)
    err: Any = _Guarded(sys.stderr, lambda error: None)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def read_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")  # refused later, by name
    return map(without_bom, iter(sys.stdin.readline, ""))


def read_all() -> str:
    return _Reader().text()


def read_piped() -> str:
    """What was piped or redirected into this command, if anything was."""
    if sys.stdin.isatty() or _is_partly_read():
        return ""
    reader = _Reader()
    if not reader.has_begun.wait(PATIENCE_SECONDS):
        warnings.warn(
            f"stdin is open but sent nothing for {PATIENCE_SECONDS} s, so the prompt goes without "
            "it. To wait for it, give - as the prompt. To skip the wait, add </dev/null.",
            stacklevel=2,
        )
        return ""
    reader.join(PATIENCE_SECONDS)
    if reader.is_alive():
        print("Waiting for the rest of stdin.", file=sys.stderr)
    return reader.text()


def _is_partly_read() -> bool:
    """Then the file is another reader's, as in `while read line; do ...; done <file`."""
    with suppress(OSError):
        descriptor = sys.stdin.fileno()
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and os.lseek(descriptor, 0, 1) > 0
    return False


def _stdin_reader() -> Callable[[], bytes]:
    """It reads below Python's buffer, whose lock a waiting thread would still hold at exit."""
    try:
        return partial(os.read, sys.stdin.fileno(), 2**16)
    except io.UnsupportedOperation:  # a program that calls `main` has put text in its place
        return lambda: sys.stdin.read().encode(errors="surrogateescape")


class _Reader(threading.Thread):
    """A thread, since Windows cannot poll a pipe."""

    def __init__(self) -> None:
        super().__init__(name="anybit-stdin", daemon=True)
        self.has_begun = threading.Event()
        self._data = bytearray()
        self._error: OSError | None = None
        self.start()

    def run(self) -> None:
        try:
            read = _stdin_reader()
            while len(self._data) <= MAX_PIPED_BYTES and (more := read()):
                self._data += more
                self.has_begun.set()
        except OSError as error:
            # With nothing read, it is no input: nohup leaves stdin open for writing only.
            self._error = error if self._data else None
        finally:
            self.has_begun.set()

    def text(self) -> str:
        self.join()
        if self._error:
            raise InputError(f"Cannot read stdin: {self._error.strerror}.")
        if len(self._data) > MAX_PIPED_BYTES:
            raise InputError(
                f"stdin is over the limit of {MAX_PIPED_BYTES >> 20} MiB. Pipe a part of it, or "
                "add </dev/null."
            )
        try:
            return without_bom(io.TextIOWrapper(io.BytesIO(self._data), "utf-8").read()).strip("\n")
        except UnicodeDecodeError as error:
            raise InputError(
                f"stdin is not UTF-8 text, at byte {error.start:,}. Convert it, as with iconv."
            ) from error
