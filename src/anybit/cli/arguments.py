"""The command line's grammar."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from anybit.cli import options
from anybit.cli.commands import COMMANDS
from anybit.store.hub import split_revision, with_revision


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
    _pin_revision(parser, arguments)
    return arguments


def _pin_revision(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """The library takes a revision as part of a model's name."""
    if (revision := vars(arguments).pop("revision", None)) is None:
        return
    key = "a" if arguments.command == "diff" else "model"
    if (model := getattr(arguments, key)) is None:
        parser.error("--revision needs a MODEL")
    if split_revision(model)[1] is not None:
        parser.error(f"{model} already names a revision; drop --revision")
    setattr(arguments, key, with_revision(model, revision))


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
        own.add_argument(
            "--revision",
            metavar="REV",
            help="the model's branch, tag or commit on the Hub; any name may also end in @REV",
        )
    options.add_json(
        command("doctor", "Show what works on this machine, and how to mend what does not.")
    )
    return parser
