"""Reads a tokenizer's files, without Transformers wherever there is a tokenizer.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from anybit.checkpoint.config import read_json
from anybit.checkpoint.text import read_utf8
from anybit.errors import CheckpointError, first_line

_OLDER_FILES = ("tokenizer.model", "vocab.json")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_LEAST_REAL_VOCABULARY = 10_000


@dataclass(frozen=True)
class TokenizerParts:
    source: str  # for messages
    backend: Any  # a tokenizers.Tokenizer, or None
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # by names such as "bos_token"
    templates: Mapping[str, str] = field(default_factory=dict)
    control_tokens: Sequence[str] = ()  # those that the files declare, beside the special ones
    bos_id: int | None = None
    end_ids: Sequence[int] = ()  # the tokenizer's own comes first
    has_processor: bool = False  # which puts the start token before a chat that lacks it
    response_template: Any = None  # how to read a reply, in Transformers' format


def read_parts(folders: Sequence[Path]) -> TokenizerParts:
    """Each file comes from the first folder that has it. The last folder is the model's."""
    settings = _settings(folders)
    try:
        named = _named_tokens(settings)
        backend = _backend(folders, settings, named)
        templates = next(filter(None, map(read_templates, folders)), {})
        controls = tuple(map(str, settings.get("chat_control_tokens") or ()))
    except CheckpointError:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise CheckpointError(
            f"Cannot load the tokenizer of {folders[0]}: {first_line(error)}"
        ) from error
    # GPT-2's and other older files leave these tokens to the model's config.
    configs = [_json(folders, name) for name in ("generation_config.json", "config.json")]
    starts, ends = (_ids(backend, name, named, configs) for name in ("bos_token", "eos_token"))
    start, has_processor = next(iter(starts), None), any(map(_has_processor, folders))
    return TokenizerParts(
        *(str(folders[-1]), backend, named, templates, controls, start, ends),
        has_processor=has_processor,
        response_template=settings.get("response_template"),
    )


def _has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in _PROCESSOR_FILES)


def _find(folders: Sequence[Path], name: str) -> Path | None:
    return next((each / name for each in folders if (each / name).exists()), None)


def _json(folders: Sequence[Path], name: str) -> dict[str, Any]:
    return read_json(path) if (path := _find(folders, name)) else {}


def _settings(folders: Sequence[Path]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for folder in reversed(folders):
        own, older = (_json([folder], name) for name in _SETTINGS_FILES)
        settings |= older | own if "added_tokens_decoder" in own else own | older
    return settings


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {key: text for key, each in named.items() if isinstance(text := _content(each), str)}


def _ids(
    backend: Any, name: str, named: Mapping[str, str], configs: Sequence[Mapping[str, Any]]
) -> list[int]:
    found = [backend.token_to_id(named[name])] if backend and name in named else []
    for config in configs:
        stated = config.get(f"{name}_id")
        found += stated if isinstance(stated, list) else [stated]
    return list(dict.fromkeys(each for each in found if type(each) is int and each >= 0))


def read_templates(folder: Path) -> dict[str, str]:
    """A folder's chat templates, by name."""
    stored = _json([folder], "tokenizer_config.json").get("chat_template") or {}
    if not stored or _has_processor(folder):  # whose template knows images, where the two differ
        for name in ("chat_template.json", _PROCESSOR_FILES[0]):
            stored = _json([folder], name).get("chat_template") or stored
    if isinstance(stored, list):
        stored = {each["name"]: each["template"] for each in stored}
    templates = {"default": stored} if isinstance(stored, str) else dict(stored)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_utf8(path)
    for path in folder.glob("additional_chat_templates/[!.]*.jinja"):
        templates[path.stem] = read_utf8(path)
    if not all(isinstance(each, str) for each in templates.values()):
        raise ValueError("its chat_template is not a text")
    return templates


def _backend(folders: Sequence[Path], settings: Mapping[str, Any], named: Mapping[str, str]) -> Any:
    """tokenizer.json has the last word on how text is split, since models were trained through it.

    Transformers 5 rebuilds the steps from its class, and so loses SmolLM2's splitting of digits
    and the space that Llama 2 has at the start of each turn.
    """
    for folder in folders:
        if (path := folder / "tokenizer.json").exists():
            backend = tokenizers.Tokenizer.from_str(read_utf8(path))
            _add_tokens(backend, settings, named)
            if "Prepend" in str(backend.normalizer):
                backend = _mended_sentencepiece(backend, settings)
        elif any((folder / name).exists() for name in _OLDER_FILES):
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            backend = loaded.backend_tokenizer
        else:
            continue
        return prepared(backend)
    return None


def prepared(backend: Any) -> Any:
    """Without limits on length, and with the splitting of digits if Transformers dropped it.

    A vocabulary that was learned without that step has numbers in it, such as " 1" and "10".
    """
    backend.no_truncation()
    backend.no_padding()
    steps, words = tokenizers.pre_tokenizers, backend.pre_tokenizer
    if (
        isinstance(words, steps.ByteLevel)
        and words.use_regex
        and backend.get_vocab_size(with_added_tokens=False) >= _LEAST_REAL_VOCABULARY
        and all(backend.model.token_to_id(each) is None for each in ("\u01201", "10", "00"))
    ):
        backend.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), words])
    return backend


def _add_tokens(backend: Any, settings: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Those that only tokenizer_config.json has, or that it describes otherwise."""
    listed = settings.get("added_tokens_decoder") or {}
    known = set(map(repr, _added(backend)))
    tokens = [tokenizers.AddedToken(**listed[index]) for index in sorted(listed, key=int)]
    if changed := [each for each in tokens if repr(each) not in known]:
        backend.add_tokens(changed)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*named.values(), *map(_content, extra if isinstance(extra, list) else ())]
    added = {each.content for each in _added(backend)}
    if missing := [each for each in special if each and each not in added]:
        backend.add_special_tokens(missing)


def _mended_sentencepiece(backend: Any, settings: Mapping[str, Any]) -> Any:
    if settings.get("add_prefix_space") is False:
        backend.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    # Early files normalize their special tokens, which are then found only after a space.
    if not any(each.special and each.normalized for each in _added(backend)):
        return backend
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["normalized"] &= not token["special"]
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def _added(backend: Any) -> list[Any]:
    return list(backend.get_added_tokens_decoder().values())
