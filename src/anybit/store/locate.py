"""Going: use `resolve`, `root`, `hub` and `checkpoint.side_files`."""

from pathlib import Path

from anybit.checkpoint.side_files import copy_side_files
from anybit.store.hub import split_names
from anybit.store.resolve import resolve
from anybit.store.root import cache_root

__all__ = ["cache_root", "copy_side_files", "model_folder", "split_names"]


def model_folder(model: str) -> Path:
    if (resolved := resolve(model)).adapter:
        raise resolved.adapter_refusal()
    return resolved.fetch()
