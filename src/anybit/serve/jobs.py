"""The one queue of all models: admits requests, and follows those that an engine runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from anybit.engine.core import Core
from anybit.engine.watch import Watch
from anybit.errors import AnybitError, InputError
from anybit.serve.answers import Answer
from anybit.serve.errors import ApiError
from anybit.serve.metrics import Metrics

_STATUSES = {"request": 400, "model": 500, "engine": 503}


class Job:
    """An answer that an engine is writing."""

    def __init__(self, answer: Answer, watch: Watch, metrics: Metrics) -> None:
        self.answer = answer
        self.is_over = False  # as of the last change
        self._watch, self._metrics = watch, metrics
        self._accepted, self._counted_tokens = time.monotonic(), 0
        self._refusal: ApiError | None = None

    @property
    def unfinished(self) -> int:
        return sum(not each.finish_reason for each in self.answer.requests)

    async def changed(self) -> None:
        """Waits for more of the answer. Raises the reason if it will not be finished."""
        if self.unfinished and not self._refusal:
            await self._watch.changed()
        self.is_over = not self.unfinished
        self._count_tokens()
        for request in self.answer.requests:
            if request.finish_reason == "error":
                raise ApiError(_STATUSES[request.fault or "engine"], request.error or "")
        if self._refusal and not self.is_over:
            raise self._refusal

    def refuse(self, refusal: ApiError) -> None:
        self._refusal = refusal
        self._watch.wake()

    def count_end(self) -> None:
        self._count_tokens()
        self._metrics.duration.observe(time.monotonic() - self._accepted)
        for request in self.answer.requests:
            self._metrics.completions.labels(request.finish_reason or "cancelled").inc()

    def _count_tokens(self) -> None:
        tokens = self.answer.usage.generated_tokens
        if tokens and not self._counted_tokens:
            self._metrics.first_token.observe(time.monotonic() - self._accepted)
            self._metrics.cached_tokens.inc(self.answer.usage.cached_tokens)
        self._metrics.generated_tokens.inc(tokens - self._counted_tokens)
        self._counted_tokens = tokens


class Jobs:
    """Call it from the event loop's thread."""

    def __init__(self, max_queue: int, metrics: Metrics) -> None:
        self._max_queue, self._metrics = max_queue, metrics
        self._running: set[Job] = set()
        self._preparing = 0
        self._refusal: ApiError | None = None

    def give_up(self) -> None:
        """The time to drain is over."""
        message = "The server was shut down before it could finish. Try again."
        self._refusal = ApiError(503, message, code="shutting_down")
        for job in self._running:
            job.refuse(self._refusal)

    @contextmanager
    def place_held(self) -> Iterator[None]:
        """A request counts while it is parsed, tokenized or embedded, and while its model loads."""
        self.check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def check_open(self) -> None:
        if self._refusal:
            raise self._refusal

    def check_room(self, count: int) -> None:
        self.check_open()
        if count > self._max_queue:
            message = f"This server takes at most {self._max_queue} completions at once."
            raise ApiError(400, message, "n")
        active = self._preparing + sum(each.unfinished for each in self._running)
        if active + count > self._max_queue:
            message = f"The queue is full, at {self._max_queue} completions. Try again shortly."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def running(self, core: Core, answer: Answer) -> Iterator[Job]:
        """Leaving it frees what is left of the answer."""
        self.check_room(len(answer.choices))
        watch = Watch(core, answer.requests)
        try:
            watch.start()
        except InputError:
            raise
        except AnybitError as error:
            raise ApiError(503, str(error), code="engine_dead") from error
        self._running.add(job := Job(answer, watch, self._metrics))
        self._metrics.prompt_tokens.inc(answer.usage.prompt_tokens)
        try:
            yield job
        finally:
            self._running.remove(job)
            watch.cancel()
            job.count_end()
