"""Follows requests from an event loop, while the core's own thread runs their steps."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Self

from anybit.engine.core import Core
from anybit.engine.scheduling.request import Request

# Each wake takes a core from the kernels, so tokens that come faster than this share one.
_WAKE_SECONDS = 0.05


class Watch:
    """One caller's requests. Make it and call it on the event loop's thread.

    As a context manager, it starts them and then cancels what is unfinished.
    """

    def __init__(self, core: Core, requests: Iterable[Request]) -> None:
        self.requests = list(requests)
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._reported_tokens = 0
        self._reported_tick: int | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    @property
    def is_over(self) -> bool:
        return all(each.finish_reason or each.cancelled for each in self.requests)

    def start(self) -> None:
        self._core.listen(self._report)
        try:
            self._core.submit(self.requests)
        except BaseException:
            self._core.stop_listening(self._report)
            raise

    def cancel(self) -> None:
        self._core.stop_listening(self._report)
        if not self.is_over:
            self._core.cancel(self.requests)
        self.wake()

    async def changed(self) -> None:
        """Returns once there are new tokens, or the requests are over."""
        await self._changed.wait()
        if not self.is_over:
            self._changed.clear()

    def wake(self) -> None:
        """Ends the wait in `changed`."""
        self._changed.set()

    def _report(self) -> None:
        """On the thread that ran a step."""
        is_over, tokens = self.is_over, sum(each.generated for each in self.requests)
        if is_over:
            self._core.stop_listening(self._report)
        elif tokens == self._reported_tokens or not self._is_due():
            return
        self._reported_tokens, self._reported_tick = tokens, _tick()
        with contextlib.suppress(RuntimeError):  # the loop has closed, as after a second Ctrl-C
            self._loop.call_soon_threadsafe(self.wake)

    def _is_due(self) -> bool:
        return self._reported_tick != _tick() or any(
            each.sequence.is_paused() for each in self.requests
        )


def _tick() -> int:
    """The same for all watches, so that they wake together."""
    return int(time.monotonic() / _WAKE_SECONDS)
