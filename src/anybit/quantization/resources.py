"""What a run needs of memory and disk, worked out from shapes before any long work.

Each estimate leaves out what is small or uncertain, so that no run is refused that would succeed.
"""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from anybit.accelerator.host import memory_limit, resident
from anybit.errors import CheckpointError, InputError
from anybit.quantization.calibration.sources import TOKENS
from anybit.quantization.calibration.windows import window_size
from anybit.quantization.plan import Target, block_of
from anybit.quantization.rounding.row_feedback import block_size, may_gain
from anybit.quantization.statistics.proxy_model import PROXY_GRID
from anybit.quantization.workspace import cache_errors
from anybit.quantization.writer import Writer
from anybit.store.root import cache_root

_HESSIAN_COPIES = 4  # while one is damped, ordered and factored
_LOGIT_COPIES = 3  # while labels are drawn from them


def working_bytes(model: nn.Module, targets: Sequence[Target], is_text: bool = True) -> int:
    """The most that a stage with Hessians holds at once. It depends on widths alone."""
    blocks: Counter[str | None] = Counter()
    for target in targets:
        blocks[block_of(target.key) or target.key] += 2 * target.shape[1] ** 2  # half, in fp32
    rows, cols = (max(target.shape[side] for target in targets) for side in (0, 1))
    logits = _LOGIT_COPIES * 4 * window_size(model) * rows * is_text
    return max(_HESSIAN_COPIES * 4 * cols**2, logits, *blocks.values())


def check_memory(needed: int, advice: str) -> None:
    """`needed` is beyond what the process holds already."""
    if (total := resident() + needed) > (limit := memory_limit()):
        raise InputError(
            f"This needs about {_size(total)} of memory, and there is {_size(limit)}. {advice}"
        )


def check_resources(
    model: nn.Module,
    targets: Sequence[Target],
    effort: str,
    result_bytes: int,
    writer: Writer,
    kept_bytes: int,
    beside: int = 0,
) -> None:
    """`kept_bytes` of the workspace are there from an interrupted run. As many bytes as `beside`
    are still to be written next to the output."""
    on_disk = [target.parameter.nbytes for target in targets if target.load]
    # A result that replaces floats in memory frees more than it takes.
    held = result_bytes if (on_disk and writer.output is None) or effort == "best" else 0
    working = 0 if effort == "fast" else working_bytes(model, targets, is_text=False)
    if targets[0].parameter.is_cpu:
        advice = "Use a smaller model or format." if effort == "fast" else "Use a lower effort."
        check_memory(max(held, working, *on_disk), advice)
    needs = {} if writer.output is None else {writer.output: result_bytes + beside}
    if effort != "fast":
        proxy = sum(PROXY_GRID.spec(target.shape).stored_bytes for target in targets)
        hessians = sum(target.shape[1] ** 2 for target in targets)  # half, in fp16
        covariances = _covariance_bytes(targets) if effort == "best" else 0
        needs[cache_root()] = max(0, proxy + hessians + covariances + result_bytes - kept_bytes)
    check_disks(needs)


def _covariance_bytes(targets: Sequence[Target]) -> int:
    """Of `best` with the least text: two halves in fp32, both growing and as last saved."""
    tokens = TOKENS["best"][0] // 2
    return sum(16 * each.shape[0] * block_size(each, tokens) for each in targets if may_gain(each))


def check_disks(needs: dict[Path, int]) -> None:
    """`needs` are bytes, by the folder that will take them."""
    with cache_errors():
        places = {path: _nearest_existing(path) for path in needs}
        disks = {path: place.stat().st_dev for path, place in places.items()}
        free = {path: shutil.disk_usage(place).free for path, place in places.items()}
    for path in needs:
        sharing = [other for other in needs if disks[other] == disks[path]]
        if (needed := sum(needs[other] for other in sharing)) > free[path]:
            fix = "set ANYBIT_CACHE" if cache_root() in sharing else "choose an output"
            raise CheckpointError(
                f"This needs about {_size(needed)} of disk for {' and '.join(map(str, sharing))}, "
                f"and {_size(free[path])} is free. Free some space, or {fix} on another disk."
            )


def _nearest_existing(path: Path) -> Path:
    path = Path(os.path.realpath(path))
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 10**9 else f"{count / 1e6:,.1f} MB"
