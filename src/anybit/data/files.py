"""The one reader of users' files of text and of examples."""

import gzip
import io
import os
import zlib
from pathlib import Path

from anybit.checkpoint.text import without_bom
from anybit.data.columns import Columns, DataFile
from anybit.data.examples import Example, Row, as_examples
from anybit.data.json_rows import json_rows, looks_like_json
from anybit.data.tables import csv_rows, looks_like_csv, parquet_rows
from anybit.errors import InputError, first_line

MAX_BYTES = 2**29  # of a file, and of what it unpacks to

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
_READ_AT_ONCE = 2**20


def read_text(path: Path) -> str:
    """A UTF-8 file, with newlines for its line ends."""
    return _decode(_read_bytes(path), path)


def read_examples(file: os.PathLike[str]) -> list[Example]:
    """A file of rows gives an example for each, and a plain text gives one."""
    path, columns = Path(file), file.columns if isinstance(file, DataFile) else Columns()
    found = _read_rows(path, columns)
    if isinstance(found, str):
        return [Example(found, str(path), is_whole_file=True)]
    if not (examples := as_examples(found, str(path), columns)):
        raise InputError(f"{path} has no examples. Give a file with some in it.")
    return examples


def _read_rows(path: Path, columns: Columns) -> list[Row] | str:
    """What the file holds counts for more than its name."""
    data, suffix = _read_bytes(path), Path(path.name.lower().removesuffix(".gz")).suffix
    if data.startswith(_PARQUET_MAGIC) and (suffix == ".parquet" or data.endswith(_PARQUET_MAGIC)):
        return parquet_rows(data, path, MAX_BYTES)
    text = _decode(data, path)
    del data
    if looks_like_json(text):
        return json_rows(text, path, columns)
    if suffix in _CSV_SUFFIXES or looks_like_csv(text, columns):
        return csv_rows(text, path, columns)
    if suffix in _JSON_SUFFIXES:
        return json_rows(text, path, columns)
    return csv_rows(text, path, columns) if columns.named else text


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = _up_to_the_limit(file, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a file.") from error
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        return _up_to_the_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged gzip file ({first_line(error)}). Copy it again."
        ) from error


def _up_to_the_limit(file: io.BufferedIOBase, path: Path) -> bytes:
    data = io.BytesIO()
    while piece := file.read(_READ_AT_ONCE):
        if data.tell() + len(piece) > MAX_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a part of it."
            )
        data.write(piece)
    return data.getvalue()


def _decode(data: bytes, path: Path) -> str:
    try:
        text = without_bom(data.decode())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} holds NUL bytes (line {line}), so it is not UTF-8 text. Save it as UTF-8."
        )
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Give a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
