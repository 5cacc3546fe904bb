"""Finds the assistant's answers in a rendered chat, in a fixed number of renderings.

The chat is rendered a second time with numbered marks in its texts. They show where each
message lies, and which ones the template drops.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from anybit.engine.text.messages import REASONING_KEYS, Message, message_text
from anybit.engine.text.special_tokens import ControlTokens, secret_number
from anybit.engine.text.template import ChatTemplate, example_call
from anybit.errors import InputError

Span = tuple[int, int]

_TOOLS = -1  # in place of a message's index
_END_OF_REASONING = re.compile(r"</(\w+:)?think>|\[/THINK\]|<channel\|>")


@dataclass(frozen=True)
class _Mark:
    message: int
    what: str  # as an error names it


@dataclass(frozen=True)
class _Endings:
    """How a template ends the assistant's turns."""

    tokens: Collection[str]
    closing: str  # the text that follows every answer, last or not
    after_text: str  # the token that follows where the chat goes on
    after_call: str


class _Marked:
    """A chat with marks, and where a template puts them."""

    def __init__(self) -> None:
        self._secret = secret_number()
        self.marks: list[_Mark] = []

    def message(self, index: int, message: Message, must_show: bool = False) -> Message:
        """An assistant's texts are marked only at their ends, which no template cuts off."""
        is_own, content = message["role"] == "assistant", message["content"]
        if isinstance(content, str):
            content = self._text(index, content, "content", is_own, must_show)
        else:
            content = [
                each | {"text": self._text(index, each["text"], "content", is_own, must_show)}
                for each in content
            ]
        marked = message | {"content": content}
        if is_own and "reasoning_content" in message:
            reasoning = self._text(index, message["reasoning_content"], "reasoning", is_own)
            marked |= dict.fromkeys(message.keys() & REASONING_KEYS, reasoning)
        if "tool_calls" in message:
            marked["tool_calls"] = self.functions(index, message["tool_calls"], "call to a tool")
        return marked

    def functions(self, index: int, entries: Sequence[Any], what: str) -> list[Any]:
        return [
            each | {"function": function | {"name": function["name"] + self._new(index, what)}}
            for each in entries
            for function in [each["function"]]
        ]

    def _text(self, index: int, text: str, what: str, is_own: bool, must_show: bool = False) -> str:
        if is_own and what == "content" and (found := _END_OF_REASONING.search(text)):
            thought, rest = text[: found.start()], text[found.end() :]
            if not re.fullmatch(r"\s*([<\[]\S+[>\]])?\s*", thought):
                thought = self._text(index, thought, "reasoning", is_own)
            return thought + found[0] + self._around(index, rest, what, is_own)
        return self._around(index, text, what, is_own, must_show)

    def _around(
        self, index: int, text: str, what: str, is_own: bool, must_show: bool = False
    ) -> str:
        if not (core := text.strip()):
            return text + self._new(index, what) if must_show else text
        start = len(text) - len(text.lstrip())
        opening = "" if is_own else self._new(index, what)
        return text[:start] + opening + core + self._new(index, what) + text[start + len(core) :]

    def _new(self, index: int, what: str) -> str:
        self.marks.append(_Mark(index, what))
        return f"{self._secret}{len(self.marks) - 1:09}"

    def read(self, rendered: str) -> tuple[str, dict[int, int]]:
        """The text without marks, and in its order, the place where each first appears."""
        first, *rest = rendered.split(self._secret)
        places: dict[int, int] = {}
        at = len(first)
        for piece in rest:
            if piece[:9].isdecimal():
                places.setdefault(int(piece[:9]), at)
            at += len(piece) - 9
        return first + "".join(each[9:] for each in rest), places


