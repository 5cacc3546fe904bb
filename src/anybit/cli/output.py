"""Prints a command's result."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from anybit.store.notes import is_news


def report(arguments: Namespace, result: Any, describe: Callable[[Any], str]) -> None:
    if not arguments.json:
        return print(describe(result))
    # JSON has no NaN or Infinity, so they become strings.
    print(
        json.dumps(
            json.loads(json.dumps(asdict(result), default=str), parse_constant=str), indent=2
        )
    )


def tell_device(reason: str, verbose: bool) -> None:
    """Only if it differs from what the last run used, as when a GPU has come or gone."""
    if is_news("device", reason) or verbose:
        print(reason, file=sys.stderr)


def byte_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
