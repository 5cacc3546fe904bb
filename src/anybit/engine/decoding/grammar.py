"""Holds a completion to a JSON schema, with llguidance."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import AnybitError, InputError, first_line

# Free whitespace would let a model pad for ever. Keywords that cannot be enforced must not pass.
_LAYOUT: Any = {"whitespace_pattern": "[ ]?", "lenient": False}
_END = "<|the grammar has ended|>"


class Grammars:
    """Compiles schemas for one model's vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary

    @cached_property
    def vocabulary(self) -> Any:
        """llguidance's own view of it, which takes up to a second to build."""
        try:
            from llguidance import LLTokenizer
        except ImportError as error:
            raise AnybitError(
                "json_schema needs llguidance. Install it with: pip install 'anybit[serve]'"
            ) from error
        backend = self._tokenizer.backend
        if backend is None:
            raise InputError("json_schema needs a tokenizer, and this model has none.")
        # Each request has end tokens of its own, so llguidance gets one that no model writes.
        copy = tokenizers.Tokenizer.from_str(backend.to_str())
        copy.add_special_tokens([_END])
        size = max(self._size, copy.get_vocab_size())
        try:
            return LLTokenizer(copy.to_str(), n_vocab=size, eos_token=copy.token_to_id(_END))
        except ValueError as error:
            raise InputError(
                f"json_schema cannot use this tokenizer: {first_line(error)}"
            ) from error

    def compile(self, schema: Any) -> "Constraint":
        vocabulary = self.vocabulary
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)
        except ValueError as error:
            raise InputError(f"The JSON schema cannot be enforced: {first_line(error)}") from error
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # which finds a schema that nothing satisfies
        if matcher.is_error():
            raise InputError(f"The JSON schema cannot be enforced: {_reason(matcher)}")
        return Constraint(matcher, vocabulary.eos_token)


class Constraint:
    """One completion's place in its grammar."""

    def __init__(self, matcher: Any, own_end: int) -> None:
        self._matcher, self._own_end = matcher, own_end

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._own_end)

    @property
    def is_complete(self) -> bool:
        """Nothing more may follow."""
        return bool(self._matcher.is_stopped())

    def restrict(self, logits: NDArray[np.float32], stops: Iterable[int]) -> NDArray[np.float32]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        self._check()
        allowed[self._own_end : self._own_end + 1] = False
        allowed[[each for each in stops if each < len(logits)]] = self._matcher.is_accepting()
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise AnybitError(
                f"The JSON schema is too complex to enforce: {_reason(self._matcher)}"
            )


def _reason(matcher: Any) -> str:
    first, *rest = matcher.get_error().strip().splitlines() or [""]
    if first == "NoExtensionBias":
        return "no text satisfies it."
    # A pattern's error goes on over more lines; any other is followed by the parser's state.
    return " ".join([first, *map(str.strip, rest[:3] if first.endswith(":") else ())])[:300]
