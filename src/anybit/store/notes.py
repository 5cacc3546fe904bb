"""The small things that the cache remembers. Where it cannot be written, they are forgotten."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from anybit.store.root import cache_root


class Note:
    """A line about a path. `shelf` is the cache's folder for notes of this kind."""

    def __init__(self, shelf: str, about: Path) -> None:
        self._about = os.fsencode(os.path.realpath(about))
        self._file = cache_root() / shelf / hashlib.sha256(self._about).hexdigest()[:24]

    def says(self, line: str) -> bool:
        with suppress(OSError):
            return self._file.read_bytes().partition(b"\n")[0] == line.encode()
        return False

    def write(self, line: str) -> None:
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(line.encode() + b"\n" + self._about)


def is_news(topic: str, line: str) -> bool:
    """Whether it differs from the last line on this topic, which it replaces."""
    note, line = Note(f"told/{topic}", cache_root()), " ".join(line.split())
    if is_new := not note.says(line):
        note.write(line)
    return is_new


def trace_file(digest: str, model: Path) -> Path:
    """Where a trace belongs. It is kept while the path `model` exists and needs no other."""
    if not (note := Note("traces/users", model)).says(digest):
        note.write(digest)
    return cache_root() / "traces" / f"{digest}.json"


def unused_files() -> list[Path]:
    """The notes about paths that are gone, and the traces that no other note names."""
    unused, needed = [], set()
    root, name = cache_root(), "[0-9a-f]"
    for file in (*root.glob(f"verified/{name * 24}"), *root.glob(f"traces/users/{name * 24}")):
        with suppress(OSError):
            line, _, about = file.read_bytes().partition(b"\n")
            if os.path.exists(about):
                needed.add(line)
            else:
                unused.append(file)
    traces = root.glob(f"traces/{name * 32}.json")
    return unused + [each for each in traces if each.stem.encode() not in needed]
