"""The one tokenizer: from texts and chats to ids and back, for running and for training."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from anybit.engine.text.detokenizer import Decoder
from anybit.engine.text.files import TokenizerParts, prepared, read_parts
from anybit.engine.text.image_parts import image_numbers
from anybit.engine.text.masks import AnswerFinder, Span
from anybit.engine.text.messages import (
    Message,
    check_keys,
    message_text,
    normalize_messages,
    normalize_tools,
    plain_data,
    tool_schemas,
)
from anybit.engine.text.special_tokens import ControlTokens, encode
from anybit.engine.text.template import ChatTemplate
from anybit.errors import InputError, check_unicode, suggestion

Chat = Sequence[Mapping[str, Any]]
# From a normalized chat and its tools to others. Control tokens that it writes become tokens.
Rewrite = Callable[[list[Message], Any], tuple[list[Message], Any]]

_MOST_TEMPLATES = 16  # kept compiled
# For models that see and do not chat, such as captioners. Their processors place the images.
_ONLY_TEXT = (
    "{% if messages | length > 1 %}{{ raise_exception('the model has none, so give one message') }}"
    "{% endif %}{{ messages[0].content | map(attribute='text', default='') | join }}"
)


class LabelledIds(NamedTuple):
    ids: list[int]
    learned: list[bool]  # for each id, and never the first


class ImageChat(NamedTuple):
    """A rendered chat, for a processor to widen its images' placeholders."""

    text: str  # with typed control tokens escaped
    controls: ControlTokens  # which encodes it
    start_ids: list[int]  # to go before it
    order: list[int]  # the images' numbers, as they appear
    has_placeholders: bool


