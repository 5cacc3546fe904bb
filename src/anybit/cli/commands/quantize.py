"""`anybit quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.cli import columns, options
from anybit.cli.output import report
from anybit.quantization.config import QuantConfig

PURPOSE = "Quantize a model into a folder."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_output(parser)
    options.add_quantization(parser, effort="balanced")
    source = parser.add_argument_group("calibration").add_mutually_exclusive_group()
    source.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help=f"{columns.FILE_HELP} (default: the model writes its own)",
    )
    source.add_argument(
        "--calibration-prompt", metavar="TEXT", help="an opening for the model to continue"
    )
    columns.add_arguments(parser)


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports

    config = QuantConfig(**options.given_settings(arguments))
    file = columns.data_file(arguments, arguments.calibration)
    from anybit.integrations.transformers.quantize import quantize_to_folder
    from anybit.quantization.calibration.sources import Prompt

    prompt = arguments.calibration_prompt
    calibration = file if prompt is None else Prompt(prompt)
    summary = quantize_to_folder(
        arguments.model, arguments.output, config, arguments.force, calibration
    )
    report(arguments, summary, reports.totals)
