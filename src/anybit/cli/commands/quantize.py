"""`anybit quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from anybit.cli import columns, options
from anybit.cli.output import report
from anybit.quantization.config import QuantConfig

if TYPE_CHECKING:
    from anybit.quantization.calibration.sources import Calibration

PURPOSE = "Quantize a model, for anybit or for another runtime."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_destination(parser, options.EXPORT_KINDS)
    options.add_quantization(parser, effort="balanced", exports=True)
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

    model, output, force = arguments.model, arguments.output, arguments.force
    if (to := options.destination(arguments)) != "anybit":
        from anybit.integrations.exports.run import open_export, quantize_for

        export = open_export(to, output, force, options.export_settings(arguments))
        return report(arguments, quantize_for(model, export, _text(arguments)), reports.export)
    config, calibration = QuantConfig(**options.given_settings(arguments)), _text(arguments)
    from anybit.integrations.transformers.quantize import quantize_to_folder

    report(arguments, quantize_to_folder(model, output, config, force, calibration), reports.totals)


def _text(arguments: Namespace) -> "Calibration":
    from anybit.quantization.calibration.sources import Prompt

    file, prompt = columns.data_file(arguments, arguments.calibration), arguments.calibration_prompt
    return file if prompt is None else Prompt(prompt)
