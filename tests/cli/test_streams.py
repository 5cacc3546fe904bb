import contextlib
import io
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from anybit.apps.chat import Chat
from anybit.cli import main, streams
from anybit.cli.commands import run
from anybit.engine.replies.events import Text


@pytest.fixture
def ask(quantized_llama, monkeypatch, capsys):
    """Runs `run` on that stdin. Returns the messages that the model got, and stderr."""

    def ask(stdin, prompt="Why?"):
        messages = []
        monkeypatch.setattr(run, "show_reply", lambda chat, text, *_: messages.append(text))
        monkeypatch.setattr(sys, "stdin", stdin)
        with stdin:
            assert main(["run", str(quantized_llama), prompt]) == (not messages)
        return messages, capsys.readouterr().err

    return ask


def pipe(data=b""):
    reading, writing = os.pipe()
    os.write(writing, data)
    return open(reading), open(writing, "wb", buffering=0)


def piped(data):
    reader, writer = pipe(data)
    writer.close()
    return reader


@pytest.mark.parametrize(
    ("data", "prompt", "message"),
    [
        ("\ufeff  Grüße\r\n\r\ntwo\r\n", "Why?", "  Grüße\n\ntwo\n\nWhy?"),
        ("one\n\ntwo\n", "-", "one\n\ntwo"),
        ("\n", "Why?", "Why?"),
    ],
)
def test_piped_text_joins_the_prompt(ask, data, prompt, message):
    assert ask(piped(data.encode()), prompt)[0] == [message]
    assert ask(io.StringIO(data), prompt)[0] == [message]


def test_a_file_joins_too_unless_a_loop_is_reading_it(ask, tmp_path):
    (path := tmp_path / "lines").write_text("one\ntwo\n")
    assert ask(path.open())[0] == ["one\ntwo\n\nWhy?"]
    (file := path.open()).seek(4)
    assert ask(file)[0] == ["Why?"]


def test_stdin_that_cannot_be_a_prompt_is_named(ask, monkeypatch):
    assert "not UTF-8 text, at byte 3" in ask(piped(b"caf\xe9!"))[1]
    assert "prompt is empty" in ask(piped(b""), "-")[1]
    monkeypatch.setattr(streams, "MAX_PIPED_BYTES", 4)
    assert "over the limit" in ask(piped(b"too long"))[1]


def test_a_silent_pipe_is_passed_over_with_a_warning(ask, monkeypatch):
    monkeypatch.setattr(streams, "PATIENCE_SECONDS", 0.01)
    reader, writer = pipe()
    with writer:
        messages, err = ask(reader)
    assert messages == ["Why?"] and "sent nothing" in err


@pytest.mark.parametrize(("prompt", "first"), [("-", b""), ("Why?", b"early ")])
def test_a_slow_writer_is_waited_for(ask, monkeypatch, prompt, first):
    reader, writer = pipe(first)
    join = threading.Thread.join

    def write_once_it_waits_for_good(self, timeout=None):
        if timeout is None and not writer.closed:
            with writer:
                writer.write(b"late")
        join(self, timeout and 0)

    monkeypatch.setattr(streams._Reader, "join", write_once_it_waits_for_good)
    assert ask(reader, prompt)[0][0].startswith(f"{first.decode()}late")


def test_what_an_encoding_lacks_is_escaped(quantized_llama, monkeypatch):
    monkeypatch.setattr(Chat, "reply", lambda self, text, show, _: show(Text("é → 天")) or Mock())
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as out:
        assert main(["run", str(quantized_llama), "Hi"]) == 0
    assert out.buffer.getvalue().rstrip() == b"\xe9 \\u2192 \\u5929"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("words", [["run", "Hi"], ["inspect"], ["inspect", "--json"]])
def test_a_stdout_that_is_full_closed_or_unread_ends_cleanly(quantized_llama, capsys, words):
    words = [words[0], str(quantized_llama), *words[1:]]
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(words) == 1
    assert capsys.readouterr().err.endswith("Cannot write to stdout: No space left on device.\n")
    reader, writer = pipe()
    reader.close()
    with io.TextIOWrapper(writer) as unread, contextlib.redirect_stdout(unread):
        assert main(words) == 1
    assert "error" not in capsys.readouterr().err
    with contextlib.redirect_stdout(None), open("/dev/full", "w", 1) as full:
        with contextlib.redirect_stderr(full):
            assert main(words) == 0
        sys.stdout.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [(">/dev/full", 1), (">&- <&-", 0)])
def test_python_has_nothing_left_to_report_at_exit(redirection, status):
    command = ["sh", "-c", f'"$0" -m anybit --help {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (status, status)
