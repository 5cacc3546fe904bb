"""`anybit analyze`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.cli import columns, options, values
from anybit.cli.output import report
from anybit.errors import InputError

PURPOSE = "Write a page on what quantizing does to each layer."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("analysis.html"),
        metavar="FILE",
        help="(default: analysis.html)",
    )
    parser.add_argument("--force", action="store_true", help="replace FILE")
    parser.add_argument("--reference", metavar="MODEL", help="the original, if MODEL is quantized")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="to score (default: the model writes one)"
    )
    parser.add_argument(
        "--max-windows",
        type=values.at_least(1),
        default=4,
        metavar="N",
        help="of 512 tokens (default: 4)",
    )
    columns.add_arguments(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.apps.open_model import open_folder
    from anybit.checkpoint.config import quantization_entry
    from anybit.checkpoint.staging import check_output_file, write_output_file
    from anybit.cli import reports
    from anybit.data.files import read_examples
    from anybit.measure.analysis import analyze
    from anybit.measure.page import render_page

    output = Path(os.path.expanduser(arguments.output))
    check_output_file(output, arguments.force)
    file = columns.data_file(arguments, arguments.text)
    text = None if file is None else (file.path.name, read_examples(file))
    names = arguments.model, arguments.reference or arguments.model
    original = open_folder(names[1])
    if quantization_entry(original):
        raise InputError(f"{names[1]} is quantized. Name its float original with --reference.")
    analysis = analyze(
        options.model_to_run(arguments), original, names, text, arguments.max_windows
    )
    write_output_file(output, render_page(analysis), arguments.force)
    report(arguments, analysis, lambda each: reports.analysis(each, output))
