"""Shares a device between models.

Each model's kernels take all the cores and wait for each other by spinning, so two at once are far
slower than two in turn.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 0.05  # of a turn
_GRACE_SECONDS = 0.005  # between two steps of one turn


class Turns:
    """Busy threads get equal time, not equal steps: a turn lasts as long as the step before it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[int] = deque()
        self._owner = 0
        self._is_stepping = False
        self._turn_ends = self._step_ended = self._step_seconds = 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._changed:
            self._take(threading.get_ident())
            self._is_stepping = True
        start = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._is_stepping, self._step_ended = False, time.monotonic()
                self._step_seconds = self._step_ended - start
                self._changed.notify_all()

    def _take(self, thread: int) -> None:
        if self._owner == thread and time.monotonic() < self._turn_ends:
            return
        self._waiting.append(thread)
        while True:
            left = min(self._turn_ends, self._step_ended + _GRACE_SECONDS) - time.monotonic()
            is_next = self._waiting[0] == thread and not self._is_stepping
            if is_next and left <= 0:
                break
            self._changed.wait(left if is_next else None)
        self._owner = self._waiting.popleft()
        self._turn_ends = time.monotonic() + max(_LEAST_SECONDS, self._step_seconds)
