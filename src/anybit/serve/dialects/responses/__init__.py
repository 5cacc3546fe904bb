"""OpenAI's /v1/responses."""

import asyncio
from functools import partial

from starlette.responses import Response

from anybit.engine.inputs import PromptTooLongError
from anybit.serve.delivery import json_response
from anybit.serve.dialects.agents import choose_model
from anybit.serve.dialects.responses.body import ResponsesBody
from anybit.serve.dialects.responses.store import Store
from anybit.serve.dialects.responses.writer import ResponseWriter, responses_error
from anybit.serve.errors import as_api_error, unsupported
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.generation import Chat, Generation, Usage


async def _read(
    store: Store, exchange: Exchange, body: ResponsesBody
) -> tuple[str, Chat, ResponseWriter]:
    model, sees = await choose_model(exchange, body.model)

    def read() -> tuple[str, Chat, ResponseWriter]:
        thread = store.thread(body.previous_response_id, body.items())
        tools = body.toolbox(thread.items)
        chat = body.chat(thread.items, tools, sees)
        return model, chat, ResponseWriter(body, model, tools, partial(store.keep, thread))

    return await asyncio.to_thread(read)


async def _create(store: Store, exchange: Exchange) -> Response:
    body = await exchange.body(ResponsesBody)
    model, chat, writer = await _read(store, exchange, body)
    generation = Generation(model, chat, body.sampling(max_tokens=body.max_output_tokens))
    try:
        return await exchange.generate(generation, writer, body.stream)
    except PromptTooLongError as error:
        if not body.stream:
            raise
        # Codex knows that its context is full only from a stream that fails, as OpenAI's does.
        events = [*writer.opening(Usage(0)), *writer.failure(as_api_error(error))]
        return Response(b"".join(events), media_type="text/event-stream")


async def _count(store: Store, exchange: Exchange) -> Response:
    model, chat, _ = await _read(store, exchange, await exchange.body(ResponsesBody))
    ids = await exchange.prompt_ids(model, chat)
    return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})


async def _retrieve(store: Store, exchange: Exchange) -> Response:
    if exchange.request.query_params.get("stream") == "true":
        raise unsupported("stream")
    response = store.response(exchange.request.path_params["id"])
    return Response(response, media_type="application/json")


async def _delete(store: Store, exchange: Exchange) -> Response:
    store.delete(id := exchange.request.path_params["id"])
    return json_response({"id": id, "object": "response.deleted", "deleted": True})


def endpoints() -> list[Endpoint]:
    store = Store()
    post = partial(Endpoint, "POST", error_body=responses_error, takes_images=True)
    return [
        post("/v1/responses", partial(_create, store)),
        post("/v1/responses/input_tokens", partial(_count, store)),
        Endpoint("GET", "/v1/responses/{id}", partial(_retrieve, store)),
        Endpoint("DELETE", "/v1/responses/{id}", partial(_delete, store)),
    ]
