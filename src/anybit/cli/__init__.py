"""The `anybit` command. It parses and prints; the library does the work."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from anybit.cli.arguments import parse_arguments
from anybit.errors import AnybitError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _unwind)
    try:
        if arguments.command == "doctor":
            from anybit.cli import doctor

            return doctor.execute(arguments.json)
        from anybit.cli import commands  # after parsing, so that --help needs no torch

        gc.freeze()  # or each full collection walks all of torch, for a tenth of a second
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            commands.execute(arguments)
        sys.stdout.flush()
    except AnybitError as error:
        print(f"anybit: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nanybit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `anybit inspect MODEL | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        gc.unfreeze()
    return 0


def _unwind(number: int, frame: object) -> None:
    """Exits by an exception, so that unfinished output is removed on the way."""
    sys.exit(128 + number)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"anybit: warning: {message}", file=sys.stderr)
