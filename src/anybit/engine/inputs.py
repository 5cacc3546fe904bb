"""Checks prompts, and turns them into requests for the core."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from anybit.engine.config import EngineConfig
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.decoding.sampler import Filter, Sampler
from anybit.engine.images import ImagePrompt, Vision
from anybit.engine.params import ModelDefaults, SamplingParams
from anybit.engine.scheduling.request import Constraint, Request
from anybit.engine.text.detokenizer import Detokenizer
from anybit.engine.text.image_parts import take_images
from anybit.engine.text.tokenizer import Chat, Tokenizer
from anybit.engine.values import number
from anybit.errors import InputError

# A text that may be too long is tokenized in slices of this many characters, until that is certain.
_SLICE = 2**14
_CUT_TOKENS = 32  # more than a cut can add, by splitting a word or a special token
_USUAL_CHARACTERS = 4  # of a token. A text within so many is no more work than one that fits.
_MOST_MESSAGES = 2**15


class PromptTooLongError(InputError):
    pass


@dataclass(frozen=True)
class InputProcessor:
    """The model has one, and so has each adapter, whose tokenizer and end tokens may be its own."""

    tokenizer: Tokenizer
    grammars: Grammars
    defaults: ModelDefaults
    config: EngineConfig  # with its limits filled in
    vocabulary: int
    adapter: int = 0  # counted from 1
    continues_prompt: bool = True  # an encoder-decoder's answer starts afresh
    longest_scored: int | None = None  # of the prompts that can have log-probabilities
    last_filter: Filter | None = None
    vision: Vision | None = None

    def requests(
        self,
        prompt: Any,
        params: SamplingParams,
        shown: Collection[str] = (),
        constraint: Constraint | None = None,
    ) -> list[Request]:
        """One for each of `n`. `shown` are special tokens to keep in the text, and `constraint`
        takes the place of a schema."""
        prompt = self.encode(prompt)
        encoded = prompt if isinstance(prompt, ImagePrompt) else ImagePrompt(prompt)
        ids = encoded.ids
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            for token in getattr(params, name) or ():
                number(f"A token id in {name}", token, 0, self.vocabulary - 1, True)
        if params.prompt_logprobs is not None:
            self._check_scoring(encoded)
        context = ids if self.continues_prompt else []
        filled = self.defaults.fill(params, len(context), self.vocabulary)
        max_length = min(len(ids) + (filled.max_tokens or 0), self.config.max_seq_len or 0)
        if params.json_schema is not None:
            constraint = self.grammars.compile(params.json_schema)
        if isinstance(prompt, ImagePrompt):  # a placeholder may lie past the vocabulary
            context = [token for token in context if token < self.vocabulary]
        decode = self.tokenizer.decoder(
            shown if params.skip_special_tokens else self.tokenizer.special_tokens
        )
        bad_words = [  # as it begins a line, and after a space
            self.tokenizer.encode(space + word.lstrip(), add_special_tokens=False)
            for word in params.bad_words
            for space in ("", " ")
        ]
        return [
            Request(
                ids,
                filled,
                max_length,
                Sampler(filled, context, index, self.last_filter, filter(None, bad_words)),
                Detokenizer(decode, context, filled.stop, filled.include_stop_str_in_output),
                constraint and constraint.copy(),
                self.adapter,
                self.vocabulary,
                spans=encoded.spans,
                positions=encoded.positions,
                images=encoded.images,
            )
            for index in range(params.n)
        ]

    def ending_with_turn(self, params: SamplingParams) -> SamplingParams:
        """For a chat. generation_config.json may list only the end of a document."""
        end = self.tokenizer.eos_id
        if params.ignore_eos or end is None or end >= self.vocabulary:
            return params
        return replace(params, stop_token_ids=[*params.stop_token_ids, end])

    def encode(
        self, prompt: Any, opens_paths: bool = False, **options: Any
    ) -> list[int] | ImagePrompt:
        """Of any prompt. A chat may hold images, and takes the `options` of `encode_chat`.

        Leave `opens_paths` off for a chat from elsewhere, which could name any file.
        """
        if isinstance(prompt, ImagePrompt):
            return prompt
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not is_chat(prompt):
            return self.token_ids(prompt)
        self.check_message_count(len(prompt))
        chat, sources = take_images(prompt)
        for text in _last_texts(chat):  # which no template leaves out, as it may earlier ones
            self._check_text(text)
        if sources:
            return self._image_prompt(chat, sources, opens_paths, options)
        if _is_larger([prompt, options], self._safe_characters):
            self._check_text(self.tokenizer.render_chat(prompt, **options))
        return self.token_ids(self.tokenizer.encode_chat(prompt, **options))

    def _image_prompt(
        self, messages: Chat, sources: list[Any], opens_paths: bool, options: dict[str, Any]
    ) -> ImagePrompt:
        from anybit.data.images import read_images

        if self.vision is None:
            raise InputError(
                "This model cannot see images. Leave them out, or choose a vision-language model."
            )
        chat = self.tokenizer.render_image_chat(messages, **options)
        self._check_text(chat.controls.unescape(chat.text))
        images = read_images(sources, opens_paths)
        return self.vision(chat, [images[number] for number in chat.order], self._check_tokens)

    def token_ids(self, prompt: Any) -> list[int]:
        """Of a text or ids."""
        if not isinstance(prompt, str | list | tuple):
            raise InputError(
                "A prompt is a text, a list of token ids or a list of messages, not "
                f"{type(prompt).__name__}."
            )
        if prompt and isinstance(prompt, str):
            self._check_text(prompt)
            prompt = self.tokenizer.encode(prompt)
        if not prompt:
            raise InputError("The prompt is empty. It needs at least 1 token.")
        self._check_tokens(len(prompt))
        return [
            token if type(token) is int and 0 <= token < self.vocabulary else self._token_id(token)
            for token in prompt
        ]

    def check_message_count(self, count: int) -> None:
        """Each message takes at least one token."""
        if count > (self.config.max_input_len or 0):
            raise self._too_long(f"{count:,} messages, too many: in tokens,")
        if count > _MOST_MESSAGES:
            raise PromptTooLongError(
                f"The chat has {count:,} messages, and the limit is {_MOST_MESSAGES:,}. Shorten it."
            )

    @property
    def _safe_characters(self) -> int:
        return max(_SLICE, _USUAL_CHARACTERS * (self.config.max_input_len or 0))

    def _check_text(self, text: str) -> None:
        """Refuses one that is far too long, after tokenizing little more than would fit."""
        least = 0
        for start in range(0, len(text), _SLICE) if len(text) > self._safe_characters else ():
            least += max(0, len(self.tokenizer.encode(text[start : start + _SLICE])) - _CUT_TOKENS)
            if least > (self.config.max_input_len or 0):
                raise self._too_long(f"{len(text):,} characters, too many: in tokens,")

    def _check_scoring(self, prompt: ImagePrompt) -> None:
        if prompt.spans or prompt.images:
            raise InputError("A prompt with images has no log-probabilities.")
        if self.longest_scored == 0:
            raise InputError("This model reads a prompt whole, so it gives no prompt_logprobs.")
        if len(prompt) > (self.longest_scored or len(prompt)):
            raise InputError(
                f"On the eager route, this model gives prompt_logprobs for at most "
                f"{self.longest_scored:,} tokens. Shorten the prompt."
            )

    def _check_tokens(self, count: int) -> None:
        if count > (self.config.max_input_len or 0):
            raise self._too_long(f"{count:,} tokens, and")

    def _token_id(self, token: object) -> int:
        if isinstance(token, str):  # "7" is more likely a text in the wrong place than an id
            raise InputError(f"A token id must be a whole number, not {token!r:.60}.")
        return int(number("A token id", token, 0, self.vocabulary - 1, whole=True))

    def _too_long(self, size: str) -> InputError:
        return PromptTooLongError(
            f"The prompt has {size} the limit is {self.config.max_input_len:,} (max_input_len, "
            f"with max_seq_len {self.config.max_seq_len:,}). Shorten it."
        )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _last_texts(chat: Chat) -> list[str]:
    """Of the last message, if it is the user's."""
    last = chat[-1]
    content = (
        last.get("content") if isinstance(last, Mapping) and last.get("role") == "user" else ()
    )
    parts = content if isinstance(content, list) else [content]
    texts = (each.get("text") if isinstance(each, Mapping) else each for each in parts)
    return [each for each in texts if isinstance(each, str)]


def _is_larger(data: Any, characters: int) -> bool:
    """Whether it would take more as text. It looks no further than it must."""
    pending = [data]
    while pending and characters >= 0:
        value = pending.pop()
        characters -= len(value) if isinstance(value, str) else 1
        if isinstance(value, Mapping):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            characters -= len(value)
            pending += value
    return characters < 0
