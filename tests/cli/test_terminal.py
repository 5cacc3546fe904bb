"""The chat, typed into a real pseudo-terminal."""

import json
import os
import select
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")

# The real command, but the model's words are scripted, and each chat that it is given is logged.
PROGRAM = r"""
import fcntl, itertools, json, sys, termios, time
from anybit.apps.chat import Chat
from anybit.cli import main
from anybit.engine.decoding.sampler import Sampler

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
turn = Chat._turn

def scripted(self, messages):
    with open(sys.argv[2], "a") as log:
        print(json.dumps([each["content"] for each in messages]), file=log)
    encode = self._engine.tokenizer.encode
    if messages[-1]["content"] == "go on":
        script = (time.sleep(0.2) or each for each in itertools.cycle(encode("z")))
    else:
        script = iter([*encode("<think>%</think>Done\x1b]0;title\x07#"), 0])
    Sampler.choose = lambda *_: next(script)
    return turn(self, messages)

Chat._turn = scripted
sys.exit(main(["run", sys.argv[1], "--system", "S"]))
"""
EDITING, EDITED = "\x1b[?2004h", "\x1b[?2004l"  # the editor has the terminal mark pastes
UP, LEFT, HOME = "\x1b[A", "\x1b[D", "\x01"


class Terminal:
    def __init__(self, model, folder):
        self._log, self._unread = folder / "log", ""
        self._screen, inner = pty.openpty()
        own = {"TERM": "xterm", "NO_COLOR": "", "XDG_STATE_HOME": str(folder)}
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, model, self._log],
            stdin=inner, stdout=inner, stderr=inner, env=os.environ | own, start_new_session=True,
        )  # fmt: skip
        os.close(inner)

    def type(self, keys, until=EDITING):
        """Returns what was printed up to there."""
        os.write(self._screen, keys.encode())
        while until not in self._unread:
            assert select.select([self._screen], [], [], 120)[0], self._unread
            printed = os.read(self._screen, 2**16).decode(errors="replace")
            if "\x1b[6n" in printed:  # where is the cursor?
                os.write(self._screen, b"\x1b[1;1R")
            self._unread += printed
        printed, _, self._unread = self._unread.partition(until)
        return printed

    def send(self, keys):
        """Returns the chat that the model got."""
        self.type(keys, until="#")
        self.type("")
        return json.loads(self._log.read_text().splitlines()[-1])

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture
def open_terminal(quantized_llama, tmp_path, request):
    template = quantized_llama / "chat_template.jinja"
    template.write_text("{# <think></think> #}{{ messages[-1].content }}")

    def start():
        request.addfinalizer((terminal := Terminal(quantized_llama, tmp_path)).close)
        assert "/help" in terminal.type("")
        return terminal

    return start


def test_a_chat_at_a_terminal(open_terminal, tmp_path):
    terminal = open_terminal()
    shown = terminal.type("one\r")
    assert "\x1b[2m%\x1b[22m\r\n\r\nDone]0;title#" in shown  # dim, then with no escape of its own
    for keys, message in {
        f"tw!{LEFT}o{HOME}é \r": "é two!",
        f"{UP}{UP} more\r": "one more",
        "\x1b[200~def f():\r    pass\r\x1b[201~why?\r": "def f():\n    pass\nwhy?",
        "unmarked\rpaste\r": "unmarked\npaste",
        "a\x1b\rb\r": "a\nb",
        "/usr/bin holds what?\r": "/usr/bin holds what?",
    }.items():
        chat = terminal.send(keys)
        assert chat[:2] == ["S", "one"] and chat[-1] == message
    terminal.type('"""first\r', until=".")
    assert terminal.send('second"""\r')[-1] == "first\nsecond"

    assert "/clear" in terminal.type("/help\r") and "no command /nope" in terminal.type("/nope\r")
    assert "start afresh with /clear" in terminal.type("x" * 600 + "\r")
    terminal.type("/clear\r")
    terminal.type("unwanted\x03")
    terminal.type("go on\r", until="z")
    terminal.type("\x03")
    system, asked, begun, last = terminal.send("last\r")
    assert (system, asked, set(begun), last) == ("S", "go on", {"z"}, "last")
    terminal.type("/bye\r", until=EDITED)
    assert terminal.process.wait(120) == 0
    assert (tmp_path / "anybit/history").stat().st_mode & 0o077 == 0

    terminal = open_terminal()
    terminal.type("\x12two\r", until="two!")  # Ctrl-R, which Enter ends
    assert terminal.send("\r") == ["S", "é two!"]
    terminal.type("\x04", until=EDITED)
    assert terminal.process.wait(120) == 0
