"""Drops a client that has gone quiet. uvicorn alone would keep its socket and buffers for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from anybit.serve import settings

_CHECK_SECONDS = 1


class Connection(H11Protocol):
    """It waits for the client while no request has arrived, and while a response is unsent."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._seen: object = None
        self._quiet_seconds = 0
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        self._next_check = self.loop.call_later(_CHECK_SECONDS, self._watch)
        request, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_our_turn = request is not None and not request.response_complete and not unsent
        is_quiet = not is_our_turn and self._seen == (request, unsent)
        self._seen = request, unsent
        self._quiet_seconds = self._quiet_seconds + _CHECK_SECONDS if is_quiet else 0
        if self._quiet_seconds >= settings.PATIENCE_SECONDS:
            self.transport.abort()  # closing would wait for the client to read