class AnswerFinder:
    def __init__(
        self, template: ChatTemplate, controls: ControlTokens, end_ids: Collection[int]
    ) -> None:
        self._template, self._controls = template, controls
        self._model_ends = {controls.texts[each] for each in end_ids if each in controls.texts}

    def find(
        self, chat: Sequence[Message], variables: Mapping[str, Any], learned: Collection[int]
    ) -> Iterator[tuple[str, list[Span]]]:
        """The chat's text, and the ranges of these messages, each through the token that ends it.

        A template may shorten an answer once others follow, as to drop its reasoning. Such an
        answer gets a text of its own, which ends with it.
        """
        whole = len(chat)
        while learned:
            text = self._template.render(chat, variables, cue=False)
            marked, places = self._mark(chat, variables, text, check=len(chat) == whole)
            dropped = {
                mark.message: mark.what
                for number, mark in enumerate(marked.marks)
                if number not in places and mark.message in learned
            }
            if (last := len(chat) - 1) in dropped:
                raise _dropped(chat, _Mark(last, dropped[last]))
            order = [(marked.marks[number].message, at) for number, at in places.items()]
            kept = set(learned) - dropped.keys()
            if spans := list(self._spans(chat, variables, text, order, kept)):
                yield self._ended(chat[-1], text, spans) if last in kept else (text, spans)
            learned = dropped.keys()
            chat = chat[: max(learned, default=0) + 1]

    def _mark(
        self, chat: Sequence[Message], variables: Mapping[str, Any], text: str, check: bool
    ) -> tuple[_Marked, dict[int, int]]:
        # Some templates read switches from the system message, where marks change the outcome.
        for marks_all in (True, False):
            marked, messages, own = _Marked(), [], dict(variables)
            for index, message in enumerate(chat):
                is_prompt = message["role"] != "assistant" and any(
                    each["role"] == "assistant" for each in chat[index + 1 : index + 2]
                )
                is_marked = marks_all or is_prompt or message["role"] != "system"
                messages.append(marked.message(index, message, is_prompt) if is_marked else message)
            if marks_all and own.get("tools"):
                own["tools"] = marked.functions(_TOOLS, own["tools"], "tools")
            found, places = marked.read(self._template.render(messages, own, cue=False))
            if marks_all and check:
                _check_nothing_is_dropped(chat, marked.marks, places)
            if found == text:
                return marked, places
        raise InputError(
            "The chat template rewrites these messages, which hides where the answers lie. Give "
            "the prompt and the completion as texts."
        )

    def _spans(
        self,
        chat: Sequence[Message],
        variables: Mapping[str, Any],
        text: str,
        order: Sequence[tuple[int, int]],
        learned: Collection[int],
    ) -> Iterator[Span]:
        """`order` has each mark's message and place. A run of one message's marks is an answer."""
        runs = [
            (index, places[0], places[-1])
            for index, group in groupby(order, key=lambda each: each[0])
            for places in [[at for _, at in group]]
        ]
        cues: dict[str, str] = {}
        for number, (index, first, last) in enumerate(runs):
            if index not in learned:
                continue
            before, _, floor = runs[number - 1] if number else (_TOOLS, 0, 0)
            after, ceiling, _ = runs[number + 1] if number + 1 < len(runs) else (0, len(text), 0)
            role = "assistant" if before == _TOOLS else chat[before]["role"]
            is_prompted = role != "assistant"
            if role not in cues:
                prompt = chat[: before + 1] if is_prompted else [_said("user")]
                cues[role] = self._after_last(prompt, variables, cue=True)
            start = self._start(text, cues[role], floor, first)
            if start is None:
                size = len(message_text(chat[index]).strip())
                start = self._follow(text, floor, cues[role]) if is_prompted else first - size
            end = self._end(text, last, ceiling)
            if end is None:
                is_followed = number + 1 < len(runs) and chat[after]["role"] == "assistant"
                end = last if is_followed else ceiling
            yield max(floor, min(start, first)), end

    def _start(self, text: str, cue: str, floor: int, first: int) -> int | None:
        """Where the generation prompt ends, found by the last token that frames a turn in it."""
        headers = self._framing(cue)
        at = text.rfind(headers[-1][0], floor, first) if headers else -1
        return None if at < 0 else self._follow(text, at, cue[headers[-1].start() :])

    def _follow(self, text: str, at: int, cue: str) -> int:
        """As far as the text goes on like the cue, in whole words and tokens."""
        for piece in re.finditer(rf"{self._controls.pattern.pattern}|\w+|.", cue, re.S):
            if not text.startswith(piece[0], at):
                break
            at += len(piece[0])
        return at

    def _end(self, text: str, start: int, stop: int) -> int | None:
        found = self._controls.pattern.finditer(text, start, stop)
        token = next((each for each in found if each[0] in self._endings.tokens), None)
        closing = self._endings.closing
        at = text.find(closing, start, stop) if closing.strip() else -1
        if at >= 0 and (not token or at <= token.start()):
            return at + len(closing)
        return token.end() if token else None

    def _ended(self, last: Message, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """GLM's answers end only with the token that opens the next turn."""
        start, end = spans[-1]
        following = self._endings.after_call if "tool_calls" in last else self._endings.after_text
        if not following or self._end(text, start, end):
            return text, spans
        return text + following, [*spans[:-1], (start, len(text + following))]

    @cached_property
    def _endings(self) -> _Endings:
        last, earlier = (self._probe(_said("assistant"), *more) for more in ([], [_said("user")]))
        result = _said("tool") | {"tool_call_id": example_call()["tool_calls"][0]["id"]}
        after_text = self._framing(earlier)[:1]
        after_call = self._framing(self._probe(example_call()))[-1:]
        after_call = after_call or self._framing(self._probe(example_call(), result))[:1]
        tokens = {each[0] for each in (*self._framing(last)[:1], *after_text, *after_call)}
        return _Endings(
            self._model_ends | tokens,
            last[: self._follow(earlier, 0, last)],
            *("".join(each[0] for each in found) for found in (after_text, after_call)),
        )

    def _probe(self, answer: Message, *later: Message) -> str:
        """What the template writes after this answer's last text."""
        try:
            return self._after_last([_said("user"), answer, *later], {}, cue=False, index=1)
        except InputError:
            return ""

    def _after_last(
        self, chat: Sequence[Message], variables: Mapping[str, Any], cue: bool, index: int = -1
    ) -> str:
        marked, messages = _Marked(), list(chat)
        messages[index] = marked.message(index, chat[index], chat[index]["role"] != "assistant")
        text, places = marked.read(self._template.render(messages, variables, cue))
        return text[max(places.values(), default=len(text)) :]

    def _framing(self, text: str) -> list[re.Match[str]]:
        found = self._controls.pattern.finditer(text)
        return [each for each in found if each[0] in self._controls.framing]


def _said(role: str) -> Message:
    return {"role": role, "content": "Hello"}


def _check_nothing_is_dropped(
    chat: Sequence[Message], marks: Sequence[_Mark], places: Collection[int]
) -> None:
    """An earlier answer may lose a part, as it does when the chat is served."""
    shown = {marks[number].message for number in places if number < len(marks)}
    for number, mark in enumerate(marks):
        is_answer = mark.message != _TOOLS and chat[mark.message]["role"] == "assistant"
        may_go = is_answer and (
            mark.what == "reasoning" or (mark.what == "content" and mark.message in shown)
        )
        if number not in places and not may_go:
            raise _dropped(chat, mark)


def _dropped(chat: Sequence[Message], mark: _Mark) -> InputError:
    what = "the tools"
    if mark.message != _TOOLS:
        message = chat[mark.message]
        what = f"the {mark.what} of message {mark.message + 1} ({message['role']})"
    return InputError(
        f"The model's chat template leaves out {what}. Remove that, or use a model whose "
        "template shows it."
    )
