"""`anybit convert`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import options
from anybit.cli.output import report

PURPOSE = "Import another library's quantized model, or export one."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_output(parser)
    parser.add_argument(
        "--to",
        type=str.lower,
        default="anybit",
        metavar="KIND",
        help="anybit, float or compressed-tensors (default: anybit)",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        help="float32, bfloat16 or float16, for all that is not packed (default: the model's own)",
    )


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.conversion.convert import convert

    done = convert(
        arguments.model, arguments.output, arguments.to, arguments.dtype, arguments.force
    )
    report(arguments, done, reports.conversion)
