"""Shared steps, on a machine whose clock counts their work."""

import random
from itertools import pairwise

import pytest

from anybit import Engine
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.pace import Pace, Workload
from anybit.engine.scheduling.scheduler import Scheduler
from anybit.engine.scheduling.sequence import Sequence
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows

SMALL = Workload(106_000_000, {None: 30 * 2 * 576})  # SmolLM2-135M


class Machine:
    """A token takes 0.7 ms at first and 3.5 ms at 6,000, and a step 3.5 ms more."""

    def __init__(self, slowdown=1, kind="", batch=32, blocks=4000, is_exact=True):
        self.scheduler = Scheduler(
            BlockAllocator(blocks, blocks),
            16,
            batch,
            512,
            windows=Windows(BlockAllocator(400, 400), 16, 128) if kind == "window" else None,
            states=States(BlockAllocator(64, 64), 16) if kind == "state" else None,
            pace=Pace(SMALL, is_exact),
        )
        self.slowdown, self.now, self.rng = slowdown, 0, random.Random(0)
        self.wanted, self.times, self.counts = {}, {}, []

    def add(self, length, wanted=1, start=(), caller=None):
        sequence = Sequence([*start, *self.rng.choices(range(1000), k=length)])
        sequence.caller = caller or object()
        self.wanted[sequence], self.times[sequence] = wanted, [self.now]
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        batch = self.scheduler.schedule()
        work = sum(
            each.count * (0.7 + 2.8 * (each.sequence.computed + each.count / 2) / 6000)
            for each in batch
        )
        self.scheduler.observe(seconds := self.slowdown * (3.5 + work) / 1000)
        self.now += seconds
        self.counts.append(sum(each.count for each in batch))
        for each in batch:
            if each.samples:
                each.sequence.tokens.append(0)
                self.times[each.sequence].append(self.now)
            self.scheduler.advance(each.sequence, each.count)
            if self.is_done(each.sequence):
                self.scheduler.remove(each.sequence)
        return seconds

    def is_done(self, sequence):
        return len(self.times[sequence]) > self.wanted[sequence]

    def finish(self, sequence):
        """Returns its wait for the first token."""
        while not self.is_done(sequence):
            self.step()
        return self.times[sequence][1] - self.times[sequence][0]


ALONE = (12 * 3.5 + 6000 * 2.1) / 1000  # seconds for 6,000 tokens, in steps of 512


@pytest.mark.parametrize("kind", ["", "window", "state"])
@pytest.mark.parametrize("slowdown", [0.5, 1, 2])
def test_a_short_request_starts_within_a_second_behind_long_prompts(slowdown, kind):
    machine = Machine(slowdown, kind)
    machine.finish(machine.add(100))
    long = [machine.add(6000) for _ in range(2)]
    while not machine.is_done(long[0]):
        rest_of_step = machine.step()
        assert rest_of_step + machine.finish(machine.add(30)) < 1


@pytest.mark.parametrize("kind", ["", "window", "state"])
@pytest.mark.parametrize("slowdown", [0.5, 1, 4, 30])
def test_a_stream_keeps_flowing_beside_a_long_prompt(slowdown, kind):
    machine = Machine(slowdown, kind)
    machine.finish(machine.add(100))
    stream = machine.add(10, wanted=10**6)
    machine.step()
    assert machine.finish(machine.add(6000)) < 1.5 * ALONE * slowdown
    gap = max(later - earlier for earlier, later in pairwise(machine.times[stream]))
    one_token_at_depth = slowdown * 7 / 1000
    assert gap < max(0.3, 5 * one_token_at_depth)


@pytest.mark.parametrize("slowdown", [0.01, 1, 30])
def test_a_prompt_that_is_alone_pays_nothing(slowdown):
    machine = Machine(slowdown)
    assert machine.finish(machine.add(6000)) < 1.03 * ALONE * slowdown


def test_where_cuts_change_the_rounding_one_caller_gets_whole_steps():
    machine = Machine(30, is_exact=False)
    machine.add(10, wanted=100, caller="one")
    machine.finish(machine.add(2038, caller="one"))
    assert machine.counts == [512, 512, 512, 512, 4]


@pytest.mark.parametrize("settings", [{}, {"batch": 2}, {"blocks": 380}])
def test_a_flood_of_short_requests_starves_no_long_prompt(settings):
    machine = Machine(**settings)
    short = [machine.add(90, wanted=3) for _ in range(4)]
    long = machine.add(6000)
    while not machine.is_done(long):
        short = [machine.add(90, wanted=3) if machine.is_done(each) else each for each in short]
        machine.step()
        assert machine.now < 3 * ALONE


def test_a_turn_whose_history_is_cached_counts_as_short():
    machine = Machine()
    machine.finish(earlier := machine.add(5000))
    machine.add(3000)
    machine.step()
    assert machine.finish(machine.add(10, start=earlier.tokens)) < 0.5


def test_a_prompt_waits_for_the_start_that_another_is_reading():
    machine = Machine()
    first = machine.add(3000)
    second = machine.add(10, start=first.tokens[:2000])
    machine.finish(first), machine.finish(second)
    assert second.reused == 2000


def test_a_short_request_passes_another_callers_queue():
    machine = Machine(batch=4)
    for _ in range(200):
        machine.add(100, wanted=5, caller="batch")
    machine.step()
    assert machine.finish(machine.add(10)) < 1


def test_a_graph_tells_its_work(tiny_llama):
    found = Workload.of(Engine.from_pretrained(tiny_llama).model.graph)
    assert found == Workload(2 * 72 * (2 * 72 + 2 * 36 + 3 * 136), {None: 2 * 2 * 72})
