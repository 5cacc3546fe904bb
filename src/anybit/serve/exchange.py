"""One HTTP request, as a dialect sees it: its body, its model and its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anybit.engine.encoders.inputs import Tokens
from anybit.engine.inputs import PromptTooLongError
from anybit.errors import UnsupportedModelError
from anybit.serve import settings as limits
from anybit.serve.answers import Answers
from anybit.serve.bodies import Body
from anybit.serve.delivery import Stream, json_response, whole_answer
from anybit.serve.errors import ApiError, as_api_error, openai_error
from anybit.serve.generation import Chat, Generation, Prompts, Writer
from anybit.serve.jobs import Jobs
from anybit.serve.metrics import Metrics
from anybit.serve.models.catalog import WRITERS, Kind
from anybit.serve.models.pool import LoadedModel, Pool
from anybit.serve.settings import Settings

SomeBody = TypeVar("SomeBody", bound=Body)
Result = TypeVar("Result")

_SMALL_BODY_BYTES = 2**16  # which is taken however much others hold


@dataclass
class Service:
    """What all requests share."""

    settings: Settings
    pool: Pool
    jobs: Jobs
    metrics: Metrics
    held_bytes: int = 0  # of bodies
    # For the work that takes hundreds of megabytes: decoding images, and tokenizing a book.
    heavy_work: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class Endpoint:
    """Whatever `handle` raises is sent in the shape of `error_body`."""

    method: str
    path: str  # in Starlette's syntax
    handle: Callable[["Exchange"], Awaitable[Response]]
    error_body: Callable[[ApiError], Any] = openai_error
    takes_images: bool = False  # so its body may be larger

    @property
    def methods(self) -> tuple[str, ...]:
        return ("GET", "HEAD") if self.method == "GET" else (self.method,)

    def refusal(self, error: ApiError) -> Response:
        return json_response(self.error_body(error), error.status, error.headers)


class Exchange:
    """What it takes, it holds until the response is sent or the client has gone."""

    def __init__(self, service: Service, endpoint: Endpoint, request: Request) -> None:
        self.request = request  # for its headers and its path's parameters
        self.service, self._endpoint = service, endpoint
        self._data = bytearray()
        self._until_prepared, self._until_sent = ExitStack(), AsyncExitStack()

    async def body(self, kind: type[SomeBody]) -> SomeBody:
        data, self._data = self._data, bytearray()
        return await asyncio.to_thread(kind.parse, data)

    async def model_name(self, asked: str | None, kinds: Collection[Kind] = WRITERS) -> str:
        """Checks a request's `model`, and loads nothing. Without one, it is the only one that
        suits."""
        return await self.service.pool.catalog.choose(asked, kinds)

    async def model(self, name: str) -> LoadedModel:
        pool = self.service.pool
        return await self._until_sent.enter_async_context(pool.using(pool.catalog.listing(name)))

    async def generate(self, generation: Generation, writer: Writer, stream: bool) -> Response:
        name = await self.model_name(generation.model)
        adapter = self.service.pool.catalog.listing(name).adapter(name)
        generation = replace(generation, params=replace(generation.params, adapter=adapter))
        model, answer = await self._prepared(
            name, generation.source, lambda answers: answers.prepare(generation)
        )
        self._until_prepared.close()
        assert model.core
        job = self._until_sent.enter_context(self.service.jobs.running(model.core, answer))
        return Stream(job, writer) if stream else await whole_answer(job, writer)

    async def prompt_ids(self, model: str, chat: Chat) -> list[int]:
        """What `generate` would give the model. Clients count to learn how much they must cut, so
        it may be past the context."""
        name = await self.model_name(model)
        with suppress(PromptTooLongError):
            return (await self._prepared(name, chat, lambda answers: answers.turn(chat).ids))[1]
        _, ids = await self._prepared(
            name, chat, lambda answers: answers.long_prompt_ids(chat), is_heavy=True
        )
        return ids

    async def encode(
        self, model: LoadedModel, inputs: Sequence[Tokens], run: Callable[[list[Tokens]], Any]
    ) -> list[Any]:
        """An encoder's result for each input. Other requests and models get a turn after each
        batch."""

        def step(batch: list[int]) -> Any:
            with model.turn():
                return run([inputs[index] for index in batch])

        results: dict[int, Any] = {}
        for batch in _batches(inputs, model.engine.config.max_num_tokens):
            self.service.jobs.check_open()
            rows = await asyncio.get_running_loop().run_in_executor(model.thread, step, batch)
            results.update(zip(batch, rows, strict=True))
        self.service.metrics.prompt_tokens.inc(sum(len(each.ids) for each in inputs))
        return [results[index] for index in range(len(inputs))]

    async def run_heavy(self, work: Callable[[], Result]) -> Result:
        """Off the event loop, and one at a time, even if a client leaves."""
        lock = self.service.heavy_work

        def finish(done: asyncio.Future[Result]) -> None:
            lock.release()
            done.exception()  # which nobody may be left to take

        await lock.acquire()
        future = asyncio.get_running_loop().run_in_executor(None, work)
        future.add_done_callback(finish)
        return await asyncio.shield(future)

    async def _prepared(
        self,
        name: str,
        source: Chat | Prompts,
        prepare: Callable[[Answers], Result],
        is_heavy: bool = False,
    ) -> tuple[LoadedModel, Result]:
        images = await asyncio.to_thread(source.checked_images) if isinstance(source, Chat) else []
        model = await self.model(name)
        listing = model.listing
        run: Any = self.run_heavy if is_heavy or (images and listing.sees) else asyncio.to_thread
        try:
            return model, await run(lambda: prepare(model.answers[listing.adapter(name)]))
        except UnsupportedModelError:
            if not images or model.engine.route != "native" or listing.config.route:
                raise
        model = await self.service.pool.move_to_eager(model)
        return model, await run(lambda: prepare(model.answers[listing.adapter(name)]))

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._until_sent:
            self._until_sent.enter_context(self._until_prepared)
            try:
                if self._endpoint.method == "POST":
                    await self._read_body()
            except ApiError as error:
                return await self._endpoint.refusal(error)(scope, receive, send)
            answering = asyncio.create_task(self._answer(scope, receive, send))
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                answering.cancel()
                with suppress(asyncio.CancelledError, OSError):
                    await answering

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._endpoint.method == "POST":
                self._until_prepared.enter_context(self.service.jobs.place_held())
            response = await self._endpoint.handle(self)
        except Exception as error:
            response = self._endpoint.refusal(as_api_error(error))
        self._until_prepared.close()
        await response(scope, receive, send)

    async def _read_body(self) -> None:
        service = self.service
        most = limits.MAX_IMAGE_BODY_BYTES if self._endpoint.takes_images else limits.MAX_BODY_BYTES
        too_large = f"The body is over the limit of {most >> 20} MiB. Shorten it."
        if int(self.request.headers.get("content-length", 0)) > most:
            raise ApiError(413, too_large)
        size = 0

        def release() -> None:
            service.held_bytes -= size

        self._until_prepared.callback(release)
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                async for chunk in self.request.stream():
                    self._data += chunk
                    size += len(chunk)
                    service.held_bytes += len(chunk)
                    if size > most:
                        raise ApiError(413, too_large)
                    if size > _SMALL_BODY_BYTES and service.held_bytes > limits.MAX_HELD_BYTES:
                        message = "Too many large requests are waiting. Try again shortly."
                        raise ApiError(429, message, code="queue_full")
        except (TimeoutError, ClientDisconnect) as error:
            message = f"The body did not arrive within {limits.PATIENCE_SECONDS} s."
            raise ApiError(408, message) from error


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _batches(inputs: Sequence[Tokens], most_tokens: int) -> Iterator[list[int]]:
    """Of like lengths, since the eager route pads them."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(inputs)), key=lambda index: len(inputs[index].ids)):
        if batch and tokens + len(inputs[index].ids) > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += len(inputs[index].ids)
    if batch:
        yield batch
