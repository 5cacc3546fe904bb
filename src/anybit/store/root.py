"""Where the cache lies."""

import os
from pathlib import Path


def cache_root() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anybit")
    return Path(os.path.expanduser(os.environ.get("ANYBIT_CACHE") or default))


def hub_cache() -> Path:
    """The Hub's client's own, which holds what was downloaded."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def hub_home(repository: str) -> Path:
    return hub_cache() / "--".join(["models", *repository.split("/")])
