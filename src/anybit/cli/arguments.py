"""The command line's grammar."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version

from anybit.cli import options
from anybit.cli.commands import CACHE_COMMANDS, COMMANDS
from anybit.store.hub import split_revision, with_revision

_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_TRAILING_WORDS = {"run": "prompt", "serve": "others", "rm": "models"}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    # Python 3.11's argparse gives up on a list of positionals at the first flag.
    end = extra.index("--") if "--" in extra else len(extra)
    words = vars(arguments).get(key := _TRAILING_WORDS.get(arguments.command, ""))
    if words is not None and not any(map(_FLAG.fullmatch, extra[:end])):
        setattr(arguments, key, [*words, *extra[:end], *extra[end + 1 :]])
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    _pin_revision(parser, arguments)
    return arguments


def _pin_revision(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """The library takes a revision as part of a model's name."""
    if (revision := vars(arguments).pop("revision", None)) is None:
        return
    key = "a" if arguments.command == "diff" else "model"
    if (model := getattr(arguments, key)) is None:
        parser.error("--revision needs a MODEL")
    name, own = split_revision(model)
    if own is not None:
        parser.error(f"{model} already names a revision; drop --revision")
    setattr(arguments, key, with_revision(name, revision))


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
        module.add_arguments(own := command(name, module.PURPOSE))
        if name in CACHE_COMMANDS:
            continue
        own.add_argument(
            "--revision",
            metavar="REV",
            help="the model's branch, tag or commit on the Hub; any name may also end in @REV",
        )
    options.add_json(
        command("doctor", "Show what works on this machine, and how to mend what does not.")
    )
    return parser
