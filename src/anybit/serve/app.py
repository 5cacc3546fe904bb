"""The routes, and the guard in front of them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anybit.engine.engine import Engine
from anybit.engine.inputs import PromptTooLongError
from anybit.errors import InputError
from anybit.serve import settings as limits
from anybit.serve.answers import Answer, Answers
from anybit.serve.bodies import Body, ChatBody, CompletionBody
from anybit.serve.delivery import Delivery, error_response, json_response
from anybit.serve.errors import ApiError
from anybit.serve.runner import Runner
from anybit.serve.settings import Settings

SomeBody = TypeVar("SomeBody", bound=Body)


def make_app(runner: Runner, settings: Settings) -> ASGIApp:
    engine, answers = runner.engine, _answers(runner.engine, settings)
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "anybit",
        "max_model_len": engine.config.max_seq_len,
    }
    cards = {settings.name: card} | {
        name: card | {"id": name, "parent": settings.name} for name in engine.config.adapters
    }

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        runner.start()
        yield
        runner.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    def check_model(name: str) -> None:
        if name not in cards:
            known = ", ".join(map(repr, cards))
            message = f"There is no model {name[:100]!r}. This server has {known}."
            raise ApiError(404, message, "model", "model_not_found")

    async def respond(
        request: Request, kind: type[SomeBody], prepare: Callable[[Answers, SomeBody], Answer]
    ) -> Response:
        data = await _read_body(request)
        with runner.place_held():
            body = await asyncio.to_thread(kind.parse, data)
            check_model(body.model)
            return Delivery(runner, await asyncio.to_thread(prepare, answers[body.model], body))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, CompletionBody, Answers.complete)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await respond(request, ChatBody, Answers.chat)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return json_response(cards[name])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        # It needs no key, so it gives no details.
        return (
            json_response({"status": "dead"}, 503)
            if runner.failure
            else json_response({"status": "ok"})
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(runner.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return _guarded(app, settings.api_key, runner)


def _answers(engine: Engine, settings: Settings) -> dict[str, Answers]:
    """By the name that requests give as their model."""
    adapters = {settings.name: None} | {each: each for each in engine.config.adapters}
    return {name: Answers(engine, each, settings.tool_format) for name, each in adapters.items()}


def _guarded(app: ASGIApp, api_key: str | None, runner: Runner) -> ASGIApp:
    """Checks the key before anything is read or routed, and counts responses."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                runner.metrics.responses.labels(message["status"]).inc()
            await send(message)

        if scope["type"] != "lifespan" and api_key is not None and scope["path"] != "/health":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode("latin-1"), api_key.encode()
            ):
                error = ApiError(
                    401,
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                    code="invalid_api_key",
                )
                return await error_response(error)(scope, receive, send_counted)
        await app(scope, receive, send_counted)

    return guard


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(
        413, f"The body is over the limit of {limits.MAX_BODY_BYTES >> 20} MiB. Shorten it."
    )
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.PATIENCE_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limits.MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(
            408, f"The body did not arrive within {limits.PATIENCE_SECONDS} s."
        ) from error
    return bytes(data)


async def _explain(request: Request, error: Any) -> Response:
    if isinstance(error, InputError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
        error = ApiError(400, str(error), code=code)
    elif isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:100]}"
        )
    elif not isinstance(error, ApiError):  # Starlette raises it again, for the log
        error = ApiError(500, "The server failed. Its log has the cause.")
    return error_response(error)
