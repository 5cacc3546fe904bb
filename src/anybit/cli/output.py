"""Prints a command's result."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any


def report(arguments: Namespace, result: Any, describe: Callable[[Any], str]) -> None:
    if not arguments.json:
        return print(describe(result))
    # JSON has no NaN or Infinity, so they become strings.
    print(json.dumps(json.loads(json.dumps(asdict(result)), parse_constant=str), indent=2))
