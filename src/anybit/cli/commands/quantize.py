"""`anybit quantize`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from anybit.cli import columns, options, values
from anybit.cli.output import report
from anybit.errors import InputError
from anybit.quantization.config import QuantConfig

if TYPE_CHECKING:
    from anybit.quantization.calibration.sources import Calibration

PURPOSE = "Quantize a model, for anybit or for another runtime."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_destination(parser, options.EXPORT_KINDS)
    parser.add_argument(
        "--like",
        type=values.path,
        metavar="FILE",
        help="a float GGUF of the same model, to take the metadata and the tensors' names from",
    )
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
    to, settings = options.destination(arguments), options.given_settings(arguments)
    if arguments.like:
        if to != "gguf":
            raise InputError("--like is for --to gguf. Drop it.")
        settings["like"] = arguments.like
    if to != "anybit":
        from anybit.integrations.exports.run import open_export, quantize_for

        export = open_export(to, output, force, settings)
        return report(arguments, quantize_for(model, export, _text(arguments)), reports.export)
    config, calibration = QuantConfig(**settings), _text(arguments)
    from anybit.integrations.transformers.quantize import quantize_to_folder

    report(arguments, quantize_to_folder(model, output, config, force, calibration), reports.totals)


def _text(arguments: Namespace) -> "Calibration":
    from anybit.quantization.calibration.sources import Prompt

    file, prompt = columns.data_file(arguments, arguments.calibration), arguments.calibration_prompt
    return file if prompt is None else Prompt(prompt)
