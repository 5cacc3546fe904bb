"""Runs many batches through a model together, one block at a time.

Each batch runs the model's own forward as a coroutine, which pauses before every block. So the
model needs no particular structure, and nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import nn

from anybit.quantization.statistics.float32 import Float32Run


def run_blockwise(
    run: Float32Run,
    batches: Sequence[Any],
    on_resume: Callable[[int], object],
    after_block: Callable[[], object],
) -> None:
    """`on_resume` is told the index of the batch that is about to go on."""
    home = getcurrent()
    live = {index: greenlet(partial(_forward, run, batch)) for index, batch in enumerate(batches)}
    pausable = set(live.values())

    def pause(*_: object) -> None:
        if getcurrent() in pausable:
            home.switch()

    hooks = [block.register_forward_pre_hook(pause) for block in find_blocks(run.model)]
    try:
        while live:
            with run.running():
                for index, coroutine in live.items():
                    on_resume(index)
                    coroutine.switch()
            live = {index: each for index, each in live.items() if not each.dead}
            after_block()
    finally:
        for hook in hooks:
            hook.remove()
        with run.running():  # which also undoes any mode that a paused forward had entered
            for coroutine in filter(None, live.values()):
                coroutine.throw()


def _forward(run: Float32Run, batch: Any) -> None:
    run.forward(batch)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists, such as "model.layers.3"."""
    return [
        module
        for name, module in model.named_modules()
        if sum(map(str.isdigit, name.split("."))) == 1 and name.rpartition(".")[2].isdigit()
    ]
