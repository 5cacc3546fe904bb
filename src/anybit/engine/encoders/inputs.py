"""Turns texts, and pairs of them, into token ids that fit the model's window."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import normalizers

from anybit.checkpoint.config import read_json
from anybit.engine.encoders.recipe import Recipe
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError, suggestion

# No real text has this many characters for each token, so nothing past them is read.
_MOST_CHARACTERS_A_TOKEN = 1000
_USUAL_CHARACTERS_A_TOKEN = 16  # at the most; a longer text is measured before it is tokenized
_TEXTS_AT_ONCE = 256  # the tokenizer's results are large, and only their ids are kept
_USUAL_WINDOW = 512  # for a model that states none, and has no limit on its positions
_NO_LIMIT = 10**9  # tokenizers state a huge number in place of none


class Tokens(NamedTuple):
    """One input of the model."""

    ids: list[int]
    types: list[int] | None = None  # in a pair, which text each token belongs to
    prompt_tokens: int = 0


class EncoderInputs:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        recipe: Recipe,
        vocabulary: int,
        positions: int | None,
        window: int | None,
    ) -> None:
        """`positions` is the most that the model can take, and `window` the user's choice."""
        self.tokenizer, self._recipe, self._vocabulary = tokenizer, recipe, vocabulary
        settings = read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}
        if window and positions and window > positions:
            raise InputError(f"The model has {positions} positions, so it cannot take {window}.")
        stated = settings.get("model_max_length")
        stated = stated if type(stated) is int and 0 < stated < _NO_LIMIT else None
        own = recipe.window or stated or positions or _USUAL_WINDOW
        self.window: int = window or min(own, positions or own)
        self._most_characters = _MOST_CHARACTERS_A_TOKEN * self.window
        self._keeps_end = settings.get("truncation_side") == "left"
        self._has_types = "token_type_ids" in settings.get("model_input_names", ["token_type_ids"])
        if backend := tokenizer.backend:
            steps = backend.normalizer
            if isinstance(steps, normalizers.BertNormalizer) and "do_lower_case" in settings:
                steps.lowercase = bool(settings["do_lower_case"])  # as Transformers has it
            if recipe.lower_case:
                steps = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [steps])])
            if steps is not None:
                backend.normalizer = steps

    def texts(
        self,
        texts: Iterable[str | Sequence[int]],
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[Tokens]:
        """Token ids are run as they are given, with no prompt and no special tokens added."""
        prefix, items = self._prompt(prompt, prompt_name), as_list(texts, "texts")
        plain = {index: (each,) for index, each in enumerate(items) if isinstance(each, str)}
        if (prompt or prompt_name) and len(plain) < len(items):
            raise InputError("A prompt can go only before a text, not before token ids.")
        found = dict(self._encoded(plain, prefix, truncate, "Text"))
        return [
            found[index] if index in found else self._given(each, f"Text {index}", truncate)
            for index, each in enumerate(items)
        ]

    def pairs(
        self,
        query: str,
        documents: Iterable[str],
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[Tokens]:
        prefix, items = self._prompt(prompt, prompt_name), as_list(documents, "documents")
        _check_text(query, "The query")
        pairs = {index: (query, each) for index, each in enumerate(items)}
        return [tokens for _, tokens in self._encoded(pairs, prefix, truncate, "Document")]

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self._recipe.prompts
        if prompt is not None and name is not None:
            raise InputError("prompt and prompt_name are two ways to give one prompt. Drop one.")
        if prompt is not None:
            _check_text(prompt, "The prompt")
            return prompt
        if name is None:
            return self._recipe.default_prompt
        if not isinstance(name, str) or name not in prompts:
            hint = suggestion(str(name), prompts) or f" It has {', '.join(prompts) or 'none'}."
            raise InputError(f"This model has no prompt named {name!r:.60}.{hint}")
        return prompts[name]

    def _encoded(
        self, inputs: Mapping[int, tuple[str, ...]], prompt: str, truncate: bool, noun: str
    ) -> Iterator[tuple[int, Tokens]]:
        if not inputs:
            return
        prompt_tokens, indices = self._count_prompt(prompt), list(inputs)
        for start in range(0, len(indices), _TEXTS_AT_ONCE):
            some = indices[start : start + _TEXTS_AT_ONCE]
            texts = [self._bounded(inputs[index], f"{noun} {index}", truncate) for index in some]
            if self._recipe.chat_variables is not None:
                found = [self._as_chat(each, prompt, truncate) for each in texts]
            else:
                joined = [(prompt + a, *b) if b else prompt + a for a, *b in texts]
                encodings = self.tokenizer.backend.encode_batch_fast(joined)
                found = [self._as_tokens(each, prompt_tokens, truncate) for each in encodings]
            for index, tokens in zip(some, found, strict=True):
                name = f"{noun} {index}{', with the query,' * (len(inputs[index]) > 1)}"
                yield index, self._checked(tokens, name)

    def _count_prompt(self, prompt: str) -> int:
        """With the special tokens before it, but not the one after."""
        ids = self.tokenizer.encode(prompt)
        if not prompt or not ids:
            return 0
        return len(ids) - (ids[-1] in self.tokenizer.special_tokens.values())

    def _bounded(self, texts: tuple[str, ...], name: str, truncate: bool) -> tuple[str, ...]:
        _check_text(texts[-1], name)
        kept = tuple(map(self._enough_of, texts))
        if not truncate and kept != texts:
            raise self._too_long(name, f"{sum(map(len, texts)):,} characters")
        return kept

    def _enough_of(self, text: str) -> str:
        """All of it, or a part that overfills the window. The window bounds what this costs."""
        size = _USUAL_CHARACTERS_A_TOKEN * self.window
        while size < len(text):
            part = text[-size:] if self._keeps_end else text[:size]
            if size == self._most_characters or len(self.tokenizer.encode(part)) > 2 * self.window:
                return part
            size = min(4 * size, self._most_characters)
        return text

    def _as_tokens(self, encoding: Any, prompt_tokens: int, truncate: bool) -> Tokens:
        ids = encoding.ids
        types = encoding.type_ids if self._has_types and encoding.n_sequences > 1 else None
        if truncate and len(ids) > self.window:
            owners = encoding.sequence_ids  # None for a special token that was added
            texts = [[at for at, each in enumerate(owners) if each == text] for text in (0, 1)]
            kept = [at for at, each in enumerate(owners) if each is None]
            shares = _shares(len(texts[0]), len(texts[1]), max(self.window - len(kept), 0))
            for places, share in zip(texts, shares, strict=True):
                kept += places[len(places) - share :] if self._keeps_end else places[:share]
            kept.sort()
            ids, types = [ids[at] for at in kept], types and [types[at] for at in kept]
        return Tokens(ids, types, prompt_tokens)

    def _as_chat(self, texts: Sequence[str], prompt: str, truncate: bool) -> Tokens:
        """Truncation shortens the longest text, and leaves the template's own words whole."""
        roles, texts = ("query", "document") if len(texts) > 1 else ("user",), list(texts)
        while True:
            chat = [{"role": "system", "content": prompt}] if prompt else []
            chat += [
                {"role": role, "content": each} for role, each in zip(roles, texts, strict=True)
            ]
            ids = self.tokenizer.encode_chat(chat, **self._recipe.chat_variables or {})
            if not truncate or (excess := len(ids) - self.window) <= 0 or not any(texts):
                return Tokens(ids)
            spans = [
                self.tokenizer.backend.encode(each, None, False, False).offsets for each in texts
            ]
            counts = [*map(len, spans), 0]
            shares = _shares(counts[0], counts[1], max(sum(counts) - excess, 0))
            cut = [
                text[: own[share][0]] if share < len(own) else text
                for text, own, share in zip(texts, spans, shares, strict=False)
            ]
            if cut == texts:
                return Tokens(ids)
            texts = cut

    def _given(self, item: Any, name: str, truncate: bool) -> Tokens:
        item = item.tolist() if hasattr(item, "tolist") else item
        if not isinstance(item, list | tuple) or not all(map(is_token_id, item)):
            raise InputError(f"{name} must be a text or a list of token ids, not {item!r:.60}.")
        ids = list(map(operator.index, item))
        if truncate and len(ids) > self.window:
            # The model pools at, or was trained with, the special token that ends a text.
            end = ids[-1:] if ids[-1] in self.tokenizer.special_tokens.values() else []
            ids = ids[: self.window - len(end)] + end
        return self._checked(Tokens(ids), name)

    def _checked(self, tokens: Tokens, name: str) -> Tokens:
        if not tokens.ids:
            raise InputError(f"{name} has no tokens.")
        if len(tokens.ids) > self.window:
            raise self._too_long(name, f"{len(tokens.ids):,} tokens")
        for token in (min(tokens.ids), max(tokens.ids)):
            if not 0 <= token < self._vocabulary:
                raise InputError(
                    f"{name} has the token id {token}, and the model's run from 0 to "
                    f"{self._vocabulary - 1}."
                )
        return tokens

    def _too_long(self, name: str, size: str) -> InputError:
        return InputError(
            f"{name} has {size}, and the model's window is {self.window:,} tokens. "
            "Split it, or pass truncate=True."
        )


def as_list(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, not {items!r:.60}.")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def is_token_id(value: object) -> bool:
    return hasattr(value, "__index__") and not (
        isinstance(value, bool) or getattr(value, "ndim", 0) > 0
    )


def _check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a text, not {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not UTF-8 text, at character {error.start}.") from error


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. The longer gives way first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
