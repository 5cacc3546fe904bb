"""Turns a growing list of tokens into pieces of text that never have to be taken back."""

from collections.abc import Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 4
_MOST_PENDING = 64  # bytes that never form a character would be decoded again for ever


class Decoder:
    """From ids to text, without the special tokens that are not `shown`."""

    def __init__(self, backend: Any, special: Collection[int], shown: Collection[int]) -> None:
        self.backend, self._special, self._shown = backend, special, shown

    def __call__(self, ids: Sequence[int]) -> str:
        if self.backend is None:
            return ""
        return str(self.backend.decode(list(filter(self.shows, ids)), skip_special_tokens=False))

    def shows(self, token: int) -> bool:
        return self.backend is not None and (token not in self._special or token in self._shown)

    def context(self, prompt: Sequence[int]) -> list[int]:
        """Its last tokens, which decide whether the next one has a space before it.

        SentencePiece starts anew after a special token, so that space is not part of an answer.
        """
        context: list[int] = []
        for token in prompt[-_CONTEXT_TOKENS:]:
            context = [] if token in self._special else [*context, token]
        while "\ufffd" in self(context):  # they begin or end inside a character
            del context[0]
        return context

    def after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        start, whole = self(context), self([*context, *ids])
        return whole[len(start) :] if whole.startswith(start) else self(ids)


class Detokenizer:
    """It holds back half a character, and anything that may turn out to begin a stop string."""

    _stream: DecodeStream
    _context: list[int]  # the last tokens that gave text
    _pending: list[int]  # those after them

    def __init__(
        self,
        decoder: Decoder,
        prompt: Sequence[int],
        stops: Sequence[str],
        keeps_stop: bool = False,
    ) -> None:
        self._decoder, self._stops, self._keeps_stop = decoder, stops, keeps_stop
        self._restart(prompt)
        self._held = ""
        self.stopped: str | None = None  # by this string

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is now certain. After the `last`, that is all of it."""
        if token is not None and self._decoder.shows(token):
            self._held += self._step(token)
        if self._pending and (last or len(self._pending) >= _MOST_PENDING):
            self._held += self._flush()
        text = self._held
        if self._pending and self._stops:  # a token may end a stop string and begin a character
            text += self._decoder.after(self._context, self._pending).rstrip("\ufffd")
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and may_stop:
            start, self.stopped = min(found)
            return text[: start + len(self.stopped) * self._keeps_stop]
        certain = len(self._held) if last else self._first_possible_stop()
        piece, self._held = self._held[:certain], self._held[certain:]
        return piece

    def _step(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._decoder.backend, token)
        except Exception:  # a bare one, where byte fallback spoils bytes that were already shown
            return self._flush()
        if text:
            self._context, self._pending = self._pending, []
        return text or ""

    def _flush(self) -> str:
        """The stream cannot be told that what it holds will stay incomplete."""
        text = self._decoder.after(self._context, self._pending)
        self._restart(self._pending)
        return text

    def _restart(self, earlier: Sequence[int]) -> None:
        self._context = self._decoder.context(earlier)
        self._pending = []
        self._stream = DecodeStream(self._context, skip_special_tokens=False)

    def _first_possible_stop(self) -> int:
        held = self._held
        starts = (
            start
            for start in range(len(held))
            if any(stop[:-1].startswith(held[start:]) for stop in self._stops)
        )
        return next(starts, len(held)) if self._stops else len(held)
