"""Keeps the control tokens that users type as text, while a template's own become tokens.

Before rendering, a typed one is escaped: a number that nobody can guess goes after its first
character. Encoding removes the number, and reads what was around it as plain text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from anybit.engine.text.messages import REASONING_KEYS, Message
from anybit.errors import check_unicode

_WORTH_RELEASING = 2**14  # characters
_TAG = re.compile(r"<.+>|\[.+\]")
# The words of tags that steer a chat. Templates may build these from pieces, or never write them.
_CONTROL_WORDS = re.compile(
    r"(?<![a-z])(think|tools?|im|fim|turn|user|assistant|system|observation|inst)(?![a-z])", re.I
)
# What the assistant writes itself, to reason or to call a tool.
_OWN_MARKERS = re.compile(
    r'think|thought|channel>|tool.?(call|sep)|function_call|python_tag|\barg(s|_)|call_id|"', re.I
)
_OWN_FIELDS = ("content", *REASONING_KEYS)


def secret_number() -> str:
    """Digits pass unchanged through a template's changes of case, and through JSON."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


def encode(backend: Any, text: str, add_special_tokens: bool, offsets: bool = False) -> Any:
    # Only the batch forms release the GIL, without which a long prompt would stall the engine.
    if len(text) < _WORTH_RELEASING:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    batch = backend.encode_batch if offsets else backend.encode_batch_fast
    return batch([text], add_special_tokens=add_special_tokens)[0]


class ControlTokens:
    """The special tokens, and those other added ones that structure a chat."""

    def __init__(self, backend: Any, templates: Iterable[str], declared: Collection[str]) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        written = "\n".join(templates).replace("</", "<")
        self.texts = {
            token: text
            for token, each in self._added.items()
            if (text := each.content).strip()
            and (each.special or text in declared or _is_control_tag(text, written))
        }
        texts = set(self.texts.values())
        # These open and close turns, which is for the template alone to do.
        self.framing = {
            text
            for token, text in self.texts.items()
            if not _OWN_MARKERS.search(text)
            and (self._added[token].special or text in declared or not _is_markup(text))
        }
        self._any, self._any_framing = _starts_of(texts), _starts_of(self.framing)
        self.pattern = re.compile(_any_of(texts))
        self._escape = secret_number()
        secret = secret_number()  # another, since a template's error may quote the escape
        self._aliases = {text: f"<{secret}.{token}>" for token, text in self.texts.items()}

    def escape(self, value: Any, pattern: re.Pattern[str] | None = None) -> Any:
        """Of every text in JSON data."""
        if isinstance(value, str):
            return (pattern or self._any).sub(rf"\g<0>{self._escape}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each, pattern) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escape(each, pattern) for each in value]
        return value

    def escape_message(self, message: Message) -> Message:
        own = _OWN_FIELDS if message["role"] == "assistant" else ()
        escaped = {
            self.escape(key): self.escape(value, self._any_framing if key in own else None)
            for key, value in message.items()
        }
        # A template may trim parts and run them together, and so join two halves of a token.
        if isinstance(parts := escaped["content"], list):
            for part in (each for each in parts[:-1] if "text" in each):
                text = part["text"].rstrip()
                if any(text[-size:] in self._beginnings for size in range(1, self._longest)):
                    part["text"] = text + self._escape + part["text"][len(text) :]
        return escaped

    def has_escapes(self, rendered: str) -> bool:
        return self._escape in rendered

    def unescape(self, rendered: str) -> str:
        return rendered.replace(self._escape, "")

    def encode(self, rendered: str) -> list[int]:
        if self._escape in rendered:
            return self.encode_with_offsets(rendered)[0]
        check_unicode(rendered)
        return list(encode(self._backend, rendered, False).ids)

    def encode_with_offsets(self, rendered: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Also each token's range of characters in `rendered`."""
        check_unicode(rendered)
        if self._escape not in rendered:
            found = encode(self._backend, rendered, False, offsets=True)
            return list(found.ids), list(found.offsets)
        # The text is encoded whole, so that spaces beside a token fare as they always do.
        edits = [(*each.span(), "") for each in re.finditer(self._escape, rendered)]
        edits += [
            (*each.span(), self._aliases[each[0]])
            for each in self.pattern.finditer(rendered)
            if not rendered.startswith(self._escape, each.start() + 1)  # a token of one character
        ]
        text, origins = _edited(rendered, sorted(edits))
        backend, own_ids = self._aliased
        found = encode(backend, text, False, offsets=True)
        ids, offsets = [], []
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            tokens = [own_ids.get(token, token)]
            # A vocabulary may hold a control token as an ordinary piece too.
            typed = None if token in own_ids else self.texts.get(token)
            if typed and typed in text[start:end]:
                tokens = [each.id for letter in typed for each in backend.model.tokenize(letter)]
            ids += tokens
            offsets += [(origins[start], origins[end])] * len(tokens)
        return ids, offsets

    @cached_property
    def _aliased(self) -> tuple[Any, dict[Any, int]]:
        """A backend that knows the control tokens only by their aliases, and its ids' meanings."""
        backend = tokenizers.Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if (value := getattr(self._backend, step)) is not None:
                setattr(backend, step, value)
        added = dict(self._added)
        for token, text in self.texts.items():
            spaces = {"lstrip": added[token].lstrip, "rstrip": added[token].rstrip}
            added[token] = tokenizers.AddedToken(self._aliases[text], normalized=False, **spaces)
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(each.content): token for token, each in added.items()}

    @cached_property
    def _beginnings(self) -> set[str]:
        return {text[:size] for text in self.texts.values() for size in range(1, len(text))}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.texts.values()), default=0)


def _is_control_tag(text: str, templates: str) -> bool:
    """Unlike new words, runs of spaces and HTML's tags, which are ordinary vocabulary."""
    return bool(_TAG.fullmatch(text)) and bool(
        text.replace("</", "<") in templates or _CONTROL_WORDS.search(text)
    )


def _is_markup(text: str) -> bool:
    """As SmolLM3's <code>, in which the assistant writes Python."""
    return bool(re.fullmatch(r"</?[a-z]+>", text)) and not _CONTROL_WORDS.search(text)


def _edited(text: str, edits: Sequence[tuple[int, int, str]]) -> tuple[str, list[int]]:
    """With ranges replaced. Also where each of its characters, and its end, was before."""
    pieces, origins, done = [], [], 0
    for start, end, new in edits:
        pieces += [text[done:start], new]
        origins += [*range(done, start), *[start] * len(new)]
        done = end
    return "".join([*pieces, text[done:]]), [*origins, *range(done, len(text) + 1)]


def _starts_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches only the first character, so that texts that overlap are all found."""
    return re.compile(f"(?={_any_of(texts)}).", re.S)


def _any_of(texts: Iterable[str]) -> str:
    """Branches as a trie, since vocabularies have up to thousands with the same beginning."""
    trie: dict[str, Any] = {}
    for text in texts:
        node = trie
        for letter in (*text, ""):
            node = node.setdefault(letter, {})
    return _branches(trie) if trie else "(?!)"


def _branches(node: Mapping[str, Any]) -> str:
    longest_first = sorted(node, reverse=True)
    options = [re.escape(each) + _branches(node[each]) if each else "" for each in longest_first]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
