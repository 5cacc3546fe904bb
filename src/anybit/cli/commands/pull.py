"""`anybit pull`."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path

from anybit.cli import options, output
from anybit.store.listing import folder_bytes

PURPOSE = "Download a model and quantize it into the cache, ready for `run` and `serve`."


@dataclass(frozen=True)
class Pulled:
    model: str
    folder: Path
    size: int


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_json(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    folder = options.open_to_run(arguments).folder
    output.report(arguments, Pulled(arguments.model, folder, folder_bytes(folder)), _describe)


def _describe(pulled: Pulled) -> str:
    return f"{pulled.model} is ready: {output.byte_size(pulled.size)} in {pulled.folder}"
