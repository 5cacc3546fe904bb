"""Sorts a growing answer into reasoning, content and calls to tools."""

from collections.abc import Collection, Sequence
from typing import Any

from anybit.serve.tools import ToolFormat

THINK, END_THINK = "<think>", "</think>"


class AnswerReader:
    """However the text is cut into pieces, the deltas add up to the same message."""

    def __init__(
        self,
        *,
        may_think: bool = False,
        is_thinking: bool = False,
        tools: ToolFormat | None = None,
        names: Collection[str] = (),
        max_calls: int | None = None,
    ) -> None:
        """`is_thinking` says that the prompt opened the reasoning. `names` are the tools'."""
        self._tools, self._names, self._max_calls = tools, names, max_calls
        self._state = "reasoning" if is_thinking else "opening" if may_think else "content"
        self._held = ""
        self._has_text = False  # in the present part
        self._trims = is_thinking  # the space before a part is layout, after a tag
        self.made_calls = False

    def read(self, piece: str, is_last: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        self._held += piece
        if self._state == "opening":
            start = self._held.lstrip()
            if start.startswith(THINK):
                self._enter("reasoning", start.removeprefix(THINK))
            elif is_last or not THINK.startswith(start):
                self._state = "content"
        if self._state == "reasoning" and self._emit(
            delta, "reasoning_content", [END_THINK], is_last
        ):
            self._enter("content", self._held.lstrip().removeprefix(END_THINK))
        if self._state == "content":
            tools = self._tools
            is_bare = (
                tools
                and tools.starts_bare
                and not self._has_text
                and self._held.lstrip().startswith("{")
            )
            if is_bare or self._emit(delta, "content", tools.markers if tools else (), is_last):
                self._state = "calls"
        if self._state == "calls" and is_last:
            self._finish_calls(delta)
        return delta

    def _enter(self, state: str, text: str) -> None:
        self._state, self._held, self._has_text, self._trims = state, text, False, True

    def _emit(self, delta: dict[str, Any], key: str, markers: Sequence[str], is_last: bool) -> bool:
        """Gives out what is certainly before any marker. Returns whether one was reached."""
        held = self._held.lstrip() if self._trims and not self._has_text else self._held
        found = [at for marker in markers if (at := held.find(marker)) >= 0]
        end = min(found, default=len(held))
        if not found and not is_last:
            tails = range(max(0, len(held) - max(map(len, markers), default=0)), len(held))
            end = next(
                (at for at in tails if any(each.startswith(held[at:]) for each in markers)), end
            )
        if found or (not is_last and (markers or self._tools)):
            end = len(held[:end].rstrip())  # space before a marker is layout too
        if end:
            delta[key], self._has_text = held[:end], True
        self._held = held[end:]
        return bool(found)

    def _finish_calls(self, delta: dict[str, Any]) -> None:
        calls = self._tools.calls(self._held) if self._tools else []
        self.made_calls = bool(calls) and all(
            each["function"]["name"] in self._names for each in calls
        )
        if self.made_calls:
            delta["tool_calls"] = [
                {"index": at, **each} for at, each in enumerate(calls[: self._max_calls])
            ]
        else:  # nothing that the model wrote is lost
            held = self._held.lstrip() if self._trims and not self._has_text else self._held
            delta["content"] = delta.get("content", "") + held
