"""The rows of CSV, TSV and Parquet files."""

import contextlib
import csv
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from anybit.checkpoint.text import without_bom
from anybit.data.columns import Columns, plain_name
from anybit.data.examples import NAME_COLUMNS, Row
from anybit.errors import InputError, first_line

MAX_PARQUET_ROWS = 2**23

_DELIMITERS = ",;\t|"
_ROWS_TO_THE_HEADER = 12
_CHARACTERS_TO_THE_HEADER = 2**16
_PARQUET_ROWS_AT_ONCE = 64
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    known: int  # how many of the names
    title_line: int | None  # of the first thing above it
    quoting: Any = csv.QUOTE_MINIMAL


def looks_like_csv(text: str, columns: Columns) -> bool:
    """For a file whose name does not say so. Prose may have a usual name, or a Markdown table."""
    return any(
        each.delimiter != "|" and each.known >= max(2, len(each.names) / 2)
        for each in _possible_headers(text, columns)
    )


def csv_rows(text: str, path: Path, columns: Columns) -> list[Row]:
    """The header, which is found by the names in it, tells the delimiter."""
    headers = _possible_headers(text, columns)
    if not headers:
        first = text.lstrip()[:100].partition("\n")[0]
        wanted = " or ".join(map(repr, columns.named.values())) or "a usual name"
        raise InputError(
            f"{path} has no header with {wanted} in it: it starts with {first!r}. {NAME_COLUMNS}"
        )
    # Many programs write tabs between cells and give quotes no meaning.
    headers += [replace(each, quoting=csv.QUOTE_NONE) for each in headers if each.delimiter == "\t"]
    errors = []
    for header in headers:
        try:
            with _cells_of_any_size(len(text)):
                rows = list(_rows_under(header, text, path))
        except InputError as error:
            errors.append(error)
            continue
        if header.title_line:
            place = f"{path}, line {header.title_line}"
            warnings.warn(f"{place} is above the header, and is left out.", stacklevel=2)
        return rows
    raise errors[0]


def _possible_headers(text: str, columns: Columns) -> list[_Header]:
    """Those with the most known names. A header of one column fits every delimiter."""
    lines, found = text[:_CHARACTERS_TO_THE_HEADER].split("\n"), []
    filled = [(number, each) for number, each in enumerate(lines, 1) if each.strip(' ,;\t|"')]
    for delimiter in _DELIMITERS:
        widest = 0
        for number, line in filled[:_ROWS_TO_THE_HEADER]:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            width, known = sum(map(bool, names)), sum(map(columns.knows, names))
            # Under a row that is as wide, one usual word is more likely a value than a name.
            if any(map(columns.part_of, names)) and (known > 1 or width > widest or widest == 1):
                title_line = filled[0][0] if widest else None
                found.append(_Header(delimiter, number, names, known, title_line))
            widest = max(widest, width)
    best = max(((each.known, -each.line) for each in found), default=None)
    return [each for each in found if (each.known, -each.line) == best]


def _rows_under(header: _Header, text: str, path: Path) -> Iterator[Row]:
    lines = islice((each[0] for each in _LINE.finditer(text)), header.line - 1, None)
    # A space after a delimiter is part of the cell, unless the header has one too.
    is_spaced = f"{header.delimiter} " in next(lines).rstrip()
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=header.quoting,
        skipinitialspace=is_spaced,
        strict=True,
    )
    names = [name.strip() or f"column {number}" for number, name in enumerate(header.names, 1)]
    _check_distinct(names, f"{path}, line {header.line}")
    while True:
        place = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{place} has a quote out of place ({error}). Put quotes around the whole cell, "
                "and double those inside it."
            ) from error
        if cells is None:
            return
        if not "".join(cells).strip() or _repeats(header, cells):
            continue
        if "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{place} has {len(cells)} cells, and the header {len(names)}. Put quotes around "
                f"a cell that has {header.delimiter!r} in it."
            )
        yield place, dict(zip(names, [*cells, *[""] * (len(names) - len(cells))], strict=False))


def _repeats(header: _Header, cells: list[str]) -> bool:
    """As in files that were joined end to end."""
    return len(cells) > 1 and [without_bom(cells[0]), *cells[1:]] == header.names


def _check_distinct(names: list[str], place: str) -> None:
    seen = set()
    for name in names:
        if plain_name(name) in seen:
            raise InputError(f"{place} has two columns named {name!r}. Rename one.")
        seen.add(plain_name(name))


@contextlib.contextmanager
def _cells_of_any_size(size: int) -> Iterator[None]:
    before = csv.field_size_limit()
    csv.field_size_limit(max(size, before))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def parquet_rows(data: bytes, path: Path, most_bytes: int) -> list[Row]:
    import pyarrow
    from pyarrow import parquet

    too_large = InputError(
        f"{path} is over the limit of {most_bytes >> 20} MiB once unpacked, or of "
        f"{MAX_PARQUET_ROWS:,} rows. Use a part of it."
    )
    records, size = [], 0
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        stated_size = sum(each.total_byte_size for each in groups)
        if file.metadata.num_rows > MAX_PARQUET_ROWS or stated_size > most_bytes:
            raise too_large
        _check_distinct(file.schema_arrow.names, str(path))
        # A value that many rows share is stored once, so the stated size can be far too low.
        for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False):
            if (size := size + batch.nbytes) > most_bytes:
                raise too_large
            records += batch.to_pylist()
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is a damaged Parquet file ({first_line(error)}). Copy it again."
        ) from error
    return [
        (f"{path}, row {number}", {name: _without_nulls(each) for name, each in record.items()})
        for number, record in enumerate(records, 1)
    ]


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column every key that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
