"""Keeps ranks in step. Rank 0 schedules and samples, and the others repeat its steps.

Each rank has a thread for it. Rank 0's sends a heartbeat every second, so that waiting is never
taken for loss, and a loss is noticed while waiting. The others' do all their work.
"""

import atexit
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anybit.engine.core import interrupts_deferred
from anybit.engine.parallel.ranks import Ranks
from anybit.errors import AnybitError, InputError, first_line
from anybit.ir.step import Chunk, Extras, GraphRunnable

_HEARTBEAT_SECONDS = 1
_MOST_UNREAD = 4096  # results, since a script may call the engine on rank 0 alone


class Lockstep:
    """A program whose steps run on every rank."""

    def __init__(self, ranks: Ranks, program: GraphRunnable) -> None:
        self.is_leader = ranks.rank == 0
        self.failure: BaseException | None = None
        self.section_seconds: dict[str, float] | None = None
        self._ranks, self._program = ranks, program
        self._sending = threading.Lock()
        self._ending = threading.Event()
        self._results: deque[list[Any]] = deque(maxlen=_MOST_UNREAD)
        self._changed = threading.Condition()
        self._is_over = self._was_reported = False
        self._thread = threading.Thread(target=self._work, name="anybit-ranks", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def run(
        self,
        chunks: Sequence[Chunk],
        adapters: Sequence[int] = (),
        embeddings: Tensor | None = None,
    ) -> NDArray[np.float32]:
        shape = None if embeddings is None else list(embeddings.shape)
        with self._broadcasting():
            self._ranks.broadcast(["step", chunks, adapters, shape])
            given = self._ranks.broadcast_floats(shape, embeddings) if shape else None
            return self._program.run(chunks, adapters, given)

    def run_on_leader(self, call: int, action: Callable[[], Any]) -> Any:
        """Rank 0 runs `action`, and all return its result. `call` must be the same on all."""
        if not self.is_leader:
            return self._next_result(call)
        try:
            result = action()
        except BaseException as error:
            with suppress(AnybitError), self._broadcasting():
                kind = "refusal" if isinstance(error, InputError) else "failure"
                self._ranks.broadcast([kind, call, first_line(error)])
            self._was_reported = bool(self.failure)
            raise
        with self._broadcasting():
            self._ranks.broadcast(["result", call, result])
        return result

    def follow(self) -> None:
        """Waits until rank 0 is done. torchrun signals every rank, and rank 0 needs the others
        until it has drained, so they ignore it."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        handlers = {each: signal.signal(each, signal.SIG_IGN) for each in numbers}
        with self._changed:
            self._changed.wait_for(lambda: self._is_over)
        for each, handler in handlers.items():
            signal.signal(each, handler)
        self.check()

    def end_soon(self) -> None:
        """On rank 0, ends all ranks at the next heartbeat."""
        self._ending.set()

    def close(self, has_crashed: bool = False) -> None:
        """A rank stays while rank 0 may need it, unless its own script has crashed."""
        self.end_soon()
        if self.is_leader or not has_crashed:
            self._thread.join()
        if self.failure and not (
            self._was_reported or self.is_leader or self._ranks.were_destroyed
        ):
            self._was_reported = True
            warnings.warn(first_line(self.failure), stacklevel=1)

    def check(self) -> None:
        if error := self.failure:
            self._was_reported = True
            if isinstance(error, AnybitError):
                raise type(error)(*error.args) from error.__cause__
            raise AnybitError(
                f"A step failed on rank {self._ranks.rank} ({first_line(error)}), so the ranks "
                "are out of step. Start them all again."
            ) from error

    @contextmanager
    def _broadcasting(self) -> Iterator[None]:
        with interrupts_deferred(), self._sending:
            self.check()
            if self._is_over:
                raise AnybitError("The ranks have ended, since rank 0 is closing.")
            try:
                yield
            except BaseException as error:  # the others may be anywhere in the step
                self.failure = error
                raise

    def _next_result(self, call: int) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._results or self._is_over)
            if not self._results:
                self.check()
                raise InputError(
                    "Rank 0 ended without this call. Make the same calls on all ranks."
                )
            if len(self._results) == _MOST_UNREAD:
                raise InputError(f"This rank is over {_MOST_UNREAD:,} results behind rank 0.")
            kind, theirs, value = self._results.popleft()
        if theirs != call:
            raise InputError(
                "Rank 0 was given other prompts. Make the same calls on all ranks, in one order."
            )
        if kind != "result":
            raise InputError(value) if kind == "refusal" else AnybitError(f"On rank 0: {value}")
        return value

    def _work(self) -> None:
        try:
            self._lead() if self.is_leader else self._repeat()
        except Exception as error:
            self.failure = self.failure or error
        finally:
            with self._sending, self._changed:
                self._is_over = True
                self._changed.notify_all()
            self._ranks.leave()
            del self._program

    def _lead(self) -> None:
        while not self._is_over:
            is_last = self._ending.wait(_HEARTBEAT_SECONDS)
            with self._sending:
                if self.failure:
                    return
                self._ranks.broadcast(["end" if is_last else "heartbeat"])
                self._ranks.barrier()
                self._is_over = is_last

    def _repeat(self) -> None:
        while True:
            match self._ranks.broadcast():
                case ["step", chunks, adapters, shape]:
                    given = self._ranks.broadcast_floats(shape) if shape else None
                    chunks = [(*each[:4], *(Extras(*x) for x in each[4:])) for each in chunks]
                    self._program.run(chunks, adapters, given)
                case ["heartbeat"]:
                    self._ranks.barrier()
                case ["end"]:
                    return self._ranks.barrier()
                case result:
                    with self._changed:
                        self._results.append(result)
                        self._changed.notify_all()

    def _at_exit(self) -> None:
        self.close(has_crashed=hasattr(sys, "last_value"))
