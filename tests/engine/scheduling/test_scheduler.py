"""The scheduler and allocator alone, against a cache that records what each slot was given."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.scheduler import Scheduler
from anybit.engine.scheduling.sequence import Sequence

SIZE = 4

# A prompt over two symbols, so that prefixes are often shared; tokens to make; the step at which it
# arrives; and how many steps later it is cancelled.
jobs = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=18),
    st.integers(1, 10),
    st.integers(0, 12),
    st.none() | st.integers(0, 8),
)


@settings(max_examples=600)
@given(
    jobs=st.lists(jobs, min_size=1, max_size=10),
    blocks=st.integers(7, 16),
    idle_limit=st.integers(0, 16),
    batch=st.integers(1, 6),
    budget=st.integers(1, 24),
    rng=st.randoms(),
)
def test_every_request_ends_and_reads_only_its_own_tokens(
    jobs, blocks, idle_limit, batch, budget, rng
):
    allocator = BlockAllocator(blocks, idle_limit)
    scheduler, cache, live = Scheduler(allocator, SIZE, batch, budget), {}, {}

    def slot(sequence, position):
        return sequence.blocks[position // SIZE], position % SIZE

    for step in range(3000):
        for prompt, count, arrival, patience in jobs:
            if arrival == step:
                sequence = Sequence(list(prompt))
                live[sequence] = len(prompt) + count, None if patience is None else step + patience
                scheduler.add(sequence)
        for sequence, (length, cancel_at) in list(live.items()):
            if cancel_at == step or len(sequence.tokens) >= length:
                scheduler.remove(sequence)
                del live[sequence]
        if not live and step > 12:
            break

        works = scheduler.schedule(lambda s: rng.randint(0, live[s][0] - len(s.tokens) - 1))
        assert bool(works) == bool(live) and len(works) <= batch
        assert sum(work.count + work.spare for work in works) <= budget
        assert allocator.users == Counter(block for each in live for block in each.blocks)
        guesses = [[rng.randint(0, 1) for _ in range(work.spare)] for work in works]
        for work, guessed in zip(works, guesses, strict=True):
            sequence, tokens = work.sequence, work.sequence.tokens + guessed
            assert work.count > 0
            for position in range(sequence.computed, sequence.computed + work.count + work.spare):
                assert allocator.users[slot(sequence, position)[0]] == 1
                cache[slot(sequence, position)] = tokens[: position + 1]
        for work, guessed in zip(works, guesses, strict=True):
            sequence, kept = work.sequence, 0
            if work.samples:
                kept = rng.randint(0, len(guessed))
                sequence.tokens += [*guessed[:kept], rng.randint(0, 1)]
            scheduler.advance(sequence, work.count + kept)
            for position in range(sequence.computed):
                assert cache[slot(sequence, position)] == sequence.tokens[: position + 1]
    assert not live and allocator.available == blocks
    assert sorted(allocator.allocate() for _ in range(blocks)) == list(range(blocks))
