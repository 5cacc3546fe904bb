"""Writes a message, whole or as events."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from anybit.serve.delivery import server_event
from anybit.serve.dialects.agents import packed
from anybit.serve.dialects.anthropic.body import MessagesBody
from anybit.serve.dialects.blocks import Block, BlockWriter
from anybit.serve.errors import ApiError
from anybit.serve.generation import Update, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    # These are the words at which agents compact their history.
    lead = "prompt is too long. " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, model: str) -> None:
        super().__init__(shows_reasoning=body.effort != "none")
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": id, "type": "message", "role": "assistant", "model": model}

    def whole(self, updates: Sequence[Update], usage: Usage) -> Any:
        self.read_whole(updates)
        content = [self._content(each, is_over=True) for each in self.blocks]
        return self._head | {"content": content, "usage": _counts(usage)} | self._stop(usage)

    def opening(self, usage: Usage) -> Iterator[bytes]:
        rest: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        counts = _counts(Usage(usage.prompt_tokens))
        yield _event("message_start", message=self._head | rest | {"usage": counts})

    def opened(self, block: Block) -> Iterator[bytes]:
        content = self._content(block, is_over=False)
        yield _event("content_block_start", index=len(self.blocks) - 1, content_block=content)

    def grown(self, block: Block, piece: str) -> Iterator[bytes]:
        if block.call:
            yield self._delta("input_json_delta", partial_json=piece)
        elif not block.is_reasoning:
            yield self._delta("text_delta", text=piece)
        elif not self._omits_thinking:
            yield self._delta("thinking_delta", thinking=piece)

    def closed(self, block: Block) -> Iterator[bytes]:
        if block.is_reasoning:
            signature = self._content(block, is_over=True)["signature"]
            yield self._delta("signature_delta", signature=signature)
        yield _event("content_block_stop", index=len(self.blocks) - 1)

    def closing(self, usage: Usage) -> Iterator[bytes]:
        yield _event("message_delta", delta=self._stop(usage), usage=_counts(usage))
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield server_event(anthropic_error(error), "error")

    def keep_alive(self) -> bytes:
        return _event("ping")

    def _delta(self, kind: str, **fields: str) -> bytes:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=len(self.blocks) - 1, delta=delta)

    def _content(self, block: Block, is_over: bool) -> dict[str, Any]:
        if call := block.call:
            given = block.arguments if is_over else {}
            return {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": given}
        if not block.is_reasoning:
            return {"type": "text", "text": block.text}
        shown, hidden = ("", block.text) if self._omits_thinking else (block.text, "")
        signature = packed(hidden) if is_over else ""
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _stop(self, usage: Usage) -> dict[str, str | None]:
        assert self.end
        if self.end.reason == "length":
            is_full = usage.generated_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self.end.reason == "tool_calls" and not any(each.is_broken for each in self.blocks):
            reason = "tool_use"  # never with half a call, which a client would close and run
        else:
            reason = "stop_sequence" if self.end.stop_string else "end_turn"
        sequence = self.end.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _event(kind: str, **fields: Any) -> bytes:
    return server_event({"type": kind, **fields}, kind)


def _counts(usage: Usage) -> dict[str, Any]:
    """The prompt is the sum of the first three."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
