"""`anybit convert`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import options
from anybit.cli.output import report

PURPOSE = "Import another library's quantized model, or export one."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_destination(parser, "anybit, float, gguf or compressed-tensors")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        help="float32, bfloat16 or float16, for all that is not packed (default: the model's own)",
    )


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.conversion.convert import convert

    model, output, to = arguments.model, arguments.output, options.destination(arguments)
    if to == "gguf":
        from anybit.integrations.exports.run import needing_extra

        with needing_extra(to):
            from anybit.integrations.exports.gguf.exact import convert_to_gguf
        done = convert_to_gguf(model, output, arguments.dtype, arguments.force)
    else:
        done = convert(model, output, to, arguments.dtype, arguments.force)
    report(arguments, done, reports.conversion)
