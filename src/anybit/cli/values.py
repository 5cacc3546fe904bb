"""Reads the values of flags, for argparse."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} up, not {text!r}"
            )
        return int(text)

    return parse


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, not {text!r}")


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text!r}")
    return int(text)


def temperature(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if value != 0 and not 1e-4 <= value <= 100:
        raise argparse.ArgumentTypeError(f"must be 0, or from 0.0001 to 100, not {text!r}")
    return value


def group_size(text: str) -> int | None:
    if text.lower() not in ("32", "64", "128", "row"):
        raise argparse.ArgumentTypeError(f"must be 32, 64, 128 or row, not {text!r}")
    return int(text) if text.isdecimal() else None


def shape(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) != 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"must be like 8192x2048, not {text!r}")
    return int(sides[0]), int(sides[1])


def named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"must be like poet=./poet-lora, not {text!r}")
    return name, folder


def override(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"must be like '*.down_proj=int6', not {text!r}")
    return pattern, name
