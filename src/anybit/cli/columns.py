"""The flags that name a data file's columns."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.data.columns import Columns, DataFile
from anybit.errors import InputError

FILE_HELP = "text, JSON, JSON Lines, CSV or Parquet"

_PURPOSES = {
    "text": "plain text",
    "messages": "a chat's list of messages",
    "prompt": "text that the completion continues",
    "instruction": "the user's message, in the model's chat template",
    "completion": "what follows a prompt, or answers an instruction",
    "system": "a system prompt",
}


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the data's columns, where their names are unusual")
    for part, purpose in _PURPOSES.items():
        group.add_argument(f"--{part}-column", metavar="NAME", help=purpose)


def given(arguments: Namespace) -> Columns:
    return Columns(**{part: getattr(arguments, f"{part}_column") for part in _PURPOSES})


def data_file(arguments: Namespace, path: Path | None) -> DataFile | None:
    """`path` is the value of the command's flag for a file."""
    columns = given(arguments)
    if path is None and columns.named:
        raise InputError(f"--{next(iter(columns.named))}-column goes with a data file. Drop it.")
    return None if path is None else DataFile(path, columns)
