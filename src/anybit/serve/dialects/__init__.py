"""The APIs that the server speaks. Each file's `endpoints()` is called once for each server."""

from anybit.serve.dialects import chat, completions, embeddings, models, rerank, tokens

DIALECTS = (chat, completions, embeddings, models, rerank, tokens)
