"""`anybit rm`."""

from argparse import ArgumentParser, Namespace

from anybit.cli import options, output
from anybit.cli.output import byte_size, printable
from anybit.errors import AnybitError
from anybit.store.listing import CachedModel
from anybit.store.removal import Removal, remove_models

PURPOSE = "Remove models from the cache. Your own files are never touched."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a model, for all of its copies, or the ID that `list` gives one of them",
    )
    options.add_json(parser)


def execute(arguments: Namespace) -> None:
    removal = remove_models(arguments.models)
    if removal.removed or arguments.json:
        output.report(arguments, removal, _describe)
    if removal.refused:
        reasons = (f"Cannot remove {_title(model)}: {why}." for model, why in removal.refused)
        raise AnybitError(" ".join([*reasons, "Try again when it is free."]))


def _describe(removal: Removal) -> str:
    lines = [f"Removed {_title(each)}" for each in removal.removed]
    lines.append(f"Freed {byte_size(removal.freed_bytes)}.")
    lines += [
        f"The Hub's cache, which other programs share, still has {byte_size(size)} of "
        f"{repository}. To free that too: hf cache rm model/{repository}"
        for repository, size in removal.kept_downloads.items()
    ]
    return "\n".join(lines)


def _title(model: CachedModel) -> str:
    return f"{printable(model.name)} ({printable(model.format)}, {model.id})"