class Tokenizer:
    """A folder without a tokenizer still runs token ids, and gives no text."""

    def __init__(self, folder: Path | TokenizerParts, *adapters: Path | None) -> None:
        """An adapter's folder may hold a tokenizer or a chat template. The last one counts."""
        if not isinstance(folder, TokenizerParts):
            folder = read_parts([*filter(None, reversed(adapters)), folder])
        self._parts = folder
        self.backend = folder.backend
        # By name: "default", and for some models others, such as "tool_use".
        self.chat_templates = dict(folder.templates)
        self.response_template = folder.response_template
        self.bos_id = folder.bos_id
        self.eos_id = next(iter(folder.end_ids), None)
        self._formats: dict[str, _ChatFormat] = {}

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> "Tokenizer":
        """As the engine would read this Transformers tokenizer, once saved."""
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"Chats need a tokenizer with a tokenizer.json, and {type(tokenizer).__name__} "
                "has none. Give plain text."
            )
        backend = prepared(copy.deepcopy(tokenizer.backend_tokenizer))
        backend.encode_special_tokens = False
        templates = tokenizer.chat_template or {}
        parts = TokenizerParts(
            tokenizer.name_or_path,
            backend,
            tokenizer.special_tokens_map,
            {"default": templates} if isinstance(templates, str) else templates,
            getattr(tokenizer, "chat_control_tokens", None) or (),
            tokenizer.bos_token_id,
            [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        )
        return cls(parts)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        return {each.content: token for token, each in added.items() if each.special}

    @cached_property
    def start_ids(self) -> list[int]:
        """What `encode` puts before every text."""
        found = encode(self._needed_backend(), "a", True)
        return list(found.ids[: [*found.special_tokens_mask, 0].index(0)])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """In a plain text, a special token is that token."""
        backend = self._needed_backend()
        check_unicode(text)
        return list(encode(backend, text, add_special_tokens).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self.backend is None:
            return ""
        return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def decoder(self, shown: Collection[str] = ()) -> Decoder:
        """Like `decode`, but it keeps these special tokens."""
        kept = {self.special_tokens[each] for each in shown if each in self.special_tokens}
        return Decoder(self.backend, self._special_ids, kept)

    def encode_chat(
        self, messages: Chat, continue_last: bool = False, **variables: Any
    ) -> list[int]:
        """Ends with the assistant's cue, or with `continue_last` inside the last message.

        It takes `tools`, `add_generation_prompt`, `chat_template` and the template's own variables
        as `apply_chat_template` does. A control token that a user typed stays text.
        """
        controls, text, _ = self._render(messages, continue_last, False, **variables)
        return self._missing_start(text) + controls.encode(text)

    def render_image_chat(
        self, messages: Chat, continue_last: bool = False, **variables: Any
    ) -> ImageChat:
        """Like `encode_chat`, for the messages that `take_images` returns."""
        if not (has_template := bool(self.chat_templates or variables.get("chat_template"))):
            variables["chat_template"] = _ONLY_TEXT
        controls, text, chat = self._render(messages, continue_last, True, **variables)
        order = [number for message in chat for number in image_numbers(message)]
        return ImageChat(text, controls, self._missing_start(text), order, has_template)

    def render_chat(self, messages: Chat, continue_last: bool = False, **variables: Any) -> str:
        """The text of `encode_chat`. Encoding it would make tokens of those that were typed."""
        controls, text, _ = self._render(messages, continue_last, False, **variables)
        return controls.unescape(text)

    def encode_transcript(self, messages: Chat, tools: Any = None) -> list[int]:
        """A data set's chat as it stands, with no cue after it."""
        return self.encode_chat(messages, add_generation_prompt=False, tools=normalize_tools(tools))

    def encode_example(
        self, messages: Chat, tools: Any = None, prompt_messages: int = 0, **variables: Any
    ) -> list[LabelledIds]:
        """A chat to train on, with the ids that serving gives it.

        The assistant's messages are learned, but for those with a weight of 0 and those among the
        first `prompt_messages`. There are several sequences where the template shortens an answer
        once others follow. Whatever else the template drops is an InputError.
        """
        tools = normalize_tools(tools)
        format = self._format(variables.pop("chat_template", None), tools)
        chat, start = format.prepare(messages), 0
        if prompt_messages:
            start = len(normalize_messages(messages[:prompt_messages], format.template.has_role))
        check_keys(chat, format.template.source)
        learned = {
            index
            for index, message in enumerate(chat)
            if index >= start and message["role"] == "assistant" and message.get("weight", 1)
        }
        if not learned:
            raise InputError("There is no assistant's message to learn. Add one.")
        for index in sorted(learned):
            if _is_empty(chat[index]):
                raise InputError(
                    f"Message {index + 1} is an empty answer. Fill it in, or give it a weight of 0."
                )
        variables = format.controls.escape(plain_data(variables | {"tools": tools}))
        return [
            _labelled(self._missing_start(text), *format.controls.encode_with_offsets(text), spans)
            for text, spans in format.answers.find(chat, variables, learned)
        ]

    def _render(
        self,
        messages: Chat,
        continue_last: bool,
        keeps_images: bool,
        /,
        tools: Any = None,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        rewrite: Rewrite | None = None,
        **variables: Any,
    ) -> tuple[ControlTokens, str, list[Message]]:
        format = self._format(chat_template, tools)
        chat = format.prepare(messages, keeps_images)
        variables = format.controls.escape(plain_data(variables | {"tools": tool_schemas(tools)}))
        if rewrite:
            chat, variables["tools"] = rewrite(chat, variables["tools"])
        template = self._format(chat_template, variables["tools"]).template
        if continue_last:
            return format.controls, template.render_open(chat, variables), chat
        return format.controls, template.render(chat, variables, add_generation_prompt), chat

    def _missing_start(self, rendered: str) -> list[int]:
        """A processor's template, such as LLaVA's, may leave the start token to the tokenizer."""
        start = self._parts.named_tokens.get("bos_token")
        is_missing = self._parts.has_processor and not (start and rendered.startswith(start))
        return list(self.start_ids) if is_missing else []

    def _format(self, chosen: str | None, tools: Any) -> "_ChatFormat":
        templates = self.chat_templates
        name = chosen or (
            "tool_use" if tools is not None and "tool_use" in templates else "default"
        )
        if not (source := templates.get(name, name if "{" in name else None)):
            if not templates:
                raise InputError("This model has no chat template. Give it a plain text.")
            hint = suggestion(name, templates) or f" It has {', '.join(sorted(templates))}."
            raise InputError(f"This model has no chat template named {name[:60]!r}.{hint}")
        if (format := self._formats.get(source)) is None:
            self._needed_backend()
            if len(self._formats) >= _MOST_TEMPLATES:
                self._formats.clear()
            format = self._formats[source] = _ChatFormat(source, self._parts)
        return format

    def _needed_backend(self) -> Any:
        if self.backend is None:
            raise InputError(
                f"{self._parts.source} has no tokenizer, so prompts must be token ids."
            )
        return self.backend

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())


class _ChatFormat:
    """A template, with the vocabulary's control tokens."""

    def __init__(self, source: str, parts: TokenizerParts) -> None:
        self.template = ChatTemplate(source, parts.named_tokens)
        declared = {*parts.control_tokens, *parts.named_tokens.values()}
        self.controls = ControlTokens(parts.backend, [source, *parts.templates.values()], declared)
        self.answers = AnswerFinder(self.template, self.controls, parts.end_ids)

    def prepare(self, messages: Chat, keeps_images: bool = False) -> list[Message]:
        if not (chat := normalize_messages(messages, self.template.has_role, keeps_images)):
            raise InputError("A chat needs at least one message.")
        return list(map(self.controls.escape_message, chat))


def _is_empty(answer: Message) -> bool:
    text = message_text(answer) + answer.get("reasoning_content", "")
    return not text.strip() and "tool_calls" not in answer


def _labelled(
    first: list[int], ids: list[int], offsets: Sequence[Span], spans: Sequence[Span]
) -> LabelledIds:
    """A token is learned if it reaches into a span."""
    ends = [end for _, end in spans]
    learned = [False] * len(first) + [
        (at := bisect_right(ends, start)) < len(spans) and end > spans[at][0]
        for start, end in offsets
    ]
    return LabelledIds(first + ids, [False, *learned[1:]])
