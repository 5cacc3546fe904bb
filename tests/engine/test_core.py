"""The core alone, on a program that is no model."""

import threading

import numpy as np
import pytest

from anybit import AnybitError, SamplingParams
from anybit.engine.core import Core
from anybit.engine.decoding.sampler import Sampler
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler


class Counting:
    """It predicts one more than the last token, after raising each of its `faults`."""

    def __init__(self, faults=()):
        self.faults = list(faults)

    def run(self, chunks, adapters):
        if self.faults:
            raise self.faults.pop()
        return np.eye(100, dtype=np.float32)[[ids[-1] + 1 for ids, *_ in chunks]]


def new_core(program):
    return Core(program, Scheduler(BlockAllocator(8, 8), 16, 4, 64))


def request(first, count):
    params = SamplingParams(repetition_penalty=1)
    return Request([first], params, 1 + count, Sampler(params, [], 0))


def test_submit_step_and_cancel():
    core, kept, dropped = new_core(Counting()), request(1, 3), request(50, 3)
    core.submit([kept, dropped])
    core.step()
    core.cancel([dropped])
    while not core.is_idle:
        core.step()
    assert (kept.completion().token_ids, dropped.completion().token_ids) == ([2, 3, 4], [51])
    assert not core.scheduler.allocator.users


@pytest.mark.parametrize("faults", [0, 1, 2])
def test_the_background_loop_survives_one_failed_step_and_not_two(faults):
    core, first, second = (
        new_core(Counting([OSError("lost")] * faults)),
        request(1, 2),
        request(7, 2),
    )
    unfinished = {}

    def finish(each):
        ended = unfinished[each] = threading.Event()
        core.submit([each])
        assert ended.wait(60)

    core.listen(
        lambda: [ended.set() for each, ended in unfinished.copy().items() if each.finish_reason]
    )
    finish(first)
    assert (first.error and "lost" in first.error) if faults else first.finish_reason == "length"
    if faults == 2:
        with pytest.raises(AnybitError, match=r"died \(lost\)"):
            finish(second)
    else:
        finish(second)
        assert second.completion().token_ids == [8, 9]
    core.close()
    assert "anybit-engine" not in [each.name for each in threading.enumerate()]
