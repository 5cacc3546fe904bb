"""A model's tokenizer and chat template, read without Transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers

from anybit.checkpoint.config import read_json
from anybit.errors import AnybitError, CheckpointError, InputError, check_unicode, first_line

Chat = Sequence[Mapping[str, Any]]

_OLDER_FILES = ("tokenizer.model", "vocab.json")


class Tokenizer:
    """A folder without a tokenizer still runs token ids, and gives no text."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self._settings |= read_json(folder / name) if (folder / name).exists() else {}
        try:
            self.backend = _load_backend(folder)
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
    def chat_template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return path.read_text("utf-8-sig", errors="replace")
        template = self._settings.get("chat_template")
        if isinstance(template, list):  # several, by name
            return {each.get("name"): each.get("template") for each in template}.get("default")
        return template

    def encode_chat(
        self, messages: Chat, continue_last: bool = False, **variables: Any
    ) -> list[int]:
        """Ends with the assistant's cue, or with `continue_last` inside the last message."""
        if not self.chat_template:
            raise InputError("This model has no chat template. Give it a plain text.")
        if not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise InputError("Each message of a chat must be a dict with a role and a content.")
        special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        context = {"tools": None, "documents": None, **special, **variables}
        try:
            text: str = self._compiled.render(
                context, messages=messages, add_generation_prompt=not continue_last
            )
        except AnybitError:
            raise
        except Exception as error:  # a template can fail in any way
            raise InputError(
                f"The chat template cannot render these messages: {first_line(error)}"
            ) from error
        if continue_last:
            content = str(messages[-1].get("content"))
            if (start := text.rfind(content.strip())) < 0:
                raise InputError(
                    "The chat template drops the last message, so it cannot be continued."
                )
            kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
            text = text[:start] + kept
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _compiled(self) -> Any:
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
        return environment.from_string(self.chat_template or "")


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")


def _load_backend(folder: Path) -> Any:
    if (path := folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    elif any((folder / name).exists() for name in _OLDER_FILES):
        from transformers import AutoTokenizer

        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    else:
        return None
    backend.no_truncation()
    backend.no_padding()
    return backend
