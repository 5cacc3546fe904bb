"""Text files without the byte order mark that Windows' editors put first."""

from pathlib import Path


def without_bom(text: str) -> str:
    return text.lstrip("\ufeff")


def read_utf8(path: Path, errors: str = "strict") -> str:
    return without_bom(path.read_text("utf-8", errors))
