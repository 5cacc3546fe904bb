"""`anybit finetune`."""

import argparse
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from anybit.cli import options, values
from anybit.cli.output import report
from anybit.finetune.settings import Training

PURPOSE = "Train a LoRA adapter on a quantized model."


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
    parser.add_argument(
        "--data", type=values.path, required=True, metavar="FILE", help="text or JSON Lines"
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
        (group, "--max-length", 2, "tokens in a sequence (default: 1024)"),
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
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.cli import reports
    from anybit.conversion.convert import readable_folder
    from anybit.finetune.job import Job, finetune

    names = {each.name for each in fields(Training)} & vars(arguments).keys()
    training = Training(**{name: getattr(arguments, name) for name in names})
    files = arguments.data, arguments.held_out, arguments.output
    job = Job(arguments.model, *files, arguments.force, training)
    if outcome := finetune(
        job, readable_folder(job.model), lambda: options.model_to_run(arguments)
    ):
        report(arguments, outcome, reports.training)
