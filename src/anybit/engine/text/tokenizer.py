"""A model's tokenizer and chat template, read without Transformers."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from anybit.checkpoint.config import read_json
from anybit.engine.text.special_tokens import Disguise
from anybit.errors import AnybitError, CheckpointError, InputError, check_unicode, first_line

Chat = Sequence[Mapping[str, Any]]

_CUT = "anybit-continues-here"
_WORTH_RELEASING = 2**14  # characters
_OLDER_FILES = ("tokenizer.model", "vocab.json")


class Tokenizer:
    """A folder without a tokenizer still runs token ids, and gives no text."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self._settings |= read_json(folder / name) if (folder / name).exists() else {}
        try:
            self.backend = _load_backend(folder, self._settings)
        except Exception as error:  # `tokenizers` raises bare Exceptions
            raise CheckpointError(
                f"Cannot load the tokenizer of {folder}: {first_line(error)}"
            ) from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self.backend is None:
            raise InputError(f"{self._folder} has no tokenizer, so prompts must be token ids.")
        check_unicode(text)
        return _encode(self.backend, text, add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        return (
            "" if self.backend is None else str(self.backend.decode(ids, skip_special_tokens=True))
        )

    def decoder(self, shown: Collection[str]) -> Callable[[list[int]], str]:
        """Like `decode`, but it keeps these special tokens."""
        if not any(each in self.special_tokens for each in shown):
            return self.decode
        hidden = {token for text, token in self.special_tokens.items() if text not in shown}
        return lambda ids: self.backend.decode(
            [each for each in ids if each not in hidden], skip_special_tokens=False
        )

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        return {each.content: token for token, each in added.items() if each.special}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name: "default", and for some models "tool_use"."""
        stored = self._settings.get("chat_template") or []
        named = [{"name": "default", "template": stored}] if isinstance(stored, str) else stored
        templates = {each["name"]: each["template"] for each in named}
        for name, file in (
            ("default", "chat_template.jinja"),
            ("tool_use", "additional_chat_templates/tool_use.jinja"),
        ):
            if (path := self._folder / file).exists():
                templates[name] = path.read_text("utf-8-sig", errors="replace")
        return templates

    def encode_chat(
        self, messages: Chat, continue_last: bool = False, **variables: Any
    ) -> list[int]:
        """Ends with the assistant's cue, or with `continue_last` inside the last message.

        Only the template can write a special token. One that is typed into a message stays text.
        """
        templates = self.chat_templates
        template = (variables.get("tools") and templates.get("tool_use")) or templates.get(
            "default"
        )
        if not template:
            raise InputError("This model has no chat template. Give it a plain text.")
        if not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise InputError("Each message of a chat must be a dict with a role and a content.")
        special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        disguise = Disguise(self.special_tokens)
        messages, variables = disguise.hide([messages, variables])
        context = {"tools": None, "documents": None, **special, **variables}
        if continue_last:
            messages = [
                *messages[:-1],
                {**messages[-1], "content": f"{messages[-1].get('content', '')}{_CUT}"},
            ]
        try:
            text: str = _compile(template).render(
                context, messages=messages, add_generation_prompt=not continue_last
            )
        except AnybitError:
            raise
        except Exception as error:  # a template can fail in any way
            raise InputError(
                f"The chat template cannot render these messages: {first_line(error)}"
            ) from error
        if continue_last:
            text, found, _ = text.rpartition(_CUT)
            if not found:
                raise InputError(
                    "The chat template drops the last message, so it cannot be continued."
                )
        if not disguise.was_needed:
            return self.encode(text, add_special_tokens=False)
        check_unicode(text)
        return disguise.encode(text, lambda plain: _encode(self._literal_backend, plain, False))

    @cached_property
    def _literal_backend(self) -> Any:
        """It reads special tokens as plain text. Threads share the other, so it cannot switch."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch form releases the GIL, without which a long prompt would stall the engine.
    if len(text) < _WORTH_RELEASING:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


@lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    """In a sandbox, and with what Transformers gives its templates."""
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """{% generation %} marks text for training, and changes nothing here."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    }
    return environment.from_string(template)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")


def _apply_settings(backend: Any, settings: Mapping[str, Any]) -> None:
    """What tokenizer_config.json changes about tokenizer.json."""
    added = settings.get("added_tokens_decoder") or {}
    for index in sorted(added, key=int):
        if backend.token_to_id(added[index]["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**added[index])])
    # Llama 2's file puts a space after every special token, which only `legacy` still asks for.
    if "Prepend" in str(backend.normalizer) and not settings.get("legacy"):
        scheme = "never" if settings.get("add_prefix_space") is False else "first"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme=scheme, split=False
        )


def _load_backend(folder: Path, settings: Mapping[str, Any]) -> Any:
    if (path := folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        _apply_settings(backend, settings)
    elif any((folder / name).exists() for name in _OLDER_FILES):
        from transformers import AutoTokenizer

        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    else:
        return None
    backend.no_truncation()
    backend.no_padding()
    return backend
