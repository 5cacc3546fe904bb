"""Sends an answer as it is made.

The engine never waits for a client: text piles up in each request, and is read from there.
"""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.serve.errors import as_api_error
from anybit.serve.generation import Writer
from anybit.serve.jobs import Job

_QUICK_LOGPROBS = 64  # tokens' worth; writing more would hold up the event loop
_KEEP_ALIVE_SECONDS = 15
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encoded(body), status, headers, "application/json")


def long_json_response(body: Mapping[str, Any], key: str, items: Iterable[Any]) -> Response:
    """With `items` as a list under `key`. Encoding holds the GIL, so they go one at a time."""
    start = _encoded({**body, key: []}).removesuffix(b"]}")
    return Response(start + b",".join(map(_encoded, items)) + b"]}", media_type="application/json")


def server_event(body: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + _encoded(body) + b"\n\n"


def _encoded(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


async def whole_answer(job: Job, writer: Writer) -> Response:
    while not job.is_over:
        await job.changed()
    answer = job.answer
    return await asyncio.to_thread(lambda: json_response(writer.whole(answer.take(), answer.usage)))


class Stream(Response):
    def __init__(self, job: Job, writer: Writer) -> None:
        super().__init__()
        self._job, self._answer, self._writer = job, job.answer, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: Iterable[bytes], is_last: bool = False) -> None:
            body = b"".join(events)
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        answer, writer, clock = self._answer, self._writer, asyncio.get_running_loop().time
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(writer.opening(answer.usage))
            written = clock()
            while not all(each.is_finished for each in answer.choices):
                events = await self._next_events(written + _KEEP_ALIVE_SECONDS)
                if events or clock() >= written + _KEEP_ALIVE_SECONDS:
                    await write(events or [writer.keep_alive()])
                    written = clock()
            ending = list(writer.closing(answer.usage))
        except Exception as error:
            ending = list(writer.failure(as_api_error(error)))
        await write(ending, is_last=True)

    async def _next_events(self, deadline: float) -> list[bytes]:
        try:
            async with asyncio.timeout_at(deadline):
                await self._job.changed()
        except TimeoutError:
            return []
        is_behind = sum(each.untaken_logprobs for each in self._answer.choices) > _QUICK_LOGPROBS
        return await asyncio.to_thread(self._events) if is_behind else self._events()

    def _events(self) -> list[bytes]:
        updates, usage = self._answer.take(), self._answer.usage
        return [event for each in updates for event in self._writer.update(each, usage)]
