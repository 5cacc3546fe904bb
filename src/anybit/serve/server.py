"""Listens, and drains on SIGTERM."""

import contextlib
import ipaddress
import signal
import socket
import warnings
from collections.abc import Callable

import uvicorn

from anybit.engine.engine import Engine
from anybit.errors import InputError
from anybit.serve.app import make_app
from anybit.serve.settings import Settings


def serve(
    load: Callable[[], Engine], settings: Settings, on_ready: Callable[[str], object]
) -> None:
    """The port is taken before `load` is called, so that a mistake in it costs no time."""
    with _bound(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(
                f"Anyone who can reach {host} can use this server. Set --api-key.", stacklevel=2
            )
        config = uvicorn.Config(
            make_app(load(), settings),
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        listener.listen(config.backlog)
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, and that is no failure.
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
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
