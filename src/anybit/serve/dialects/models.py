"""/v1/models: OpenAI's cards, which also say what each model is for."""

from typing import Any

from starlette.responses import Response

from anybit.serve.delivery import json_response
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.models.catalog import KINDS
from anybit.serve.models.pool import Pool


def _card(pool: Pool, name: str) -> dict[str, Any]:
    listing = pool.catalog.listing(name)
    model = pool.find(listing)
    return {
        "id": name,
        "object": "model",
        "created": listing.created,
        "owned_by": "anybit",
        "kind": listing.kind_of(name),
        "vision": listing.sees,
        "loaded": bool(model),
        "max_model_len": model.engine.config.max_seq_len if model else listing.context,
    } | ({"parent": listing.name} if listing.adapter(name) else {})


async def _list(exchange: Exchange) -> Response:
    pool = exchange.service.pool
    await pool.catalog.refresh()
    cards = [_card(pool, name) for name in pool.catalog.listings]
    return json_response({"object": "list", "data": cards})


async def _retrieve(exchange: Exchange) -> Response:
    name = await exchange.model_name(exchange.request.path_params["name"], KINDS)
    return json_response(_card(exchange.service.pool, name))


def endpoints() -> list[Endpoint]:
    return [
        Endpoint("GET", "/v1/models", _list),
        Endpoint("GET", "/v1/models/{name:path}", _retrieve),
    ]
