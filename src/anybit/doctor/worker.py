"""Runs checks in another process, since a driver or a kernel may crash or hang instead of raise."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from anybit.errors import AnybitError

MARK = "anybit-check:"  # vendors' libraries print too
_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from anybit.doctor.checks import serve; serve()"


class CheckError(AnybitError):
    """A check raised, crashed or hung."""


class Worker:
    """One process serves all checks, so that torch is imported once. A dead one is replaced."""

    def __init__(self, patience: float = 300) -> None:
        self._patience = patience
        self._environment = dict(os.environ)
        self._process: subprocess.Popen[str] | None = None

    def ask(self, check: str, *arguments: object) -> Any:
        """Calls a function of `checks`."""
        process = self._process = self._process or _start(self._environment)
        assert process.stdin and process.stdout
        timer = threading.Timer(self._patience, process.kill)
        timer.start()
        last = ""
        try:
            with contextlib.suppress(OSError):  # it is dead, and its output may say why
                print(json.dumps([check, *arguments]), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(MARK):
                    result, error = json.loads(line.removeprefix(MARK))
                    if error:
                        raise CheckError(error)
                    return result
                last = line.strip() or last
            status = process.wait()
            timer.join(0.1)
            cause = _ending(status)
            if not timer.is_alive():
                cause = f"it gave no answer in {self._patience:g} s"
        finally:
            timer.cancel()
        self.close()
        raise CheckError(f"{cause}, after printing {last[:200]!r}" if last else cause)

    def unset(self, variable: str) -> None:
        """So that a mistaken variable is one problem, and not the cause of every later one."""
        self._environment.pop(variable, None)
        self.close()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


def _start(environment: dict[str, str]) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-c", _SERVE, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=environment,
    )


def _ending(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"the process died of {signal.Signals(-status).name}"
    return f"the process ended with status {status}"
