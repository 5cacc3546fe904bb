"""The APIs that the server speaks. Each one's `endpoints()` is called once for each server."""

from anybit.serve.dialects import (
    anthropic,
    chat,
    completions,
    embeddings,
    models,
    rerank,
    responses,
    tokens,
)

DIALECTS = (chat, completions, responses, anthropic, embeddings, models, rerank, tokens)
