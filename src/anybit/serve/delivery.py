"""Sends an answer as it is made, and gives up its requests if the client goes."""

import asyncio
import json
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.serve.answers import Answer
from anybit.serve.errors import ApiError
from anybit.serve.runner import Job, Runner

_QUICK_LOGPROBS = 64  # tokens' worth; writing more would hold up the event loop
_STATUSES = {"request": 400, "model": 500, "engine": 503}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


class Delivery(Response):
    def __init__(self, runner: Runner, answer: Answer) -> None:
        super().__init__()
        self._runner, self._answer = runner, answer
        self._job = Job([each.request for each in answer.choices])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._runner.submit(self._job)
        self._runner.metrics.prompt_tokens.inc(self._answer.prompt_tokens)
        sending = asyncio.create_task(self._deliver(scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not isinstance(sending.exception(), OSError):
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._runner.cancel(self._job)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        if answer.body.stream:
            return await self._stream(send)
        while not self._job.is_over and not self._error():
            await self._change()
        if error := self._error():
            return await error_response(error)(scope, receive, send)
        whole = await asyncio.to_thread(
            lambda: json_response(answer.envelope([each.whole() for each in answer.choices], True))
        )
        await whole(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        answer, ending = self._answer, b"data: [DONE]\n\n"
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not all(each.is_finished for each in answer.choices):
            await self._change()
            is_behind = sum(each.untaken_logprobs for each in answer.choices) > _QUICK_LOGPROBS
            events = await asyncio.to_thread(self._events) if is_behind else self._events()
            if error := self._error():
                ending = _event(error.body)
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
        else:
            if answer.body.stream_options.include_usage:
                ending = _event(answer.envelope([], True)) + ending
        await send({"type": "http.response.body", "body": ending})

    def _events(self) -> bytes:
        new = (found for each in self._answer.choices if (found := each.take()))
        return b"".join(_event(self._answer.envelope([each], False)) for each in new)

    async def _change(self) -> None:
        await self._job.changed.wait()
        self._job.changed.clear()

    def _error(self) -> ApiError | None:
        failed = next((each for each in self._job.requests if each.finish_reason == "error"), None)
        if failed is None:
            return self._job.refusal
        return ApiError(_STATUSES[failed.fault or "engine"], failed.error or "")


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _encoded(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def _event(body: Any) -> bytes:
    return b"data: " + _encoded(body) + b"\n\n"
