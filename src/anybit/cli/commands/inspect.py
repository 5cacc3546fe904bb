"""`anybit inspect`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import options
from anybit.cli.output import report

PURPOSE = "List a model's tensors, formats and sizes, and check them."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)


def execute(arguments: Namespace) -> None:
    from anybit.apps.open_model import open_folder
    from anybit.checkpoint.summary import summarize
    from anybit.cli import reports

    report(arguments, summarize(open_folder(arguments.model)), reports.tensors)
