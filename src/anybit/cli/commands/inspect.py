"""`anybit inspect`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import options
from anybit.cli.output import report

PURPOSE = "List a model's tensors, formats and sizes, check them, and tell its route."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "--route",
        action="store_true",
        help="only tell how the engine would run it, which downloads no weights",
    )


def execute(arguments: Namespace) -> None:
    from anybit.apps.inspection import inspect_model, inspect_route
    from anybit.cli import reports

    if arguments.route:
        return report(arguments, inspect_route(arguments.model), reports.route)
    report(arguments, inspect_model(arguments.model), reports.inspection)
