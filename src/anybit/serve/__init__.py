"""An HTTP server for the clients of OpenAI, Anthropic and vLLM.

A file in `dialects` turns a body into a `Generation`, and the `Update`s of its answer into JSON.
`exchange` takes it from there: a place in the queue, a model from the `pool`, and `delivery`.
"""
