"""/v1/rerank, as Jina, Cohere, vLLM and llama.cpp have it."""

import asyncio
import secrets
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from anybit.serve.bodies import Items, Strict
from anybit.serve.delivery import json_response
from anybit.serve.dialects.embeddings import EncoderBody
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.settings import MAX_TEXTS


class _Document(Strict):
    text: str


class _RerankBody(EncoderBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = EncoderBody.UNSUPPORTED | dict.fromkeys(
        ("max_tokens_per_doc", "max_tokens_per_query", "rank_fields")
    )

    query: str
    documents: Annotated[Items[str | _Document], Field(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # all
    return_documents: bool = True
    instruction: str | None = None


async def _rerank(exchange: Exchange) -> Response:
    body = await exchange.body(_RerankBody)
    name = await exchange.model_name(body.model, ["rerank"])
    model = await exchange.model(name)
    encoder = model.engine.encoder
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    pairs = await asyncio.to_thread(
        encoder.inputs.pairs, body.query, texts, body.instruction, body.prompt_name, body.truncates
    )
    scores = await exchange.encode(model, pairs, encoder.scores)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    tokens = sum(len(each.ids) for each in pairs)
    return json_response(
        {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )


def endpoints() -> list[Endpoint]:
    return [Endpoint("POST", path, _rerank) for path in ("/v1/rerank", "/v2/rerank", "/rerank")]
