"""Admits jobs to the engine, and wakes the handlers that wait for them.

The engine never waits for a client: text piles up in each request, and handlers read it from there.
"""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from anybit.engine.engine import Engine
from anybit.engine.scheduling.request import Request
from anybit.errors import AnybitError
from anybit.serve.errors import ApiError
from anybit.serve.metrics import Metrics

# Each wake takes a core from the kernels, so tokens that come faster than this share a chunk.
_WAKE_SECONDS = 0.05


@dataclass(eq=False)
class Job:
    requests: list[Request]
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    accepted: float = field(default_factory=time.monotonic)
    tokens_seen: int = 0  # by the engine's thread
    refusal: ApiError | None = None  # why it will not be finished

    @property
    def is_over(self) -> bool:
        return all(each.finish_reason or each.cancelled for each in self.requests)


class Runner:
    """Call it from the event loop's thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self.max_queue = engine, max_queue
        self._core = engine.core
        self.metrics = Metrics(self._core)
        self._jobs: set[Job] = set()
        self._lock = threading.Lock()  # over `_jobs`
        self._preparing = 0  # requests that are being parsed and tokenized
        self._refusal: ApiError | None = None
        self._next_wake = 0.0

    @property
    def failure(self) -> str | None:
        """Why the engine died."""
        return self._core.failure

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._core.start(self._report)

    def stop(self) -> None:
        self._core.close()

    def give_up(self) -> None:
        """The time to drain is over."""
        message = "The server was shut down before it could finish. Try again."
        self._refusal = ApiError(503, message, code="shutting_down")
        with self._lock:
            for job in self._jobs:
                job.refusal = None if job.is_over else self._refusal
                job.changed.set()

    @contextmanager
    def place_held(self) -> Iterator[None]:
        """A request counts towards the queue while it is prepared, which can take seconds."""
        self.check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def check_alive(self) -> None:
        if self._refusal:
            raise self._refusal
        if self.failure:
            raise ApiError(503, self.failure, code="engine_dead")

    def check_room(self, count: int) -> None:
        self.check_alive()
        if count > self.max_queue:
            raise ApiError(
                400, f"This server takes at most {self.max_queue} completions at once.", "n"
            )
        with self._lock:
            jobs = list(self._jobs)
        active = sum(
            not (each.finish_reason or each.cancelled) for job in jobs for each in job.requests
        )
        if active + self._preparing + count > self.max_queue:
            message = f"The queue is full, at {self.max_queue} completions. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def submit(self, job: Job) -> None:
        self.check_room(len(job.requests))
        with self._lock:
            try:
                self._core.submit(job.requests)
            except AnybitError as error:  # it has just died
                raise ApiError(503, str(error), code="engine_dead") from error
            self._jobs.add(job)

    def cancel(self, job: Job) -> None:
        """Frees what is left of it."""
        if not job.is_over:
            self._core.cancel(job.requests)

    def _report(self) -> None:
        """On the engine's thread."""
        now, metrics, events, made = time.monotonic(), self.metrics, [], 0
        if is_due := now >= self._next_wake:
            self._next_wake = now + _WAKE_SECONDS
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            is_over, tokens = job.is_over, sum(each.generated for each in job.requests)
            is_first = tokens and not job.tokens_seen
            if is_first:
                metrics.first_token.observe(now - job.accepted)
            if is_over or is_first or (is_due and tokens > job.tokens_seen):
                made, job.tokens_seen = made + tokens - job.tokens_seen, tokens
                events.append(job.changed)
            if is_over:
                self._retire(job, now)
        if events and not self._loop.is_closed():  # as after a second Ctrl-C
            metrics.generated_tokens.inc(made)
            self._loop.call_soon_threadsafe(_set_all, events)

    def _retire(self, job: Job, now: float) -> None:
        with self._lock:
            self._jobs.remove(job)
        self.metrics.duration.observe(now - job.accepted)
        for request in job.requests:
            self.metrics.completions.labels(request.finish_reason or "cancelled").inc()


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
