"""`anybit diff`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import columns, options, values
from anybit.cli.output import report

PURPOSE = "Show where two models part, layer by layer and token by token."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("a", metavar="A", help=options.MODEL_HELP)
    parser.add_argument("b", metavar="B", help=options.MODEL_HELP)
    read = parser.add_mutually_exclusive_group()
    read.add_argument(
        "--text",
        type=values.path,
        metavar="FILE",
        help="for both to read (default: a built-in one)",
    )
    read.add_argument("--prompt", metavar="TEXT", help="in place of a file")
    parser.add_argument(
        "--max-tokens",
        type=values.at_least(1),
        default=128,
        metavar="N",
        help="of that text (default: 128)",
    )
    columns.add_arguments(parser)


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.measure.diff import diff

    text = columns.data_file(arguments, arguments.text) or arguments.prompt
    report(
        arguments, diff(arguments.a, arguments.b, text, arguments.max_tokens), reports.difference
    )
