"""Reads a text file as people save them."""

import codecs
from pathlib import Path

from anybit.errors import InputError

MAX_TEXT_BYTES = 2**26


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Line ends become newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a text file.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a part of it."
        )
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
