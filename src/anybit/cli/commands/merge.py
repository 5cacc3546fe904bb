"""`anybit merge`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.cli import options, values
from anybit.cli.output import report
from anybit.quantization.config import QuantConfig

PURPOSE = "Merge a LoRA adapter into a model."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
    parser.add_argument(
        "adapter", metavar="ADAPTER", type=values.path, help="a folder that PEFT saved"
    )
    options.add_output(parser)
    parser.add_argument(
        "--float", dest="as_float", action="store_true", help="write a plain float model"
    )
    parser.add_argument(
        "--data", type=values.path, metavar="FILE", help="to measure on (default: a built-in text)"
    )
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.checkpoint.config import quantization_entry
    from anybit.cli import reports
    from anybit.conversion.convert import readable_folder
    from anybit.finetune.merge import merge

    def base() -> tuple[Path, QuantConfig | None]:
        """Not the cached copy of a float model, since a merge can use the weights behind it."""
        config = QuantConfig(**options.given_settings(arguments))
        if config.effort == "fast" and not arguments.as_float:
            source = readable_folder(arguments.model)
            if not quantization_entry(source):
                return source, config
        return options.model_to_run(arguments), None

    merged = merge(
        base,
        arguments.adapter,
        arguments.output,
        arguments.force,
        arguments.as_float,
        arguments.data,
    )
    report(arguments, merged, reports.merged)
