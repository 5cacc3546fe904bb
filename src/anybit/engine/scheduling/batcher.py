"""Runs steps for all requests. It has no thread: whoever waits for a result runs the next step."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from anybit.engine.decoding.sampler import Logits
from anybit.engine.decoding.speculation import Speculator
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler, Sequence, Work
from anybit.errors import first_line
from anybit.ir.step import Chunk, Runnable


class Batcher:
    def __init__(
        self,
        program: Runnable,
        new_scheduler: Callable[[], Scheduler],
        speculator: Speculator | None,
    ) -> None:
        self.program = program
        self.scheduler = new_scheduler()
        self.steps = 0
        self.computed_tokens = 0
        self._new_scheduler = new_scheduler
        self._speculator = speculator
        self._requests: dict[Sequence, Request] = {}
        self._inbox: deque[Request] = deque()  # to start or to cancel; any thread may append
        self._turn = threading.Condition()
        self._busy = False

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._inbox

    def submit(self, requests: Iterable[Request]) -> None:
        self._inbox.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Frees their blocks now, or after the step that another thread is running."""
        for request in requests:
            if not request.finish_reason:
                request.cancelled = True
                self._inbox.append(request)
        self._try_turn(lambda: None)

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            if not self._try_turn(self._step):
                with self._turn:
                    if self._busy and not done():
                        self._turn.wait()

    def _try_turn(self, action: Callable[[], None]) -> bool:
        with interrupts_deferred():
            with self._turn:
                if self._busy:
                    return False
                self._busy = True
            try:
                self._read_inbox()
                action()
                self._read_inbox()
            except BaseException as error:
                self._start_afresh(error)
                raise
            finally:
                with self._turn:
                    self._busy = False
                    self._turn.notify_all()
        return True

    def _read_inbox(self) -> None:
        while self._inbox:
            request = self._inbox.popleft()
            if not request.cancelled:
                self._requests[request.sequence] = request
                self.scheduler.add(request.sequence)
            elif self._requests.pop(request.sequence, None):
                self.scheduler.remove(request.sequence)

    def _start_afresh(self, error: BaseException) -> None:
        """A step broke off, so its bookkeeping cannot be trusted."""
        for request in self._requests.values():
            request.fail(f"The engine's step failed: {first_line(error)}")
        self._requests, self.scheduler = {}, self._new_scheduler()

    def _step(self) -> None:
        speculator = self._speculator
        batch = self.scheduler.schedule(self._wanted_guesses)
        if not batch:
            return
        guesses = [speculator.guess(work) if speculator else [] for work in batch]
        chunks = list(map(_chunk, batch, guesses))
        start = time.perf_counter()
        logits = self.program.run(chunks, [work.sequence.adapter for work in batch])
        seconds, row = time.perf_counter() - start, 0
        tokens = sum(len(chunk[0]) for chunk in chunks)
        for work, guessed, (_, _, _, outputs) in zip(batch, guesses, chunks, strict=True):
            self._accept(work, guessed, logits[row : row + outputs])
            row += outputs
        self.steps += 1
        self.computed_tokens += tokens
        if speculator:
            speculator.observe_step(tokens, seconds, all(work.count == 1 for work in batch))

    def _wanted_guesses(self, sequence: Sequence) -> int:
        if self._speculator is None:
            return 0
        wanted = self._speculator.wanted(sequence, len(self.scheduler.running))
        return min(wanted, self._requests[sequence].remaining - 1)

    def _accept(self, work: Work, guesses: list[int], logits: Logits) -> None:
        request, kept = self._requests[work.sequence], 0
        for row in logits:
            token = request.extend(row)
            if token is None or guesses[kept : kept + 1] != [token]:
                break
            kept += 1
        self.scheduler.advance(work.sequence, work.count + kept)
        if self._speculator:
            self._speculator.observe_guesses(work.sequence, len(guesses), kept)
        if request.finish_reason:
            self.scheduler.remove(self._requests.pop(work.sequence).sequence)


def _chunk(work: Work, guesses: list[int]) -> Chunk:
    sequence = work.sequence
    tokens = sequence.tokens[sequence.computed : sequence.computed + work.count] + guesses
    return tokens, sequence.computed, sequence.blocks, 1 + len(guesses) if work.samples else 0


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C waits for the end of the step, so that it spoils no other request."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    signal.signal(signal.SIGINT, lambda number, frame: pending.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pending:
        handler(signal.SIGINT, pending[0])
