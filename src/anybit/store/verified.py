"""Remembers which files have passed a check, so that only a first load pays for it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from anybit.checkpoint.checksums import verify
from anybit.store.notes import Note


def verify_once(paths: Iterable[Path]) -> None:
    """Raises if a tensor in these safetensors files does not match its checksum."""

    def passes(path: Path) -> bool:
        verify(path)  # a file without checksums is remembered too, which saves reading its header
        return True

    for path in paths:
        check_once(path, passes)


def check_once(path: Path, check: Callable[[Path], bool], expected: str = "") -> bool:
    """A pass holds until the file or `expected` changes. Without a cache, nothing is remembered."""
    try:
        status = path.stat()
    except OSError:
        return check(path)  # which says so in its own words
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {expected}"
    if (note := Note("verified", path)).says(state):
        return True
    if passes := check(path):
        note.write(state)
    return passes
