"""The tokenizer's files, from a GGUF file's vocabulary."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from anybit.checkpoint.shards import write_json
from anybit.conversion.importers.gguf.header import Header
from anybit.conversion.source import unsupported

_PREFIX = "tokenizer.ggml"
_SPACE = "\u2581"
_LONGEST_MERGED = 256  # characters
# Files often name only one end, though a chat's turn has another.
USUAL_ENDS = frozenset(
    ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>")
)
USUAL_ENDS |= {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot|>",
    "<EOT>",
    "<turn|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
# In gpt-oss's Harmony, <|end|> only parts the messages of a reply, and these end it.
_HARMONY_ENDS = frozenset(("<|return|>", "<|call|>"))
_MARKER = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<start_of_turn>')
_TEMPLATE = "tokenizer.chat_template"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts text before it merges, which a file only names."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is a token is not built up by merges
    composes: bool = False  # to Unicode's NFC
    adds_bos: bool = False

    def pre_tokenizer(self) -> Any:
        splits = (pre_tokenizers.Split(Regex(each), "isolated") for each in self.patterns)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


SPLITTINGS = {
    name: splitting
    for names, splitting in (
        ("gpt-2", Splitting((_GPT2,))),
        ("smollm starcoder refact", Splitting((r"\p{N}", _GPT2))),
        (
            "llama-bpe llama3 llama-v3",
            Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        ),
        ("dbrx smaug-bpe", Splitting((_words(r"\p{N}{1,3}"),))),
        ("qwen2 deepseek-r1-qwen", Splitting((_words(r"\p{N}"),), composes=True)),
        ("qwen35", Splitting((_words(r"\p{N}", r"\p{L}\p{M}"),), composes=True)),
        (
            "tekken pixtral",
            Splitting((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
        ),
        ("gpt-4o", Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),))),
    )
    for name in names.split()
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get(f"{_PREFIX}.model", str, "none")
        self._tokens = header.items(f"{_PREFIX}.tokens", str, [])
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL.value)
        self._ids: dict[str, int] = {}
        for index, token in enumerate(self._tokens):
            # Every id needs a text of its own.
            self._ids[token if token and token not in self._ids else f"{token}[{index}]"] = index
        self._templates = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": header.get(key, str)
            for key in header.values
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }
        self._mend_types()
        self._tokenizer = None if self._kind in ("none", "no_vocab") else self._build()

    @property
    def special_ids(self) -> dict[str, Any]:
        """As config.json has them."""
        named = [self._id(name) for name in ("eos", "eot", "eom")]
        listed = self._header.items(f"{_PREFIX}.eos_token_ids", int, [])
        named += [each for each in listed if 0 <= each < len(self._tokens)]
        is_harmony = self._ids.keys() >= _HARMONY_ENDS
        usual = USUAL_ENDS - {"<|end|>"} | _HARMONY_ENDS if is_harmony else USUAL_ENDS
        found = [self._ids[each] for each in sorted(usual) if each in self._ids]
        ends = list(dict.fromkeys(each for each in (*named, *found) if each is not None))
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
            "pad_token_id": self._id("padding"),
        }

    def write(self, folder: Path) -> None:
        if self._tokenizer is None:
            return
        (folder / "tokenizer.json").write_text(self._tokenizer.to_str(), "utf-8")
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for theirs in ("bos", "eos", "unknown", "padding"):
            if (index := self._id(theirs)) is not None:
                settings[f"{theirs[:3]}_token"] = self._tokens[index]
        templates = {name: self._with_bos(each) for name, each in self._templates.items()}
        if templates.keys() == {"default"}:
            settings["chat_template"] = templates["default"]
        elif templates:
            settings["chat_template"] = [
                {"name": name, "template": each} for name, each in templates.items()
            ]
        write_json(folder / "tokenizer_config.json", settings)

    def _with_bos(self, template: str) -> str:
        """llama.cpp's tokenizer adds it to a chat, where Transformers leaves it to the template."""
        assert self._tokenizer is not None
        bos = self._id("bos")
        if bos is None or self._tokenizer.post_processor is None:
            return template
        if "bos_token" in template or self._tokens[bos] in template:
            return template
        return "{{ bos_token }}{# the template starts on a line of its own #}\n" + template

    def _mend_types(self) -> None:
        """Converters often type a chat's markers as ordinary pieces."""
        markers = _MARKER.findall("\n".join(self._templates.values()))
        for token in self._ids.keys() & {*USUAL_ENDS, *markers}:
            if token in USUAL_ENDS or self._types[self._ids[token]] == TokenType.NORMAL:
                self._types[self._ids[token]] = TokenType.CONTROL.value
        if self._kind == "gemma4":  # llama.cpp retypes those that its own parser has to see
            for token, index in self._ids.items():
                if self._types[index] == TokenType.USER_DEFINED and _MARKER.fullmatch(token):
                    self._types[index] = TokenType.CONTROL.value

    def _id(self, name: str) -> int | None:
        index = self._header.get(f"{_PREFIX}.{name}_token_id", int, -1)
        return index if 0 <= index < len(self._tokens) else None

    def _for_each_token(self, name: str, kind: type, default: float) -> list[Any]:
        values = self._header.items(f"{_PREFIX}.{name}", kind, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise self._header.damaged(f"{_PREFIX}.{name} does not have a value for each token")
        return values

    def _build(self) -> Tokenizer:
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise unsupported(f"GGUF's tokenizer {self._kind!r}", "gpt2, llama and gemma4")
        if not self._tokens:
            raise self._header.damaged(f"it lacks {_PREFIX}.tokens")
        tokenizer, adds_bos = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        # Phi-3's markers swallow the blanks that follow them.
        strips = self._kind == "llama" and self._header.architecture == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    normalized=False,
                    special=self._types[index] != TokenType.USER_DEFINED,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, index in self._ids.items()
                if self._types[index]
                in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            ]
        )
        bos = self._id("bos")
        if self._header.get(f"{_PREFIX}.add_bos_token", bool, adds_bos) and bos is not None:
            tokenizer.post_processor = processors.TemplateProcessing(
                single="bos $A",
                pair="bos $A bos:1 $B:1",
                special_tokens=[{"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}],
            )
        return tokenizer

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = self._header.get(f"{_PREFIX}.pre", str, "default")
        if name not in SPLITTINGS:
            raise unsupported(f"GGUF's pre-tokenizer {name!r}", ", ".join(SPLITTINGS))
        splitting = SPLITTINGS[name]
        # SmolLM3 has Llama 3's tokenizer, though the converter names another.
        whole_words = splitting.whole_words or (
            self._header.architecture == "smollm3" and name == "smaug-bpe"
        )
        tokenizer = Tokenizer(
            models.BPE(self._ids, self._listed_merges(), ignore_merges=whole_words)
        )
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = splitting.pre_tokenizer()
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.adds_bos

    def _listed_merges(self) -> list[tuple[str, str]]:
        listed = self._header.items(f"{_PREFIX}.merges", str)
        merges = [each.partition(" ")[::2] for each in listed if each]
        if len(self._possible(merges)) < len(merges):
            raise self._header.damaged("its merges do not fit its tokens")
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece merges any two neighbours that make a token, the best score first."""
        scores = self._for_each_token("scores", float, 0.0)
        return [
            pair
            for token, index in sorted(self._ids.items(), key=lambda each: -scores[each[1]])
            if self._types[index] == TokenType.NORMAL and len(token) <= _LONGEST_MERGED
            for pair in self._possible([(token[:at], token[at:]) for at in range(1, len(token))])
        ]

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        is_gemma4 = self._kind == "gemma4"
        merges = self._listed_merges() if is_gemma4 else self._scored_merges()
        unknown = "<unk>" if "<unk>" in self._ids else None
        tokenizer = Tokenizer(
            models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        leads = self._header.get(f"{_PREFIX}.add_space_prefix", bool, not is_gemma4)
        # Text after a special token starts with a space too, as each of Phi-3's turns does.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            _SPACE, prepend_scheme="always" if leads else "never", split=False
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * leads)
        return tokenizer, True

    def _possible(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        ids = self._ids
        return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
