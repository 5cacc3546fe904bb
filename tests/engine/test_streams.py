"""Streams beside other callers, with and without an event loop."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.engine.scheduling import pace

LETTERS = range(65, 90)  # each is a piece of text by itself
PARAMS = SamplingParams(max_tokens=50, temperature=1, seed=1, allowed_token_ids=LETTERS)


@pytest.fixture(params=["native", "eager"])
def engine(request, _quantized_llama):
    config = EngineConfig(route=request.param, max_batch_size=2)
    with Engine.from_pretrained(_quantized_llama, config) as engine:
        yield engine


async def joined(stream):
    return "".join([piece async for piece in stream])


def test_paused_streams_wait_and_give_up_their_places(engine):
    (expected,) = engine.generate("a", PARAMS)
    streams = [engine.stream("a", PARAMS) for _ in range(3)]
    before = engine.core.computed_tokens
    texts = [next(each) for each in streams]
    engine.generate("b", PARAMS)
    assert engine.core.computed_tokens - before <= 50 + 3 * 17
    for text, stream in zip(texts, streams, strict=True):
        assert text + "".join(stream) == expected.text
    assert engine.core.is_idle and not engine.core.scheduler.allocator.users


def test_astream_gives_generates_text_and_pauses_with_its_reader(engine):
    expected = [each.text for each in engine.generate(["a", "b", "c"], PARAMS)]

    async def main():
        paused = engine.astream("a", PARAMS)
        text, before = await anext(paused), engine.core.computed_tokens
        others = await asyncio.gather(*(joined(engine.astream(each, PARAMS)) for each in "bc"))
        assert engine.core.computed_tokens - before <= 2 * 50 + 17
        return [text + await joined(paused), *others]

    assert asyncio.run(main()) == expected


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_leaving_an_astream_frees_its_request(engine, how):
    async def read(started):
        async with aclosing(engine.astream("a", replace(PARAMS, max_tokens=500))) as stream:
            async for _ in stream:
                started.set()
                if how == "close":
                    return

    async def main():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    engine.generate("b", replace(PARAMS, max_tokens=1))
    assert engine.core.is_idle and engine.core.computed_tokens < 100


def test_astream_raises_what_ends_it(engine):
    async def main():
        with pytest.raises(AnybitError, match="empty"):
            await anext(engine.astream(""))
        stream = engine.astream("a", PARAMS)
        await anext(stream)
        await asyncio.to_thread(engine.close)
        with pytest.raises(AnybitError, match="closed"):
            await joined(stream)

    asyncio.run(main())
    assert "anybit-engine" not in [each.name for each in threading.enumerate()]


def test_a_long_prompt_is_read_in_small_chunks_beside_a_stream(engine, monkeypatch):
    monkeypatch.setattr(pace, "_BRIEF_SECONDS", 0)
    prompt, params = list(range(1, 201)), SamplingParams(max_tokens=1, logprobs=0)
    stream = engine.stream("a", PARAMS)
    next(stream)
    before = engine.core.steps
    (shared,) = engine.generate(prompt, params)
    assert engine.core.steps - before >= 200 // 32
    stream.close()
    engine.core.scheduler.clear()
    (alone,) = engine.generate(prompt, params)
    assert shared.logprobs[0] == pytest.approx(alone.logprobs[0], abs=0.05)
    assert engine.route == "eager" or shared == alone
