"""A model's tokenizer and chat template, read without Transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from anybit.checkpoint.config import read_json
from anybit.errors import AnybitError, CheckpointError, InputError, check_unicode, first_line

Chat = Sequence[Mapping[str, Any]]

_CUT = "anybit-continues-here"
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
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return (
            "" if self.backend is None else str(self.backend.decode(ids, skip_special_tokens=True))
        )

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
        """Ends with the assistant's cue, or with `continue_last` inside the last message."""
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
        return self.encode(text, add_special_tokens=False)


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
