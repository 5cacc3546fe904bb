"""Listens, and drains on SIGTERM."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
import warnings
from collections.abc import Callable

import uvicorn

from anybit.engine.engine import Engine
from anybit.engine.parallel.ranks import launched
from anybit.errors import InputError
from anybit.serve.app import make_app
from anybit.serve.connection import Connection
from anybit.serve.runner import Runner
from anybit.serve.settings import PATIENCE_SECONDS, Settings

_FAREWELL_SECONDS = 5  # to tell the requests that draining did not finish


class _Server(uvicorn.Server):
    def __init__(self, runner: Runner, settings: Settings) -> None:
        config = uvicorn.Config(
            make_app(runner, settings),
            http=Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            # The default is just as long as OpenAI's client keeps a connection, so they would race.
            timeout_keep_alive=PATIENCE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._runner, self._drain_seconds = runner, settings.drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._runner.give_up)
        await super().shutdown(sockets)


def serve(
    load: Callable[[], Engine], settings: Settings, on_ready: Callable[[str], object]
) -> None:
    """The port is taken before `load` is called, so that a mistake in it costs no time. Of a
    split model's ranks, only the first listens."""
    if launched()[0]:
        with load() as engine:
            return engine.follow()
    with _bound(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(
                f"Anyone who can reach {host} can use this server. Set --api-key.", stacklevel=2
            )
        with load() as engine:
            server = _Server(Runner(engine, settings.max_queue), settings)
            listener.listen(server.config.backlog)
            # uvicorn raises the signal again once it has drained, and that is no failure.
            previous = signal.signal(
                signal.SIGTERM, lambda *_: setattr(server, "should_exit", True)
            )
            try:
                on_ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
                server.run([listener])
            finally:
                signal.signal(signal.SIGTERM, previous)


def _bound(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
            ) from error
        on_failure.pop_all()
    return listener
