"""Where the cache lies."""

import os
from pathlib import Path


def cache_root() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anybit")
    return Path(os.path.expanduser(os.environ.get("ANYBIT_CACHE") or default))
