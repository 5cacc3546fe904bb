"""Writes a response, whole or as events."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anybit.serve.delivery import server_event
from anybit.serve.dialects.agents import packed
from anybit.serve.dialects.blocks import Block, BlockWriter
from anybit.serve.dialects.responses.body import ResponsesBody
from anybit.serve.dialects.responses.store import item_id
from anybit.serve.dialects.responses.tools import SEARCH, Origin, Toolbox, custom_input
from anybit.serve.errors import ApiError, openai_error
from anybit.serve.generation import Update, Usage

_PARAMS = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning"}
_CALL_PREFIXES = {"function": "fc", "custom": "ctc", SEARCH: "tsc"}
_OVERFLOW = "context_length_exceeded"


def responses_error(error: ApiError) -> dict[str, Any]:
    message, param = str(error), error.param
    if error.code == _OVERFLOW:  # the words at which agents compact their history
        message = f"The input exceeds the context window. {message}"
    elif param in _PARAMS and error.code == "unsupported_parameter":
        message = f"{param} is a field of chats. Use {_PARAMS[param]}."
    elif param in _PARAMS:
        message, param = message.removeprefix(f"{param}: "), _PARAMS[param]
    return openai_error(ApiError(error.status, message, param, error.code))


class ResponseWriter(BlockWriter):
    """`keep` gets the response before the client does, which may name it at once."""

    def __init__(
        self,
        body: ResponsesBody,
        model: str,
        tools: Toolbox,
        keep: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__()
        self._origins, self._keep = tools.origins, keep if body.store else None
        # Clients that ask for a summary show nothing else, so it is the whole reasoning.
        self._summarizes = body.reasoning.summary not in (None, "none")
        self._packs = "reasoning.encrypted_content" in body.include
        self._id = f"resp_{secrets.token_hex(16)}"
        head = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._head = head | {"model": model} | body.echo()
        self._output: list[dict[str, Any]] = []  # the items that are over
        self._is_open = False  # whether the client knows of one more
        self._numbers = itertools.count()

    def whole(self, updates: Sequence[Update], usage: Usage) -> Any:
        self.read_whole(updates)
        for block in self.blocks:
            self._output.append(self._item(block, self._status(block)))
        return self._finished(usage)

    def opening(self, usage: Usage) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> bytes:
        """An event, since Codex counts comments as silence."""
        return self._event("in_progress", response=self._response("in_progress"))

    def opened(self, block: Block) -> Iterator[bytes]:
        if not self._is_held(block):
            yield from self._added(block)

    def grown(self, block: Block, piece: str) -> Iterator[bytes]:
        if not self._is_held(block):
            yield self._text_event(block, "delta", delta=piece)

    def closed(self, block: Block) -> Iterator[bytes]:
        if self._is_held(block) and block.is_broken:
            return
        item = self._item(block, self._status(block))
        yield from self._added(block) if self._is_held(block) else ()
        if "input" in item:
            yield self._text_event(block, "delta", delta=item["input"])
            yield self._text_event(block, "done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._text_event(block, "done", name=item["name"], arguments=block.text)
        elif not block.call:
            yield self._text_event(block, "done", text=block.text)
            yield self._part_event(block, "done")
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._is_open = False

    def closing(self, usage: Usage) -> Iterator[bytes]:
        response = self._finished(usage)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[bytes]:
        """Libraries raise at the first event, and Codex reads the second."""
        details, number = responses_error(error)["error"], next(self._numbers)
        event = details | {"type": "error", "sequence_number": number, "error": details}
        yield server_event(event, "error")
        code = "invalid_prompt" if error.status < 500 else "server_error"
        cause = {"code": _OVERFLOW if error.code == _OVERFLOW else code}
        response = self._response("failed") | {"error": cause | {"message": details["message"]}}
        yield self._event("failed", response=response)

    def _finished(self, usage: Usage) -> dict[str, Any]:
        if self.end and self.end.reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if self._keep:
            self._keep(response)
        return response

    def _response(self, status: str) -> dict[str, Any]:
        output = list(self._output)
        if self._is_open:
            own_status = "incomplete" if status == "failed" else status
            output.append(self._item(self.blocks[-1], own_status))
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | {"status": status, "output": output} | unknown

    def _status(self, block: Block) -> str:
        is_cut = self.end and self.end.reason == "length" and block is self.blocks[-1]
        return "incomplete" if (block.is_broken if block.call else is_cut) else "completed"

    def _item(self, block: Block, status: str, is_new: bool = False) -> dict[str, Any]:
        """As the next of the output."""
        item: dict[str, Any] = {"id": self._item_id(block), "status": status}
        if block.call:
            origin = self._origin(block)
            item["call_id"] = f"call_{block.call.id}"
            if origin.kind == SEARCH:
                search = {"type": "tool_search_call", "execution": "client"}
                return item | search | {"arguments": block.arguments}
            item["name"] = origin.name
            item |= {"namespace": origin.namespace} if origin.namespace else {}
            if origin.kind == "function":
                return item | {"type": "function_call", "arguments": block.text}
            text = "" if is_new else custom_input(block.arguments or {})
            return item | {"type": "custom_tool_call", "input": text}
        parts = [] if is_new else [self._part(block)]
        if not block.is_reasoning:
            return item | {"type": "message", "role": "assistant", "content": parts}
        item |= {"summary": parts} if self._summarizes else {"summary": [], "content": parts}
        item |= {"encrypted_content": packed(block.text)} if self._packs and not is_new else {}
        return item | {"type": "reasoning"}

    def _item_id(self, block: Block) -> str:
        prefix = "rs" if block.is_reasoning else "msg"
        if block.call:
            prefix = _CALL_PREFIXES[self._origin(block).kind]
        return item_id(prefix, self._id, len(self._output))

    def _part(self, block: Block) -> dict[str, Any]:
        if not block.is_reasoning:
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        kind = "summary_text" if self._summarizes else "reasoning_text"
        return {"type": kind, "text": block.text}

    def _origin(self, block: Block) -> Origin:
        name = block.call.name if block.call else ""
        return self._origins.get(name) or Origin(name, None, "function")

    def _is_held(self, block: Block) -> bool:
        """Only a function's arguments are sent as the model writes them. Others must be parsed."""
        return self._origin(block).kind != "function"

    def _added(self, block: Block) -> Iterator[bytes]:
        self._is_open = True
        item = self._item(block, "in_progress", is_new=True)
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if not block.call:
            yield self._part_event(block, "added")

    def _part_event(self, block: Block, stage: str) -> bytes:
        is_summary = block.is_reasoning and self._summarizes
        kind = "reasoning_summary_part" if is_summary else "content_part"
        return self._event(f"{kind}.{stage}", **self._place(block), part=self._part(block))

    def _text_event(self, block: Block, stage: str, **fields: Any) -> bytes:
        if block.call:
            kind = "custom_tool_call_input" if self._is_held(block) else "function_call_arguments"
        elif block.is_reasoning:
            kind = "reasoning_summary_text" if self._summarizes else "reasoning_text"
        else:
            kind, fields["logprobs"] = "output_text", []
        return self._event(f"{kind}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": len(self._output)}
        index = "summary_index" if block.is_reasoning and self._summarizes else "content_index"
        return place if block.call else place | {index: 0}

    def _event(self, kind: str, **fields: Any) -> bytes:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return server_event(head | fields, f"response.{kind}")
