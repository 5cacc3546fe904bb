"""The engine's core: takes requests, runs steps for all of them, and cancels them.

It steps any `Runnable`, and does not know what that runs on. Whoever waits for a result runs the
next step, so it needs no thread. For callers that cannot wait, `listen` gives it one.
"""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import cast

import torch
from torch import Tensor

from anybit.engine.decoding.sampler import Logits
from anybit.engine.decoding.speculation import Speculator
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler, Work
from anybit.engine.scheduling.sequence import Sequence
from anybit.errors import AnybitError, InputError, first_line
from anybit.ir.step import EMBEDDED, Chunk, Extras, GraphRunnable, Runnable

CLOSED = "The engine is closed. Load it again."
_IDLE_CHECK_SECONDS = 1

_log = logging.getLogger("anybit.engine")


class Core:
    """Any thread may call any method."""

    def __init__(
        self,
        program: Runnable,
        scheduler: Scheduler,
        speculator: Speculator | None = None,
        check_program: Callable[[], object] = lambda: None,
    ) -> None:
        """`check_program` raises if the program has broken between steps, as by a lost rank."""
        self.program = program
        self.scheduler = scheduler
        self.steps = 0
        self.computed_tokens = 0
        self.failure: str | None = None  # why it takes no more requests
        self._speculator = speculator
        self._check_program = check_program
        self._requests: dict[Sequence, Request] = {}
        self._inbox: deque[Request] = deque()  # to start or to cancel
        self._turn = threading.Condition()
        self._busy = 0  # the thread whose turn it is
        self._has_work = threading.Event()
        self._thread: threading.Thread | None = None
        self._first_submitter = 0  # a thread
        scheduler.expects_newcomers = False  # until a second thread shows up
        self._listeners: set[Callable[[], object]] = set()
        self._stays = False  # its thread, even with no listener
        self._device_turn: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._inbox

    def submit(self, requests: Iterable[Request]) -> None:
        """Steps are shared fairly between calls, and one call's requests start in order.

        A request with spans needs a program that takes embeddings.
        """
        requests, most, caller = list(requests), self.scheduler.max_num_tokens, object()
        for request in requests:
            request.sequence.caller = caller
        for span in (span for each in requests for span in each.sequence.spans):
            if span.bidirectional and (length := span.end - span.start) > most:
                raise InputError(
                    f"This model reads an image's {length:,} tokens in one step, but "
                    f"max_num_tokens is {most:,}. Raise it."
                )
        with self._turn:
            if self.failure:
                raise AnybitError(self.failure)
            self._inbox.extend(requests)
            self._first_submitter = self._first_submitter or threading.get_ident()
            if self._first_submitter != threading.get_ident():
                self.scheduler.expects_newcomers = True
        self._has_work.set()

    def cancel(self, requests: Iterable[Request]) -> None:
        """Frees their blocks now, or after the step that another thread is running."""
        for request in requests:
            if not request.finish_reason:
                request.cancelled = True
                self._inbox.append(request)
        with interrupts_deferred():
            self._try_turn(lambda: None)
        self._has_work.set()

    def step(self) -> bool:
        """Advances every running request. False if another thread is doing so.

        If it raises, every request that was submitted has failed, and the core is empty.
        """
        return self._step_until(lambda: True)

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            if not self._step_until(done):
                with self._turn:
                    if self._busy and not done():
                        self._turn.wait()

    def run(self, requests: list[Request]) -> None:
        """Returns when all have finished. An exception cancels them."""
        try:
            self.submit(requests)
            for request in requests:
                self.run_until(lambda: request.finish_reason)  # noqa: B023
        finally:
            self.cancel(requests)

    def listen(self, on_change: Callable[[], object]) -> None:
        """While anyone listens, it steps on a thread of its own. `on_change` is called, on any
        thread, whenever a request may have advanced or ended."""
        with self._turn:
            self._listeners.add(on_change)
            self._start_thread()

    def stop_listening(self, on_change: Callable[[], object]) -> None:
        self._listeners.discard(on_change)

    def resume(self) -> None:
        """Tells its thread that a paused request may go on."""
        self._has_work.set()

    def start(self, turn: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        """Keeps its thread until `close`, so that a lost rank is noticed while it is idle.

        The thread holds a `turn` during each step, by which several cores can share a device.
        """
        with self._turn:
            self._stays, self._device_turn = True, turn
            self._start_thread()

    def _start_thread(self) -> None:
        self.scheduler.expects_newcomers = True
        if not (self._thread or self.failure):
            self._thread = threading.Thread(target=self._work, name="anybit-engine", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Waits for the present step, fails what is unfinished, and lets go of the program."""
        if self._busy == threading.get_ident():
            raise AnybitError("The engine cannot close from within its own step.")
        self._end(CLOSED)
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()
        self._notify()
        self._speculator = None
        vars(self).pop("program", None)

    def _end(self, reason: str) -> None:
        with self._turn:
            self.failure = self.failure or reason
            self._turn.wait_for(lambda: not self._busy)
            self._requests |= {each.sequence: each for each in self._inbox.copy()}
            self._inbox.clear()
            self._fail_all(self.failure)
            self._turn.notify_all()
        self._has_work.set()

    def _work(self) -> None:
        try:
            while not self.failure:
                if not self._has_work.wait(_IDLE_CHECK_SECONDS):
                    self._check_program()
                    with self._turn:
                        if not (self._listeners or self._stays):
                            self._thread = None
                            return
                    continue
                self._has_work.clear()
                try:
                    self._run_in_background()
                except Exception:
                    _log.exception("A step of the engine failed.")
                    self._try_turn(self._trial_step)
                    self._has_work.set()
        except BaseException as error:
            _log.exception("The engine has died.")
            self._end(f"The engine has died ({first_line(error)}). Start it again.")
        self._notify()

    def _run_in_background(self) -> None:
        """Until every request is over or paused."""
        while True:
            with self._turn:  # another thread's step leaves the requests in flux
                self._turn.wait_for(lambda: not self._busy)
                unpaused = (each for each in self._requests if not each.is_paused())
                can_advance = bool(self._inbox or next(unpaused, None))
            if self.failure or not can_advance:
                return self._notify()  # of requests that failed or were cancelled
            with self._device_turn():
                self.step()

    def _notify(self) -> None:
        for on_change in self._listeners.copy():
            on_change()

    def _trial_step(self) -> None:
        """After a failed step, tells a passing fault from a dead engine."""
        if not self.scheduler.running:
            self.scheduler.distrust(())  # since this writes to the first page and slot
            self.program.run([([0], 0, [0], 1)], [0])

    def _step_until(self, done: Callable[[], object]) -> bool:
        """Runs one step or more. False if it stopped for want of a turn."""
        with interrupts_deferred() as interrupts:  # for each step, it would slow a small model
            while self._try_turn(self._step):
                self._notify()
                if interrupts or done():
                    return True
        return False

    def _try_turn(self, action: Callable[[], None]) -> bool:
        """On the main thread, interrupts must be deferred."""
        with self._turn:
            if self._busy or self.failure:
                return False
            self._busy = threading.get_ident()
        try:
            self._read_inbox()
            action()
            self._read_inbox()
        except BaseException as error:  # a step broke off, so its bookkeeping is unsound
            self._fail_all(f"The engine's step failed: {first_line(error)}")
            raise
        finally:
            with self._turn:
                self._busy = 0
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

    def _fail_all(self, reason: str) -> None:
        for request in self._requests.values():
            if not request.finish_reason:
                request.fail(reason)
        self._requests = {}
        self.scheduler.clear()

    def _step(self) -> None:
        speculator = self._speculator
        batch = self.scheduler.schedule(self._wanted_guesses)
        if not batch:
            return
        guesses = [speculator.guess(work) if speculator else [] for work in batch]
        given: list[Tensor] = []
        chunks = [_chunk(work, own, given) for work, own in zip(batch, guesses, strict=True)]
        adapters, start = [work.sequence.adapter for work in batch], time.perf_counter()
        if given:
            logits = cast(GraphRunnable, self.program).run(chunks, adapters, torch.cat(given))
        else:
            logits = self.program.run(chunks, adapters)
        seconds, row = time.perf_counter() - start, 0
        tokens = sum(len(chunk[0]) for chunk in chunks)
        suspect: list[int] = []
        for work, guessed, chunk in zip(batch, guesses, chunks, strict=True):
            if self._accept(work, guessed, logits[row : row + chunk[3]]).fault == "model":
                suspect += chunk[2]
            row += chunk[3]
        if suspect:
            self.scheduler.distrust(set(suspect))
        self.scheduler.observe(time.perf_counter() - start)
        self.steps += 1
        self.computed_tokens += tokens
        if speculator:
            speculator.observe_step(tokens, seconds, all(work.count == 1 for work in batch))

    def _wanted_guesses(self, sequence: Sequence) -> int:
        if self._speculator is None:
            return 0
        wanted = self._speculator.wanted(sequence, len(self.scheduler.running))
        return min(wanted, max(0, self._requests[sequence].remaining - 1))

    def _accept(self, work: Work, guesses: list[int], logits: Logits) -> Request:
        request, kept = self._requests[work.sequence], 0
        if scored := work.scored:
            request.score(logits[:scored])
        for row in () if request.finish_reason else logits[scored:]:
            token = request.extend(row)
            if token is None or guesses[kept : kept + 1] != [token]:
                break
            kept += 1
        self.scheduler.advance(work.sequence, work.count + kept)
        if self._speculator:
            self._speculator.observe_guesses(work.sequence, len(guesses), kept)
        if request.finish_reason:
            self.scheduler.remove(self._requests.pop(work.sequence).sequence)
        return request


def _chunk(work: Work, guesses: list[int], given: list[Tensor]) -> Chunk:
    """Appends the embeddings of its EMBEDDED tokens to `given`."""
    sequence, extras, start = work.sequence, work.extras, work.sequence.computed
    tokens = sequence.tokens[start : start + work.count] + guesses
    if extras and len(guesses) < work.spare:
        extras = extras._replace(saves=[each for each in extras.saves if each[0] <= len(tokens)])
    if sequence.spans or sequence.positions:
        end, together = start + len(tokens), []
        for span in sequence.spans_in(start, end):
            low, high = max(start, span.start), min(end, span.end)
            tokens[low - start : high - start] = [EMBEDDED] * (high - low)
            given.append(span.embeddings[low - span.start : high - span.start])
            together += [(low, high)] * span.bidirectional
        if (positions := sequence.positions_in(start, end)) or together:
            extras = (extras or Extras())._replace(positions=positions, spans=together)
    outputs = work.scored + (1 + len(guesses) if work.samples else 0)
    chunk = tokens, start, sequence.blocks, outputs
    return chunk if extras is None else (*chunk, extras)


@contextmanager
def interrupts_deferred() -> Iterator[list[FrameType | None]]:
    """Ctrl-C waits for the end of the step, so that it spoils no other request. Yields a list of
    the interrupts that wait."""
    pending: list[FrameType | None] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield pending
        return
    signal.signal(signal.SIGINT, lambda number, frame: pending.append(frame))
    try:
        yield pending
    finally:
        signal.signal(signal.SIGINT, handler)
    if pending:
        handler(signal.SIGINT, pending[0])
