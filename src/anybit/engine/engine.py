"""`anybit.Engine`: checks requests, and hands them to the batcher."""

import json
import os
import warnings
import zlib
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from anybit.checkpoint.config import read_json
from anybit.conversion.convert import readable_folder
from anybit.engine.config import EngineConfig, check_number
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.decoding.speculation import Speculator
from anybit.engine.model import Model, check_split
from anybit.engine.parallel.lockstep import Team
from anybit.engine.parallel.ranks import Ranks, launched
from anybit.engine.params import Completion, ModelDefaults, SamplingParams
from anybit.engine.scheduling.batcher import Batcher
from anybit.engine.scheduling.blocks import BlockAllocator
from anybit.engine.scheduling.capacity import count_pages, fit_limits
from anybit.engine.scheduling.request import Request
from anybit.engine.scheduling.scheduler import Scheduler
from anybit.engine.text.tokenizer import Chat, Tokenizer
from anybit.errors import AnybitError, InputError, first_line, suggestion
from anybit.ir.step import PAGE_TOKENS, Capacity
from anybit.models import read_architecture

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
        self._team: Team | None = None
        self._ranks = ranks = _join(folder, config) if config._ranks > 1 else None
        try:
            self._load(folder, config)
        except BaseException:
            if ranks:
                ranks.leave()
            raise

    def _load(self, folder: Path, config: EngineConfig) -> None:
        ranks = self._ranks
        if len(set(self._on_all_ranks(lambda: self._read(folder, config)))) > 1:
            raise InputError("The ranks were given different models or configs. Give all the same.")
        neighbours = ranks.connect(self.device) if ranks else 1
        models = [self._model, self._draft] if self._draft else [self._model]
        pages = min(self._on_all_ranks(lambda: count_pages(config, models, neighbours)))
        self._config, capacity = fit_limits(config, self._model.context, pages)
        self._on_all_ranks(lambda: self._start(config, capacity))
        if ranks:
            self._batcher.program = self._team = Team(ranks, self._batcher.program, self)

    def _on_all_ranks(self, action: Callable[[], Any]) -> list[Any]:
        def explained() -> Any:
            try:
                return action()
            except torch.OutOfMemoryError as error:
                raise InputError(
                    "The model and its KV cache do not fit in the device's memory. Lower "
                    "kv_cache_bytes, use a smaller format or more devices, or set "
                    f"ANYBIT_ACCELERATOR=cpu. {first_line(error)}"
                ) from error

        return self._ranks.collect(explained) if self._ranks else [explained()]

    def _read(self, folder: Path, config: EngineConfig) -> int:
        """Returns a checksum of what ranks must agree on. Their paths and cards may differ."""
        ranks = self._ranks
        self._defaults = ModelDefaults.read(folder)
        self._model = Model(folder, config.device, config.adapters.values(), ranks)
        self._adapters = tuple(config.adapters)
        self._tokenizer = Tokenizer(folder)
        self._grammars = Grammars(self._tokenizer, self._model.vocabulary)
        self._draft = None
        if config.draft_model and not (ranks and ranks.rank):
            self._draft = self._load_draft(config.draft_model)
        paths = {"device": None, "draft_model": None, "adapters": list(config.adapters)}
        return _checksum([asdict(config) | paths, read_json(folder / "config.json")])

    def _start(self, config: EngineConfig, capacity: Capacity) -> None:
        idle_limit = (config.kv_cache_bytes or _IDLE_BYTES) // self._model.page_bytes(config)
        if self.device.type != "cpu":  # where the whole cache is committed from the start
            idle_limit = capacity.pages

        def new_scheduler() -> Scheduler:
            allocator = BlockAllocator(capacity.pages, idle_limit)
            return Scheduler(allocator, PAGE_TOKENS, config.max_batch_size, config.max_num_tokens)

        drafting = None
        if draft := self._draft:
            shared = min(draft.vocabulary, self._model.vocabulary)
            drafting = draft.capture(config, capacity), config.max_num_tokens, shared, draft.context
        speculator = Speculator(config.max_draft_tokens, drafting) if config.speculation else None
        self._batcher = Batcher(self._model.capture(config, capacity), new_scheduler, speculator)

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], config: EngineConfig | None = None
    ) -> "Engine":
        """Loads a Hub name, a folder or a GGUF file, quantized or not.

        Another library's checkpoint is converted once, into the cache.
        """
        if not isinstance(config, EngineConfig | None):
            raise InputError(f"config must be an anybit.EngineConfig, not {config!r}.")
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a Hub name or a folder, not {type(model).__name__}.")
        return cls(readable_folder(os.fspath(model)), config or EngineConfig())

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
        if not (ranks := self._ranks):
            return str(self._model.placement)
        return f"Rank {ranks.rank} of {ranks.size}, over {ranks.backend}. {self._model.placement}"

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Returns `n` completions for each prompt, in order.

        A prompt is a text, token ids or a chat's messages. A bad one among good ones gives a
        warning and completions with an `error`; if none can run, the first error is raised.
        """
        if not self._team:
            return self._generate(prompts, params)
        found = self._team.share(
            _checksum(prompts), lambda: list(map(asdict, self._generate(prompts, params)))
        )
        return list(map(Completion._from_json, found))

    def _generate(self, prompts: Any, params: Any) -> list[Completion]:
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
            warnings.warn(f"Prompt {index} was not run. {failure}", stacklevel=3)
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
        pieces = self._pieces(request)
        return _shared(self._team, _checksum(prompt), pieces) if self._team else pieces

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
        ids, adapter = self._token_ids(prompt), self._adapter_number(params.adapter)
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
            Request(
                ids, filled, index, max_length, decode, constraint and constraint.copy(), adapter
            )
            for index in range(params.n)
        ]

    def _adapter_number(self, name: str | None) -> int:
        names = [None, *self._adapters]
        if name not in names:
            hint = suggestion(name or "", self._adapters)
            raise InputError(
                f"There is no adapter {name!r}.{hint or ' Name it in EngineConfig.adapters.'}"
            )
        return names.index(name)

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
        folder = readable_folder(name)
        ours, theirs = self._tokenizer.backend, Tokenizer(folder).backend
        if ours and theirs and ours.get_vocab(False) != theirs.get_vocab(False):
            raise InputError(
                f"The draft model {name} has another vocabulary. Choose one of the same family."
            )
        return Model(folder, self._model.placement)


def _shared(
    team: Team, call: int, pieces: Generator[str, None, Completion]
) -> Generator[str, None, Completion]:
    """Rank 0's pieces, on every rank."""

    def advance() -> Any:
        try:
            return next(pieces)
        except StopIteration as end:
            return asdict(end.value)

    with closing(pieces):
        while isinstance(found := team.share(call, advance), str):
            yield found
    return Completion._from_json(found)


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


def _join(folder: Path, config: EngineConfig) -> Ranks:
    if (started := launched()[1]) != config._ranks:
        architecture = read_architecture(read_json(folder / "config.json"))
        check_split(architecture, config.tensor_parallel, config.pipeline_parallel)
        raise InputError(
            f"tensor_parallel times pipeline_parallel is {config._ranks}, but the number of "
            f"processes is {started}. Start them with: torchrun --nproc-per-node {config._ranks}"
        )
    return Ranks(config)


def _checksum(value: Any) -> int:
    text = json.dumps(
        value, skipkeys=True, default=lambda each: each.tolist() if hasattr(each, "tolist") else 0
    )
    return zlib.crc32(text.encode())
