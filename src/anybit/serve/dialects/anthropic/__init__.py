"""Anthropic's /v1/messages."""

import asyncio

from starlette.responses import Response

from anybit.serve.delivery import json_response
from anybit.serve.dialects.agents import choose_model
from anybit.serve.dialects.anthropic.body import MessagesBody, PromptBody
from anybit.serve.dialects.anthropic.writer import MessageWriter, anthropic_error
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.generation import Generation


async def _create(exchange: Exchange) -> Response:
    body = await exchange.body(MessagesBody)
    model, sees = await choose_model(exchange, body.model)
    generation = Generation(model, await asyncio.to_thread(body.chat, sees), body.sampling())
    return await exchange.generate(generation, MessageWriter(body, model), body.stream)


async def _count(exchange: Exchange) -> Response:
    body = await exchange.body(PromptBody)
    model, sees = await choose_model(exchange, body.model)
    ids = await exchange.prompt_ids(model, await asyncio.to_thread(body.chat, sees))
    return json_response({"input_tokens": len(ids)})


def endpoints() -> list[Endpoint]:
    return [
        Endpoint("POST", "/v1/messages", _create, anthropic_error, takes_images=True),
        Endpoint("POST", "/v1/messages/count_tokens", _count, anthropic_error, takes_images=True),
    ]
