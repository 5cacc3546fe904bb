"""OpenAI's /v1/embeddings."""

import asyncio
import base64
from functools import partial
from typing import Any, ClassVar, Literal

from starlette.responses import Response

from anybit.serve.bodies import Body, Count, Items
from anybit.serve.delivery import long_json_response
from anybit.serve.errors import ApiError
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.settings import MAX_TEXTS


class EncoderBody(Body):
    """What embedding and reranking share."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        "add_special_tokens": True,
        "use_activation": True,
        **dict.fromkeys(("truncation_side", "padding", "chat_template")),
        "chat_template_kwargs": {},
    }

    model: str | None = None
    prompt_name: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to say the same

    @property
    def truncates(self) -> bool:
        return self.truncate or bool(self.truncate_prompt_tokens)


class _EmbeddingBody(EncoderBody):
    input: str | Items[int] | Items[str] | Items[Items[int]]
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"

    def texts(self) -> list[Any]:
        given = self.input
        is_one = isinstance(given, str) or any(isinstance(each, int) for each in given[:1])
        texts: list[Any] = [given] if is_one else list(given)
        if not 0 < len(texts) <= MAX_TEXTS:
            raise ApiError(400, f"input must have 1 to {MAX_TEXTS:,} texts.", "input")
        return texts


async def _embed(exchange: Exchange) -> Response:
    body = await exchange.body(_EmbeddingBody)
    texts, name = body.texts(), await exchange.model_name(body.model, ["embedding"])
    model = await exchange.model(name)
    encoder = model.engine.encoder
    inputs = await asyncio.to_thread(
        encoder.inputs.texts, texts, None, body.prompt_name, body.truncates
    )
    rows = await exchange.encode(
        model, inputs, partial(encoder.vectors, dimensions=body.dimensions)
    )
    tokens = sum(len(each.ids) for each in inputs)

    def written(row: Any) -> Any:
        if body.encoding_format == "float":
            return row.tolist()
        return base64.b64encode(row.astype("<f4").tobytes()).decode()

    def write() -> Response:
        data = (
            {"object": "embedding", "index": index, "embedding": written(row)}
            for index, row in enumerate(rows)
        )
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return long_json_response({"object": "list", "model": name, "usage": usage}, "data", data)

    return await asyncio.to_thread(write)


def endpoints() -> list[Endpoint]:
    return [Endpoint("POST", "/v1/embeddings", _embed)]
