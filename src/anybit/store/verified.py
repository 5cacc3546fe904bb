"""Remembers which files have passed a check, so that only a first load pays for it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from anybit.checkpoint.checksums import verify
from anybit.store.root import cache_root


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
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {expected}".encode()
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:24]
    mark = cache_root() / "verified" / name
    with suppress(OSError):
        if mark.read_bytes() == state:
            return True
    if not check(path):
        return False
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.write_bytes(state)
    return True
