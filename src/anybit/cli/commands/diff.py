"""`anybit diff`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.cli import options, values
from anybit.cli.output import report

PURPOSE = "Show where two models part, layer by layer and token by token."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("a", metavar="A", help=options.MODEL_HELP)
    parser.add_argument("b", metavar="B", help=options.MODEL_HELP)
    read = parser.add_mutually_exclusive_group()
    read.add_argument(
        "--text", type=Path, metavar="FILE", help="for both to read (default: a built-in one)"
    )
    read.add_argument("--prompt", metavar="TEXT", help="in place of a file")
    parser.add_argument(
        "--max-tokens",
        type=values.at_least(1),
        default=128,
        metavar="N",
        help="of that text (default: 128)",
    )


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.data.files import read_text
    from anybit.measure.diff import diff

    text = arguments.prompt if arguments.text is None else read_text(arguments.text)
    report(
        arguments, diff(arguments.a, arguments.b, text, arguments.max_tokens), reports.difference
    )
