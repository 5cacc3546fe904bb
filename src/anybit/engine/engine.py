"""`anybit.Engine`: checks requests, and hands them to the batcher."""

import os
import warnings
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from anybit.backends.step import PAGE_TOKENS, Capacity
from anybit.checkpoint.locate import model_folder
from anybit.engine.batcher import Batcher
from anybit.engine.blocks import BlockAllocator
from anybit.engine.config import EngineConfig, check_number
from anybit.engine.grammar import Grammars
from anybit.engine.model import Model
from anybit.engine.params import Completion, ModelDefaults, SamplingParams
from anybit.engine.request import Request
from anybit.engine.scheduler import Scheduler
from anybit.engine.speculation import Speculator
from anybit.engine.tokenizer import Chat, Tokenizer
from anybit.errors import AnybitError, InputError, first_line

Prompt = str | Sequence[int] | Chat

# No token is longer than this, so a longer text is refused before it is tokenized.
_MAX_TOKEN_CHARACTERS = 256
# Unless the user sized the cache, it grows to keep at most this much of finished requests.
_IDLE_BYTES = 2**26


class PromptTooLongError(InputError):
    pass


class Engine:
    """Generates text for many requests at once. Threads that share one share its batches."""

    def __init__(self, folder: Path, config: EngineConfig) -> None:
        """Use `from_pretrained`."""
        try:
            self._load(folder, config)
        except torch.OutOfMemoryError as error:
            raise InputError(
                "The model and its KV cache do not fit in the device's memory. Lower "
                "kv_cache_bytes, use a smaller format, or set ANYBIT_ACCELERATOR=cpu. "
                f"{first_line(error)}"
            ) from error

    def _load(self, folder: Path, config: EngineConfig) -> None:
        self._defaults = ModelDefaults.read(folder)
        self._model = Model(folder, config.device)
        self._tokenizer = Tokenizer(folder)
        self._grammars = Grammars(self._tokenizer, self._model.vocabulary)
        draft = self._load_draft(config.draft_model) if config.draft_model else None
        models = [self._model, draft] if draft else [self._model]
        self._config, capacity = _fit_to_memory(config, models)
        idle_limit = (config.kv_cache_bytes or _IDLE_BYTES) // self._model.page_bytes(config)
        if self.device.type != "cpu":  # where the whole cache is committed from the start
            idle_limit = capacity.pages

        def new_scheduler() -> Scheduler:
            allocator = BlockAllocator(capacity.pages, idle_limit)
            return Scheduler(allocator, PAGE_TOKENS, config.max_batch_size, config.max_num_tokens)

        speculator = None
        if config.speculation:
            shared_vocabulary = min(each.vocabulary for each in models)
            drafting = (
                (
                    draft.capture(config, capacity),
                    config.max_num_tokens,
                    shared_vocabulary,
                    draft.context,
                )
                if draft
                else None
            )
            speculator = Speculator(config.max_draft_tokens, drafting)
        self._batcher = Batcher(self._model.capture(config, capacity), new_scheduler, speculator)

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], config: EngineConfig | None = None
    ) -> "Engine":
        """Loads a folder or a Hub name as it is, quantized or not."""
        if not isinstance(config, EngineConfig | None):
            raise InputError(f"config must be an anybit.EngineConfig, not {config!r}.")
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub name or a folder, not {type(model).__name__}.")
        return cls(model_folder(os.fspath(model)), config or EngineConfig())

    @property
    def config(self) -> EngineConfig:
        """With the limits that were left open filled in."""
        return self._config

    @property
    def device(self) -> torch.device:
        return self._model.placement.device

    @property
    def device_reason(self) -> str:
        """Which device and kernels it runs on, and why."""
        return str(self._model.placement)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Returns `n` completions for each prompt, in order.

        A prompt is a text, token ids or a chat's messages. A bad one among good ones gives a
        warning and completions with an `error`; if none can run, the first error is raised.
        """
        batch = _as_batch(prompts)
        each_params = list(params) if isinstance(params, Sequence) else [params] * len(batch)
        if len(each_params) != len(batch):
            raise InputError(
                f"There are {len(batch)} prompts but {len(each_params)} SamplingParams."
            )
        slots: list[Request | Completion] = []
        errors = []
        for index, (prompt, own) in enumerate(zip(batch, each_params, strict=True)):
            try:
                slots += self._requests(prompt, own)
            except InputError as error:
                errors.append((index, error))
                slots += [
                    Completion("", [], "error", error=str(error))
                    for _ in range(getattr(own, "n", 1))
                ]
        if errors and len(errors) == len(batch):
            raise errors[0][1]
        for index, failure in errors:
            warnings.warn(f"Prompt {index} was not run. {failure}", stacklevel=2)
        requests = [each for each in slots if isinstance(each, Request)]
        try:
            self._batcher.submit(requests)
            for request in requests:
                self._batcher.run_until(lambda: request.finish_reason)  # noqa: B023
        finally:
            self._batcher.cancel(requests)
        return [each.completion() if isinstance(each, Request) else each for each in slots]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[str, None, Completion]:
        """Yields pieces that join to `generate`'s text. Closing it cancels the request."""
        request, *others = self._requests(prompt, params)
        if others:
            raise InputError("stream gives one completion, so n must be 1.")
        return self._pieces(request)

    def _pieces(self, request: Request) -> Generator[str, None, Completion]:
        sent = 0
        try:
            self._batcher.submit([request])
            while not request.finish_reason or sent < len(request.pieces):
                self._batcher.run_until(lambda: request.finish_reason or sent < len(request.pieces))  # noqa: B023
                for piece in request.pieces[sent:]:
                    sent += 1
                    yield piece
        finally:
            self._batcher.cancel([request])
        if request.error:
            raise AnybitError(request.error)
        return request.completion()

    def _requests(
        self, prompt: Any, params: SamplingParams | None, shown: Collection[str] = ()
    ) -> list[Request]:
        """`shown` are special tokens to keep in the text."""
        if not isinstance(params, SamplingParams | None):
            raise InputError(f"params must be an anybit.SamplingParams, not {params!r}.")
        params = params or SamplingParams()
        ids = self._token_ids(prompt)
        for token in (*params.logit_bias, *params.stop_token_ids):
            check_number(
                "A token id in logit_bias or stop_token_ids",
                token,
                0,
                self._model.vocabulary - 1,
                whole=True,
            )
        filled = self._defaults.fill(params, len(ids), self._model.vocabulary)
        max_length = min(len(ids) + (filled.max_tokens or 0), self._config.max_seq_len or 0)
        schema, decode = params.json_schema, self._tokenizer.decoder(shown)
        constraint = None if schema is None else self._grammars.compile(schema)
        return [
            Request(ids, filled, index, max_length, decode, constraint and constraint.copy())
            for index in range(params.n)
        ]

    def _check_length(self, characters: int) -> None:
        """Refuses a text that is surely too long, before it takes time to tokenize."""
        if characters > (self._config.max_input_len or 0) * _MAX_TOKEN_CHARACTERS:
            raise self._too_long(f"{characters:,} characters, too many: in tokens,")

    def _too_long(self, size: str) -> InputError:
        return PromptTooLongError(
            f"The prompt has {size} the limit is {self._config.max_input_len:,} (max_input_len, "
            f"with max_seq_len {self._config.max_seq_len:,}). Shorten it."
        )

    def _token_ids(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            raise InputError(
                "A prompt is a text, a list of token ids or a list of messages, not "
                f"{type(prompt).__name__}."
            )
        if prompt and isinstance(prompt, str):
            self._check_length(len(prompt))
            prompt = self._tokenizer.encode(prompt)
        elif prompt and isinstance(prompt[0], Mapping):
            prompt = self._tokenizer.encode_chat(prompt)
        if not prompt:
            raise InputError("The prompt is empty. It needs at least 1 token.")
        if len(prompt) > (self._config.max_input_len or 0):
            raise self._too_long(f"{len(prompt):,} tokens, and")
        for token in prompt:
            if type(token) is not int or not 0 <= token < self._model.vocabulary:
                check_number("A token id", token, 0, self._model.vocabulary - 1, whole=True)
        return list(map(int, prompt))

    def _load_draft(self, name: str) -> Model:
        folder = model_folder(name)
        ours, theirs = self._tokenizer.backend, Tokenizer(folder).backend
        if ours and theirs and ours.get_vocab(False) != theirs.get_vocab(False):
            raise InputError(
                f"The draft model {name} has another vocabulary. Choose one of the same family."
            )
        return Model(folder, self._model.placement)


def _as_batch(prompts: Any) -> list[Any]:
    """A text, a list of ids and a list of messages are each one prompt."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, list | tuple):
        return [prompts]
    is_one = prompts and all(
        isinstance(each, Mapping) or (hasattr(each, "__index__") and not getattr(each, "ndim", 0))
        for each in prompts
    )
    return [prompts] if is_one else list(prompts)


def _fit_to_memory(config: EngineConfig, models: list[Model]) -> tuple[EngineConfig, Capacity]:
    context = models[0].context
    for name in ("max_seq_len", "max_input_len"):
        if (getattr(config, name) or 0) > context:
            raise InputError(
                f"{name} is {getattr(config, name):,}, past the context of {context:,} that the "
                "engine runs this model at."
            )
    page = sum(each.page_bytes(config) for each in models)
    spare = models[0].placement.spare_memory(sum(each.weight_bytes for each in models))
    length = config.max_seq_len or context
    pages = min(
        (config.kv_cache_bytes or spare // 2) // page,
        config.max_batch_size * -(-length // PAGE_TOKENS)
        if not config.kv_cache_bytes
        else 2**31 - 1,
    )
    needed = config.max_seq_len or max(2, config.max_input_len or 0)
    if needed > pages * PAGE_TOKENS:
        raise InputError(
            f"A sequence of {needed:,} tokens needs {-(-needed // PAGE_TOKENS) * page:,} bytes of "
            "KV cache. "
            "Raise kv_cache_bytes, lower max_seq_len, or use kv_cache_dtype='int8'."
        )
    length = min(length, pages * PAGE_TOKENS)
    if length < 2:
        raise InputError("max_seq_len must be at least 2: one token in, and one out.")
    filled = replace(
        config,
        max_seq_len=length,
        max_input_len=min(config.max_input_len or length, length - 1),
    )
    outputs = config.max_batch_size * (1 + config.max_draft_tokens if config.speculation else 1)
    return filled, Capacity(
        config.max_num_tokens, min(outputs, config.max_num_tokens), length, pages
    )
