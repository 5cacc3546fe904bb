"""`anybit finetune`."""

import argparse
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from anybit.cli import columns, options, values
from anybit.cli.output import report
from anybit.data.columns import DataFile
from anybit.finetune.settings import Training

PURPOSE = "Train a LoRA adapter on a quantized model."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
    parser.add_argument(
        "--data", type=values.path, required=True, metavar="FILE", help=columns.FILE_HELP
    )
    parser.add_argument(
        "--held-out", type=values.path, metavar="FILE", help="(default: a twentieth of the data)"
    )
    options.add_output(parser)
    group = parser.add_argument_group("training", argument_default=argparse.SUPPRESS)
    length = group.add_mutually_exclusive_group()
    for owner, flag, least, purpose in (
        (length, "--epochs", 1, f"passes over the data (default: {Training.epochs})"),
        (length, "--steps", 1, "in place of epochs"),
        (group, "--batch-size", 1, f"sequences in a step (default: {Training.batch_size})"),
        (group, "--max-length", 2, "tokens in a sequence (default: fits every example)"),
        (group, "--rank", 1, f"LoRA's (default: {Training.rank})"),
        (group, "--alpha", 1, "LoRA's (default: twice the rank)"),
        (group, "--seed", 0, f"(default: {Training.seed})"),
        (group, "--check-every", 1, f"steps to a checkpoint (default: {Training.check_every})"),
    ):
        owner.add_argument(flag, type=values.at_least(least), metavar="N", help=purpose)
    group.add_argument(
        "--learning-rate",
        type=values.rate,
        metavar="R",
        help=f"(default: {Training.learning_rate})",
    )
    group.add_argument("--dora", action="store_true", help="train each row's length too")
    group.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model")
    columns.add_arguments(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.finetune.job import Job, finetune

    names = {each.name for each in fields(Training)} & vars(arguments).keys()
    training = Training(**{name: getattr(arguments, name) for name in names})
    data = DataFile(arguments.data, columns.given(arguments))
    held_out = arguments.held_out and DataFile(arguments.held_out, data.columns)
    job = Job(arguments.model, data, held_out, arguments.output, arguments.force, training)
    if outcome := finetune(job, lambda: options.model_to_run(arguments), _show):
        report(arguments, outcome, reports.training)


def _show(preview: str) -> None:
    print(preview, end="\n\n", file=sys.stderr)
