"""The command line's grammar."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from anybit.cli import options
from anybit.cli.commands import COMMANDS


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    # Python 3.11's argparse gives up on an optional positional at the first flag.
    words = extra[1:] if extra[:1] == ["--"] else extra
    if (
        getattr(arguments, "prompt", "") is None
        and len(words) == 1
        and (words != extra or not words[0].startswith("-"))
    ):
        arguments.prompt = words[0]
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anybit",
        description="Quantize language models to 2-8 bits, and run them fast.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"anybit {version('anybit')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        # Abbreviations would break whenever a later release adds a flag.
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    for name, module in COMMANDS.items():
        module.add_arguments(command(name, module.PURPOSE))
    options.add_json(
        command("doctor", "Show what works on this machine, and how to mend what does not.")
    )
    return parser
