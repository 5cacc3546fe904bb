"""Routes each request to its endpoint, behind the guard."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Message, Receive, Scope, Send

from anybit.serve.delivery import json_response
from anybit.serve.dialects import DIALECTS
from anybit.serve.errors import ApiError
from anybit.serve.exchange import Endpoint, Exchange, Service
from anybit.serve.guard import Guard

_PAGE = Path(__file__).parent / "page"
_PAGE_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class App:
    """An ASGI application."""

    def __init__(self, service: Service) -> None:
        self._service, self._guard = service, Guard(service.settings)
        self._open = [Endpoint("GET", "/health", _health), *_page_endpoints()]
        self.endpoints = [*self._open, Endpoint("GET", "/metrics", _metrics)]
        self.endpoints += [each for dialect in DIALECTS for each in dialect.endpoints()]
        self._routes = [(compile_path(each.path)[0], each) for each in self.endpoints]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, endpoint = Request(scope, receive), self._route(scope)
        headers = request.headers
        send = partial(self._send, send, self._guard.cors_headers(headers))
        response = None
        try:  # before anything is read
            if request.method == "OPTIONS" and "origin" in headers:
                response = Response(None, 204, self._guard.preflight_headers(headers))
            elif endpoint not in self._open:
                self._guard.check(headers)
        except ApiError as error:
            response = endpoint.refusal(error)
        await (response or Exchange(self._service, endpoint, request).serve)(scope, receive, send)

    def _route(self, scope: Scope) -> Endpoint:
        path = scope["path"]
        missing = Endpoint("", path, partial(_no_route, 404, "Not Found"))
        for pattern, endpoint in self._routes:
            if match := pattern.fullmatch(path):
                if scope["method"] in endpoint.methods:
                    scope["path_params"] = match.groupdict()
                    return endpoint
                refuse = partial(_no_route, 405, "Method Not Allowed")
                missing = Endpoint("", path, refuse, endpoint.error_body)
        return missing

    async def _send(self, send: Send, headers: Mapping[str, str], message: Message) -> None:
        if message["type"] == "http.response.start":
            self._service.metrics.responses.labels(message["status"]).inc()
            MutableHeaders(scope=message).update(headers)
        await send(message)


async def _no_route(status: int, phrase: str, exchange: Exchange) -> Response:
    request = exchange.request
    raise ApiError(status, f"{phrase}: {request.method} {request.scope['path'][:100]}")


async def _health(exchange: Exchange) -> Response:
    """It needs no key, so it gives no details."""
    if exchange.service.pool.has_died:
        return json_response({"status": "dead"}, 503)
    return json_response({"status": "ok"})


async def _metrics(exchange: Exchange) -> Response:
    registry = exchange.service.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


def _page_endpoints() -> list[Endpoint]:
    """The chat page's files are read once, so no request's path reaches the disk."""

    async def send_file(content: bytes, kind: str, exchange: Exchange) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return [
        Endpoint(
            "GET",
            "/" if file.name == "index.html" else f"/page/{file.name}",
            partial(send_file, file.read_bytes(), _PAGE_TYPES[file.suffix]),
        )
        for file in _PAGE.glob("*")
        if file.suffix in _PAGE_TYPES
    ]
