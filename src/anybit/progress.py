"""A bar for each stage of a run, with the time left."""

from typing import Any

from tqdm.auto import tqdm


def progress(title: str, total: int, done: int = 0, is_shown: bool = True) -> "tqdm[Any]":
    """`done` is work taken over from an earlier run, which must not count towards the rate."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    # The delay keeps small jobs silent. Work comes in bursts, so the rate is the overall mean.
    return tqdm(
        desc=title,
        total=total,
        initial=done,
        bar_format=layout,
        delay=0.5,
        mininterval=0.25,
        smoothing=0,
        disable=not is_shown,
    )
