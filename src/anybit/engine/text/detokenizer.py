"""Turns a growing list of tokens into pieces of text that never have to be taken back."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4


class Detokenizer:
    """It holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stops = stops
        # Tokens are decoded after some that were already shown, which decide a leading space.
        self._tokens = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._tokens).endswith("\ufffd"):
            self._tokens = []
        self._shown = len(self._tokens)
        self._held = ""
        self.stopped = False

    def push(self, token: int | None, last: bool) -> str:
        """Returns the text that is now certain. After the `last`, that is all of it."""
        if token is not None:
            self._tokens.append(token)
        new = self._decode(self._tokens)[len(self._decode(self._tokens[: self._shown])) :]
        # Bytes that never form a character would otherwise be decoded again for ever.
        unfinished = new.endswith("\ufffd") and len(self._tokens) - self._shown < 64
        if last or (new and not unfinished):
            self._held += new
            self._tokens = self._tokens[self._shown :]
            self._shown, new = len(self._tokens), ""
        text = self._held + new.rstrip("\ufffd")
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        certain = len(self._held) if last else self._first_possible_stop()
        piece, self._held = self._held[:certain], self._held[certain:]
        return piece

    def _first_possible_stop(self) -> int:
        held = self._held
        starts = (
            start
            for start in range(len(held))
            if any(stop.startswith(held[start:]) for stop in self._stops)
        )
        return next(starts, len(held)) if self._stops else len(held)
