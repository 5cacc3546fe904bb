"""Holds a completion to a JSON schema or another grammar, with llguidance."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from anybit.engine.decoding.schema import Output
from anybit.engine.decoding.schema_rules import JsonRules, Lark, quoted
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import AnybitError, InputError, first_line

_END = "<|the grammar has ended|>"
# llguidance recurses along references, with some 3 KB for each step, and an overflow would end the
# process. The limits on size allow about 50,000 steps. Only the pages that it touches take memory.
_STACK_BYTES = 255 * 2**20
_starting = threading.Lock()


class Grammars:
    """Compiles grammars for one model's vocabulary."""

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

    def lark(self) -> Lark:
        """An empty grammar, for `from_lark`."""
        vocabulary, backend = self.vocabulary, self._tokenizer.backend

        def special_id(text: str) -> int | None:
            token: int | None = backend.token_to_id(text)
            return token if token is not None and vocabulary.is_special_token(token) else None

        return Lark(special_id)

    def compile(self, output: Output | Mapping[str, Any], lead: str = "") -> "Constraint":
        """Of an output or a checked schema. `lead` is Lark for what comes before it."""
        lark = self.lark()
        schema = output.json_schema if isinstance(output, Output) else output
        if schema is not None:
            start = JsonRules(lark, dict(schema), is_strict=True).of_root()
            return self.from_lark(lark.source(f"{lead} {start}"))
        assert isinstance(output, Output)
        if output.choices is not None:
            start = lark.terminal(" | ".join(map(quoted, output.choices)))
            return self.from_lark(lark.source(f"{lead} {start}"), "choice")
        from llguidance import grammar_from, regex_to_lark

        if output.regex is not None:
            return self.from_lark(f"start: {lead} /{regex_to_lark(output.regex, '')}/", "regex")
        try:
            inner = {"name": "inner", "lark_grammar": grammar_from("grammar", output.grammar or "")}
        except ValueError as error:
            raise InputError(f"The grammar cannot be enforced: {first_line(error)}") from error
        outer = {"lark_grammar": f"start: {lead} @inner"}
        return self.from_lark(json.dumps({"grammars": [outer, inner]}), "grammar")

    def from_lark(self, source: str, what: str = "JSON schema") -> "Constraint":
        vocabulary = self.vocabulary
        from llguidance import LLMatcher

        matcher = _with_deep_stack(lambda: LLMatcher(vocabulary, source, log_level=0))
        matcher.compute_bitmask()  # which finds a grammar that nothing satisfies
        if matcher.is_error():
            raise InputError(f"The {what} cannot be enforced: {_reason(matcher)}")
        return Constraint(matcher, vocabulary, what)


class Constraint:
    """One completion's place in its grammar."""

    def __init__(self, matcher: Any, vocabulary: Any, what: str) -> None:
        self._matcher, self._vocabulary, self._what = matcher, vocabulary, what

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._what)

    def after(self, text: str) -> "Constraint | None":
        """A copy that has passed this text, if the grammar allows it."""
        other = self.copy()
        tokens = self._vocabulary.tokenize_bytes(text.encode())
        return other if not tokens or other._matcher.consume_tokens(tokens) else None

    @property
    def is_complete(self) -> bool:
        """Nothing more may follow."""
        return bool(self._matcher.is_stopped())

    def allows(self, token: int) -> bool:
        return not self.is_complete and bool(self._matcher.validate_tokens([token]))

    def restrict(self, logits: NDArray[np.float32], stops: Iterable[int]) -> NDArray[np.float32]:
        return restrict_to_any([self], logits, stops)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def allowed(self, size: int, stops: Sequence[int]) -> NDArray[np.bool_]:
        vocabulary = self._vocabulary
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:size] > 0
        self._check()
        allowed[vocabulary.eos_token : vocabulary.eos_token + 1] = False
        # llguidance tokenizes a text that it forces, and so offers a special token for its
        # spelling, which the grammar then refuses.
        first = int(allowed.argmax())
        if allowed[first] and vocabulary.is_special_token(first) and not self.allows(first):
            allowed[first] = False
            allowed[vocabulary.greedy_tokenize(vocabulary.decode_str([first]))[0]] = True
        allowed[stops] = self._matcher.is_accepting()
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            raise AnybitError(
                f"The {self._what} is too complex to enforce: {_reason(self._matcher)}"
            )


def restrict_to_any(
    grammars: Sequence[Constraint], logits: NDArray[np.float32], stops: Iterable[int]
) -> NDArray[np.float32]:
    ends = [each for each in stops if each < len(logits)]
    allowed = np.logical_or.reduce([each.allowed(len(logits), ends) for each in grammars])
    return np.where(allowed, logits, np.float32(-np.inf))


def _with_deep_stack(work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _reason(matcher: Any) -> str:
    first, *rest = matcher.get_error().strip().splitlines() or [""]
    if first == "NoExtensionBias":
        return "no text satisfies it."
    first = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first)
    # A pattern's error goes on over more lines; any other is followed by the parser's state.
    return " ".join([first, *map(str.strip, rest[:3] if first.endswith(":") else ())])[:300]
