"""The engine's tokenizer for a model on the eager route, whatever files it comes with."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from anybit.engine.text.files import TokenizerParts
from anybit.engine.text.tokenizer import Chat, Tokenizer
from anybit.errors import InputError, check_unicode
from anybit.integrations.transformers.tokenizer import load_tokenizer


def eager_tokenizer(folder: Path, config: Any) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return Tokenizer(folder)
    loaded = load_tokenizer(str(folder), config)
    return Tokenizer.from_transformers(loaded) if loaded.is_fast else _PythonTokenizer(loaded)


class _PythonTokenizer(Tokenizer):
    """For those that Transformers has only in Python, such as Marian's and ByT5's. Its backend
    holds the vocabulary, and only decodes."""

    def __init__(self, loaded: Any) -> None:
        pieces = loaded.convert_ids_to_tokens(list(range(len(loaded))))
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
        backend.add_special_tokens(loaded.all_special_tokens)
        backend.decoder = tokenizers.decoders.Decoder.custom(_Joiner(loaded))
        templates = loaded.chat_template or {}
        templates = {"default": templates} if isinstance(templates, str) else templates
        super().__init__(
            TokenizerParts(loaded.name_or_path, backend, loaded.special_tokens_map, templates)
        )
        self._loaded = loaded

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        return list(self._loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(
        self, messages: Chat, continue_last: bool = False, **variables: Any
    ) -> list[int]:
        typed = json.dumps([messages, variables], ensure_ascii=False, default=str)
        for token in self.special_tokens:
            if token in typed:
                raise InputError(
                    f"A message holds {token}, which this model's tokenizer cannot keep as text. "
                    "Leave it out."
                )
        return self.encode(self.render_chat(messages, continue_last, **variables), False)


class _Joiner:
    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded

    def decode_chain(self, pieces: list[str]) -> list[str]:
        return [self._loaded.convert_tokens_to_string(pieces)]
