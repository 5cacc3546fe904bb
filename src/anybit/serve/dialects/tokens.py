"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them. The first two also take and give
llama.cpp's names."""

import asyncio
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field
from starlette.responses import Response

from anybit.engine.text.tokenizer import Tokenizer
from anybit.serve.bodies import Body, Items
from anybit.serve.delivery import json_response
from anybit.serve.dialects.chat import ChatBody
from anybit.serve.errors import ApiError, unsupported
from anybit.serve.exchange import Endpoint, Exchange
from anybit.serve.models.catalog import KINDS, WRITERS
from anybit.serve.settings import MAX_TOKENIZED_CHARACTERS

_QUICK_CHARACTERS = 2**16

_Text = Annotated[str, Field(max_length=MAX_TOKENIZED_CHARACTERS)]


class _TokenizeBody(ChatBody):
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        name: neutral
        for name, neutral in ChatBody.UNSUPPORTED.items()
        if name != "add_special_tokens"
    } | {"with_pieces": None, "parse_special": True}

    messages: Items[Any] = Field(default=[])
    prompt: _Text | None = None
    content: _Text | None = None
    add_special_tokens: bool | None = Field(
        default=None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    return_token_strs: bool = False


class _DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[Annotated[int, Field(ge=0, lt=2**31)]]


async def _tokenizer(exchange: Exchange, asked: str | None) -> tuple[str, Tokenizer, int | None]:
    """With the model's name and its context. Without a name, a model that writes comes first."""
    listings = exchange.service.pool.catalog.listings.values()
    prefers_writer = not asked and any(each.kind in WRITERS for each in listings)
    name = await exchange.model_name(asked, WRITERS if prefers_writer else KINDS)
    model = await exchange.model(name)
    answers = model.answers.get(model.listing.adapter(name))
    tokenizer = answers.inputs.tokenizer if answers else model.engine.tokenizer
    return name, tokenizer, model.engine.config.max_seq_len


async def _tokenize(exchange: Exchange) -> Response:
    body = await exchange.body(_TokenizeBody)
    text = body.content if body.prompt is None else body.prompt
    if (text is None) != bool(body.messages):
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    if body.messages and body.add_special_tokens:
        raise unsupported("add_special_tokens", "A chat has those that its template writes.")
    name, tokenizer, context = await _tokenizer(exchange, body.model)
    if text is None:
        ids = await exchange.prompt_ids(name, await asyncio.to_thread(body.chat))
    else:
        # vLLM adds them unless it is told not to, and llama.cpp only when it is told to.
        asked = body.add_special_tokens
        encode = partial(tokenizer.encode, text, body.content is None if asked is None else asked)
        is_quick = len(text) <= _QUICK_CHARACTERS
        ids = await (asyncio.to_thread(encode) if is_quick else exchange.run_heavy(encode))

    def write() -> Response:
        words = list(map(tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
        return json_response(
            {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": words}
        )

    return await asyncio.to_thread(write)


async def _detokenize(exchange: Exchange) -> Response:
    body = await exchange.body(_DetokenizeBody)
    _, tokenizer, _ = await _tokenizer(exchange, body.model)

    def write() -> Response:
        for token in set(body.tokens):
            if tokenizer.backend.id_to_token(token) is None:
                raise ApiError(400, f"The tokenizer has no token {token}.", "tokens")
        text = tokenizer.decode(body.tokens, skip_special_tokens=False)
        return json_response({"prompt": text, "content": text})

    is_quick = len(body.tokens) <= _QUICK_CHARACTERS
    return await (asyncio.to_thread(write) if is_quick else exchange.run_heavy(write))


async def _describe(exchange: Exchange) -> Response:
    """lm-eval looks for it, and then tokenizes through the server."""
    _, tokenizer, _ = await _tokenizer(exchange, exchange.request.query_params.get("model"))
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    words = {
        name: None if id is None else tokenizer.backend.id_to_token(id) for name, id in ids.items()
    }
    template = exchange.service.settings.chat_template or tokenizer.chat_templates.get("default")
    return json_response(words | {"chat_template": template})


def endpoints() -> list[Endpoint]:
    return [
        Endpoint("POST", "/tokenize", _tokenize, takes_images=True),
        Endpoint("POST", "/detokenize", _detokenize),
        Endpoint("GET", "/tokenizer_info", _describe),
    ]
