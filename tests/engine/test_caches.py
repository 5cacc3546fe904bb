"""The core and the scheduler, on a program that checks whatever it reads from its memory."""

import random
import zlib
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from anybit import EngineConfig, SamplingParams
from anybit.engine.core import Core
from anybit.engine.decoding.sampler import Sampler
from anybit.engine.decoding.speculation import Speculator
from anybit.engine.scheduling import blocks
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.capacity import Footprint, fit
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler, Work
from anybit.engine.scheduling.sequence import Span
from anybit.engine.scheduling.states import States
from anybit.engine.scheduling.windows import Windows, window_blocks
from anybit.errors import InputError
from anybit.ir.step import EMBEDDED, NO_SLOT, extras_of

END_OF_TURN = 7  # which the model never writes


def mix(history, token, position):
    """Names a prefix."""
    return zlib.crc32(repr((token, position)).encode(), history)


class Simulated:
    """Its pages, window pages and slots each hold the name of the prefix that they were computed
    from. The next token is a bit of that name."""

    def __init__(self, scheduler):
        self.size, self.windows, self.states = (
            scheduler.block_size,
            scheduler.windows,
            scheduler.states,
        )
        self.pages, self.window_pages, self.slots = {}, {}, {}

    def run(self, chunks, adapters, embeddings=None):
        given, rows = iter([] if embeddings is None else embeddings[:, 0].tolist()), []
        uses = [(extras_of(each).source, extras_of(each).saves) for each in chunks]
        written = Counter(slot for _, saves in uses for _, slot in saves)
        for source, saves in uses if self.states else ():
            assert written[source] == (source == saves[-1][1]) and set(written.values()) == {1}
        for chunk in chunks:
            rows += self.chunk(*chunk[:4], extras_of(chunk), given)
        assert next(given, None) is None
        return np.array(rows, np.float32)

    def chunk(self, ids, first, pages, outputs, extras, given):
        def place(table, at):
            return table[at // self.size], at % self.size

        names = [self.pages[place(pages, at)] for at in range(first)]
        if self.windows:
            for at in range(max(0, first + 1 - self.windows.window), first):
                assert self.window_pages[place(extras.window_pages, at)] == names[at]
        history = names[-1] if first else 0
        if self.states:
            assert (0 if extras.source == NO_SLOT else self.slots[extras.source]) == history
        saves, rows = dict(extras.saves), []
        assert not self.states or len(ids) in saves
        for at, token in enumerate(ids, first):
            position = extras.positions[1][at - first] if extras.positions else at
            reach = next((end for start, end in extras.spans if start <= at < end), None)
            token = (next(given), reach) if token == EMBEDDED else token
            history = self.pages[place(pages, at)] = mix(history, token, position)
            if self.windows:
                self.window_pages[place(extras.window_pages, at)] = history
            if at + 1 - first in saves:
                self.slots[saves[at + 1 - first]] = history
            rows.append([history >> 5 & 1, 0.5])
        return rows[len(rows) - outputs :]


def answer(prompt, count, spans=(), positions=None):
    """What a model with no cache would write."""
    inputs, places = list(prompt), list(positions[1] if positions else range(len(prompt)))
    for span in spans:
        reach = span.end if span.bidirectional else None
        inputs[span.start : span.end] = [(each, reach) for each in span.embeddings[:, 0].tolist()]
    history, written = 0, []
    for token, position in zip(inputs, places, strict=True):
        history = mix(history, token, position)
    for position in range(max(places) + 1, max(places) + 1 + count):
        written.append(1 - (history >> 5 & 1))
        history = mix(history, written[-1], position)
    return written


class Guesser:
    def __init__(self, rng):
        self.rng = rng

    def wanted(self, sequence, batch):
        return self.rng.randint(0, 6)

    def guess(self, work):
        return self.rng.choices([0, 1], k=self.rng.choice([work.spare, work.spare // 2]))

    def observe_guesses(self, *arguments):
        pass

    observe_step = observe_guesses


def request(prompt, count, **options):
    params = SamplingParams(temperature=0, repetition_penalty=1, stop_token_ids=[END_OF_TURN])
    return Request(prompt, params, len(prompt) + count, Sampler(params, [], 0), **options)


def allocators(scheduler):
    return [each.allocator for each in (scheduler, scheduler.windows, scheduler.states) if each]


def random_job(rng, earlier, most_span):
    """It often starts like an earlier one, perhaps around another image."""
    prompt = rng.choice(earlier)[: rng.randint(0, 40)] + rng.choices([0, 1], k=rng.randint(1, 14))
    options = {}
    if len(prompt) > 9 and rng.random() < 0.4:
        image, start = rng.randrange(4), rng.choice([0, 3])
        rows = torch.arange(min(most_span, 6.0))[:, None] + 10 * image
        options["spans"] = [Span(start, rows, bytes([image]), bidirectional=image > 1)]
        if rng.random() < 0.5:
            options["positions"] = [[at - 2 * (at > 8) for at in range(len(prompt))]] * 3
    count = rng.randint(1, 10)
    wanted = answer(prompt, count, **options)
    earlier.append(prompt + wanted)
    return request(prompt, count, **options), wanted


@pytest.mark.parametrize("kinds", ["", "window", "state", "window and state"])
@pytest.mark.parametrize("seeds", [20, pytest.param(600, marks=pytest.mark.slow)])
def test_no_request_notices_the_others_or_a_full_cache(kinds, seeds):
    preemptions = reused = 0
    for seed in range(seeds):
        rng = random.Random(seed)
        budget, window = rng.randint(1, 30), rng.randint(1, 14)

        def allocator(least, rng=rng):
            return BlockAllocator(least + rng.choice([0, 1, 3, 30]), rng.choice([0, 4, 99]))

        windows = Windows(allocator(window_blocks(window, budget, 4)), 4, window)
        scheduler = Scheduler(
            allocator(16),
            4,
            rng.randint(1, 6),
            budget,
            windows=windows if "window" in kinds else None,
            states=States(allocator(1), 4) if "state" in kinds else None,
        )
        core = Core(Simulated(scheduler), scheduler, rng.choice([None, Guesser(rng)]))
        earlier, jobs = [rng.choices([0, 1], k=40)], []
        for step in range(5000):
            if len(jobs) < 10 and rng.random() < 0.3:
                jobs.append(random_job(rng, earlier, budget))
                core.submit([jobs[-1][0]])
            if jobs and rng.random() < 0.03:
                core.cancel([rng.choice(jobs)[0]])
            if step % 50 == 49 and scheduler.running:
                scheduler.distrust(scheduler.running[-1].blocks[-1:] if step < 200 else ())
            if jobs and rng.random() < 0.2:
                rng.choice(jobs)[0].sequence.is_paused = partial(bool, rng.random() < 0.4)
            before = {each: each.computed for each in scheduler.running}
            steps, tokens, was_idle = core.steps, core.computed_tokens, core.is_idle
            core.step()
            live = [*scheduler.running, *scheduler.waiting]
            assert core.steps > steps or was_idle or all(each.is_paused() for each in live)
            assert core.computed_tokens - tokens <= budget
            reused += any(
                each not in before and each.computed > budget for each in scheduler.running
            )
            if len(jobs) == 10 and core.is_idle:
                break
        for each, wanted in jobs:
            written = each.completion().token_ids
            assert written == wanted[: len(written) if each.cancelled else None], seed
        for each in allocators(scheduler):
            assert sorted(each.allocate() for _ in range(each.count)) == list(range(each.count))
        preemptions += scheduler.preemptions
    assert preemptions and reused


# Qwen3.5-0.8B's sizes, and Gemma 3 4B's with a shorter window.
HYBRID = Footprint(2**33, 196_608, state=20_000_000)
WINDOWED = Footprint(2**33, 327_680, 8 * 1_900_544, window=128)


class Chats:
    def __init__(self, sizes, **settings):
        self.scheduler = fit(EngineConfig(**settings), 4096, sizes, commits_lazily=True)[2]
        self.core = Core(Simulated(self.scheduler), self.scheduler)
        self.rng = random.Random(0)

    def text(self, count):
        return self.rng.choices(range(2, 7), k=count)

    def ask(self, *prompts, count=1):
        """How many of the prompts' tokens were computed."""
        requests, before = [request(each, count) for each in prompts], self.core.computed_tokens
        self.core.run(requests)
        for prompt, each in zip(prompts, requests, strict=True):
            assert each.completion().token_ids == answer(prompt, count)
        return self.core.computed_tokens - before - len(prompts) * (count - 1)


def test_a_prompt_does_not_wait_for_the_shared_prefix_of_a_paused_one():
    chats = Chats(HYBRID, max_num_tokens=64)
    document = chats.text(500)
    paused, other = (request(document + chats.text(20), 1) for _ in range(2))
    chats.core.submit([paused])
    chats.core.step()
    paused.sequence.is_paused = lambda: True
    chats.core.submit([other])
    for _ in range(50):
        chats.core.step()
    assert other.finish_reason and not paused.finish_reason


@pytest.fixture(params=[HYBRID, WINDOWED], ids=["hybrid", "windowed"])
def chats(request):
    return Chats(request.param)


def test_each_turn_of_an_agent_computes_only_what_is_new(chats):
    history = chats.text(700)
    chats.ask(history, count=40)
    for _ in range(20):
        history += answer(history, 40) + chats.text(30)
        assert chats.ask(history, count=40) <= 30 + 16


@pytest.mark.parametrize("length", [640, 643, 655])
def test_a_template_that_drops_the_reasoning_keeps_the_prompt(chats, length):
    history = chats.text(length)
    chats.ask(history, count=600)
    for _ in range(3):
        history = history[:-5] + chats.text(60)
        assert chats.ask(history, count=300) <= 60 + 8 + 16


def test_chats_share_a_system_prompt_from_the_second_on(chats):
    system = [*chats.text(600), END_OF_TURN]
    chats.ask(system + chats.text(200), count=40)
    for _ in range(12):
        assert chats.ask(system + chats.text(200), count=40) <= 200 + 16


def test_another_question_on_a_document_computes_little_more_than_itself(chats):
    document = chats.text(1500)
    chats.ask(document + chats.text(50))
    assert chats.ask(document + chats.text(50)) <= 3 * 50 + 16
    assert chats.ask(document + chats.text(50)) <= 50 + 16


def test_a_batch_computes_its_common_start_once():
    chats = Chats(HYBRID)
    start = chats.text(320)
    assert chats.ask(*[start + chats.text(100) for _ in range(6)]) == 320 + 6 * 100


@pytest.fixture
def free_memory(monkeypatch):
    """Makes a machine with that many bytes, less what the given engines have touched."""

    def install(total, *engines):
        def left(kept):
            return total - sum(each.scheduler.touched_bytes for each in engines)

        monkeypatch.setattr(blocks, "free_memory", left)
        monkeypatch.setattr(blocks, "_RECHECK_SECONDS", 0)

    return install


# Llama 3.1 8B's sizes.
DENSE = Footprint(2**33, 2_097_152)


@pytest.mark.parametrize("sizes", [DENSE, HYBRID, WINDOWED._replace(window_page=1_900_544)])
def test_agents_that_alternate_keep_their_prefixes(sizes, free_memory):
    chats = Chats(sizes, max_batch_size=1)
    free_memory(8 * 10**9, chats)
    histories = [chats.text(900) for _ in range(2 if sizes is DENSE else 4)]
    for turn in range(2):
        for history in histories:
            assert chats.ask(history, count=20) <= (30 + 16 if turn else 900)
            history += answer(history, 20) + chats.text(30)


def test_each_engine_keeps_a_share_of_what_the_others_left(free_memory):
    first, second, total = Chats(DENSE), Chats(DENSE), 6 * 10**8
    free_memory(total, first, second)
    for chats in (first, second):
        for _ in range(14):
            chats.ask(chats.text(130))
    assert first.scheduler.touched_bytes == pytest.approx(total / 3, rel=0.1)
    assert second.scheduler.touched_bytes == pytest.approx(total * 2 / 9, rel=0.15)


def test_one_long_prompt_keeps_little_of_what_its_window_has_passed(free_memory):
    chats = Chats(WINDOWED)
    free_memory(10**12, chats)
    chats.ask(chats.text(3000))
    assert chats.scheduler.windows.allocator.touched <= (128 + 512) // 16 + 3 * 10 + 2


def test_memory_stays_bounded_over_many_chats(free_memory):
    free_memory(0)
    chats = Chats(HYBRID._replace(window_page=WINDOWED.window_page, window=128))
    for _ in range(8):
        chats.ask(chats.text(1200), count=20)
    assert chats.scheduler.states.allocator.touched <= 13 + 6
    assert chats.scheduler.windows.allocator.touched <= (128 + 512) // 16 + 3 * 10 + 2


def test_a_state_with_nan_is_never_reused():
    chats = Chats(HYBRID)
    program, prompt = chats.core.program, chats.text(600)
    healthy = program.run

    def faulty(*arguments):
        logits = healthy(*arguments)
        program.slots = dict.fromkeys(program.slots, float("nan")) if len(logits) else program.slots
        return logits * np.nan

    program.run = faulty
    chats.core.run([failed := request(prompt, 5)])
    program.run = healthy
    assert failed.fault == "model" and chats.ask(prompt) == 600


def test_an_image_that_no_step_holds_is_refused():
    span = Span(0, torch.zeros(9, 1), b"", bidirectional=True)
    with pytest.raises(InputError, match="9 tokens in one step, but max_num_tokens is 8"):
        Chats(HYBRID, max_num_tokens=8).core.submit([request([0] * 10, 1, spans=[span])])


def test_capacity_stays_within_its_budget_and_holds_one_sequence():
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        window_page = rng.choice([0, 30, 500])
        sizes = Footprint(
            int(10 ** rng.uniform(3, 7)),
            rng.choice([0, 100]),
            window_page,
            rng.choice([0, 40, 9000]),
            rng.choice([8, 128, 5000]) * bool(window_page),
        )
        asked = EngineConfig(
            max_seq_len=rng.choice([None, 100, 4096]),
            max_num_tokens=rng.choice([7, 512]),
            max_batch_size=rng.choice([1, 32]),
            kv_cache_bytes=rng.choice([None, sizes.budget]),
        )
        plain = sizes.state + -(-(asked.max_seq_len or 2) // 16) * (sizes.page + window_page)
        try:
            config, capacity, scheduler = fit(asked, 4096, sizes, True)
        except InputError:
            assert plain > sizes.budget
            refused += 1
            continue
        windows = capacity.window_pages or capacity.pages
        used = capacity.pages * sizes.page + windows * window_page + capacity.states * sizes.state
        assert used <= sizes.budget and config.max_seq_len <= 16 * capacity.pages
        most = window_blocks(sizes.window, asked.max_num_tokens, 16)
        assert windows >= min(most, -(-config.max_seq_len // 16))
        assert bool(scheduler.states) == bool(sizes.state)
    assert 0 < refused < 700


def test_a_window_lets_a_longer_sequence_fit():
    """Gemma 3 4B's 128K tokens take 18 GB without it."""
    sizes = Footprint(3 * 10**9, 327_680, 1_900_544, window=1024)
    assert fit(EngineConfig(max_seq_len=2**17), 2**17, sizes, True)[0].max_seq_len == 2**17


def test_a_long_context_leaves_room_for_snapshots():
    """Qwen3.5-4B, whose whole context would take more than a laptop has."""
    sizes = Footprint(2 * 10**9, 524_288, state=53_000_000)
    config, capacity, _ = fit(EngineConfig(), 2**18, sizes, True)
    assert capacity.states > 12 and config.max_seq_len > 2**15


def test_guesses_never_copy_an_images_placeholders():
    span = Span(4, torch.zeros(3, 1), b"")
    sequence = request([1, 2, 3, 4, 999, 999, 999, 1, 2], 9, spans=[span]).sequence
    speculator = Speculator(6, None)
    speculator.observe_step(1, 1.0, True)
    for _ in range(30):  # as if guesses were free
        speculator.observe_step(9, 1.0, True)
    assert speculator.guess(Work(sequence, 1, speculator.wanted(sequence, 1))) == [3, 4]
