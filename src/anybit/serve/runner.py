"""Steps the engine on a thread of its own, and wakes the handlers that wait for it.

The engine never waits for a client: text piles up in each request, and handlers read it from there.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from anybit.engine.engine import Engine
from anybit.engine.params import SamplingParams
from anybit.engine.scheduling.request import Request
from anybit.errors import first_line
from anybit.serve.errors import ApiError
from anybit.serve.metrics import Metrics

# Each wake takes a core from the kernels, so tokens that come faster than this share a chunk.
_WAKE_SECONDS = 0.05
_IDLE_CHECK_SECONDS = 1

_log = logging.getLogger("anybit.serve")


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
        self.metrics = Metrics(engine._batcher)
        self.failure: str | None = None  # why the engine died
        self._jobs: set[Job] = set()
        self._lock = threading.Lock()  # over `_jobs` and `failure`
        self._has_work = threading.Event()
        self._is_stopping = False
        self._preparing = 0  # requests that are being parsed and tokenized
        self._refusal: ApiError | None = None
        self._next_wake = 0.0
        self._thread = threading.Thread(target=self._work, name="anybit-engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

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
            self.check_alive()
            self._jobs.add(job)
            self.engine._batcher.submit(job.requests)
        self._has_work.set()

    def cancel(self, job: Job) -> None:
        """Frees what is left of it."""
        if not job.is_over:
            self.engine._batcher.cancel(job.requests)
            self._has_work.set()

    def _work(self) -> None:
        try:
            while not self._is_stopping:
                if self._has_work.wait(_IDLE_CHECK_SECONDS):
                    self._has_work.clear()
                    self._run_until_idle()
                elif team := self.engine._team:
                    team.check()
        except BaseException as error:
            _log.exception("The engine has died.")
            with self._lock:
                self.failure = f"The engine has died ({first_line(error)}). Restart the server."
                for request in (each for job in self._jobs for each in job.requests):
                    if not request.finish_reason:
                        request.fail(self.failure)
            self._report()

    def _run_until_idle(self) -> None:
        batcher = self.engine._batcher

        def is_done() -> bool:
            self._report()
            return batcher.is_idle or self._is_stopping

        try:
            batcher.run_until(is_done)
        except Exception:
            # That step's requests have failed. If the next step fails too, the engine is dead.
            _log.exception("A step of the engine failed.")
            self.engine._generate([0], SamplingParams(max_tokens=1))
            self._has_work.set()

    def _report(self) -> None:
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
        if events:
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
