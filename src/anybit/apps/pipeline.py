"""`anybit.pipeline`: Transformers' text-generation pipeline, on the engine."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import torch

from anybit.apps import pipeline_options as rules
from anybit.apps.engine import Engine, any_engine
from anybit.apps.open_model import OpenedModel, open_model
from anybit.checkpoint.adapter import Adapter
from anybit.engine.config import EngineConfig
from anybit.engine.images import ImagePrompt
from anybit.engine.inputs import InputProcessor
from anybit.engine.params import SamplingParams
from anybit.engine.text.image_parts import take_images
from anybit.errors import AnybitError, InputError
from anybit.quantization.config import QuantConfig
from anybit.store.hub import with_revision

# Where the model does not say, Transformers' pipeline samples, unlike its `generate`.
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50}
_TASKS = ("text-generation", "image-text-to-text")

Encoded = list[int] | ImagePrompt


def pipeline(
    task: str = "text-generation",
    model: str | os.PathLike[str] | None = None,
    *,
    quantization_config: QuantConfig | None = None,
    engine_config: EngineConfig | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Called like Transformers' `pipeline`. A `quantization_config` quantizes, into the cache."""
    if task not in _TASKS:
        raise InputError(
            f"anybit.pipeline does {' and '.join(map(repr, _TASKS))}, not {task!r}. Use "
            "Transformers' pipeline."
        )
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            "model must be a Hub name or a folder. Save a loaded model with save_pretrained first."
        )
    options = {**(model_kwargs or {}), **options}
    config = options.pop("quantization_config", quantization_config)
    if not isinstance(config, QuantConfig | None):
        raise InputError(
            f"quantization_config must be an anybit.QuantConfig, not {type(config).__name__}."
        )
    if not isinstance(engine_config, EngineConfig | None):
        raise InputError(f"engine_config must be an anybit.EngineConfig, not {engine_config!r}.")
    name = os.fspath(model)
    engine_config = rules.take_device(engine_config or EngineConfig(), options)
    if engine_config.adapters:
        raise InputError("anybit.pipeline cannot choose an adapter. Name one as the model.")
    if options.pop("tokenizer", name) not in (name, model, None):
        raise InputError("The engine uses the model's own tokenizer. Drop `tokenizer`.")
    dtype, trusts_code = rules.take_dtype(options), options.pop("trust_remote_code", None)
    revision = options.pop("revision", None)
    opened = open_model(with_revision(name, revision), config, config.to_dict() if config else ())
    if trusts_code:
        rules.check_remote_code(opened.folder)
    engine = any_engine(opened, engine_config, dtype)
    if engine.route == "native":
        rules.check_dtype(opened.folder, dtype)
    if not engine.inputs().continues_prompt:
        raise InputError(f"{name} is not a causal language model, which {task!r} needs.")
    if task == "image-text-to-text" and engine.inputs().vision is None:
        raise InputError(f"{name} cannot see images, which {task!r} needs.")
    kind = _TextGeneration if task == "text-generation" else _ImageTextToText
    return kind(engine, opened, rules.merged({}, options, engine.route))


class _TextGeneration:
    def __init__(self, engine: Engine, model: OpenedModel, options: dict[str, Any]) -> None:
        self._model = model
        self._engine, self._options = engine, options

    @property
    def _inputs(self) -> InputProcessor:
        return self._engine.inputs()

    @cached_property
    def tokenizer(self) -> Any:
        """Transformers' own, for code that reads its ids or applies its template."""
        from anybit.integrations.transformers.models import load_config
        from anybit.integrations.transformers.tokenizer import load_tokenizer

        folder, adapter = self._model.folder, self._model.adapter
        source = adapter if adapter and Adapter(adapter).has_tokenizer else folder
        return load_tokenizer(str(source), load_config(folder))

    def __call__(self, text_inputs: Any, **options: Any) -> list[Any]:
        return self._answer(text_inputs, options)

    def _answer(self, text_inputs: Any, options: dict[str, Any]) -> list[Any]:
        # Transformers needs to be handed its own tokenizer along with stop_strings.
        if "tokenizer" in options and options.pop("tokenizer") not in (None, self.tokenizer):
            raise InputError("The engine uses the model's own tokenizer. Drop `tokenizer`.")
        options = rules.merged(self._options, options, self._engine.route)
        prompts = (
            list(text_inputs)
            if isinstance(text_inputs, Iterable) and not isinstance(text_inputs, str | Mapping)
            else text_inputs
        )
        is_one = not isinstance(prompts, list) or (
            bool(prompts) and isinstance(prompts[0], Mapping)
        )
        prompts = [prompts] if is_one else prompts
        encode = partial(self._encode, options=options)
        with ThreadPoolExecutor(options.get("num_workers") or 1) as pool:
            route, each_of = None, pool.map if options.get("num_workers") else map
            while route != self._engine.route:  # which an image may change
                route, ids = self._engine.route, list(each_of(encode, prompts))
        size = options.get("batch_size") or len(ids) or 1
        batches = (ids[first : first + size] for first in range(0, len(ids), size))
        answers = [each for batch in batches for each in self._generate(batch, options)]
        results = [
            self._records(*each, options)
            for each in zip(prompts, map(_ids, ids), answers, strict=True)
        ]
        return results[0] if is_one else results

    def _encode(self, prompt: Any, options: dict[str, Any]) -> Encoded:
        rules.check_kind(prompt, options)
        tokenizer = self._inputs.tokenizer
        if isinstance(prompt, str):
            text = f"{options.get('prefix', '')}{prompt}"
            ids = tokenizer.encode(text, options.get("add_special_tokens", True))
        else:
            variables: dict[str, Any] = {key: options.get(key) for key in ("tools", "documents")}
            variables |= options.get("tokenizer_encode_kwargs", {})
            variables["continue_last"] = _continues(prompt, options)
            if take_images(prompt)[1]:  # it is never cut, since an image is whole or nothing
                return self._engine.encode(prompt, **variables)
            ids = tokenizer.encode_chat(prompt, **variables)
        config = self._engine.config
        limit = min(options.get("max_length") or len(ids), config.max_input_len or 0)
        if rules.is_truncating(options) and len(ids) > limit:
            if isinstance(prompt, str):  # Transformers' keeps the special tokens at both ends
                specials = options.get("add_special_tokens", True)
                ids = self.tokenizer.encode(
                    text, add_special_tokens=specials, truncation=True, max_length=limit
                )
            else:
                ids = ids[-limit:] if self.tokenizer.truncation_side == "left" else ids[:limit]
        if options.get("handle_long_generation"):
            room = (config.max_seq_len or 0) - self._max_new_tokens(len(ids), options)
            if room < 1:
                raise InputError("max_new_tokens leaves no room for a prompt. Lower it.")
            ids = ids[-room:]
        return self._inputs.token_ids(ids)

    def _generate(self, prompts: list[Encoded], options: dict[str, Any]) -> list[list[list[int]]]:
        """For each prompt, the new tokens of each of its sequences."""
        settings = {**_SAMPLING, **self._inputs.defaults.settings, **options}
        if rules.lacking(options) or settings.get("num_beams", 1) > 1:
            return [self._search(each, settings, options) for each in prompts]
        params = [self._params(len(each), settings, options) for each in prompts]
        completions, n = self._engine.generate(prompts, params), params[0].n
        for each in completions:
            if each.error:
                raise AnybitError(each.error)
        tokens = [each.token_ids for each in completions]
        return [tokens[first : first + n] for first in range(0, len(tokens), n)]

    def _search(
        self, prompt: Encoded, settings: dict[str, Any], options: dict[str, Any]
    ) -> list[list[int]]:
        """Only the eager route gets here."""
        program: Any = self._engine.core.program
        own = {key: settings[key] for key in ("num_beams", *rules.GENERATION) if key in settings}
        own |= {"max_new_tokens": self._max_new_tokens(len(prompt), options), "max_length": None}
        if own.get("stop_strings"):
            own["tokenizer"] = self.tokenizer
        if isinstance(prompt, ImagePrompt) and prompt.images:
            own |= prompt.images.model_inputs() or {}
        return list(program.search(_ids(prompt), **own | rules.lacking(options)))

    def _max_new_tokens(self, prompt_length: int, options: dict[str, Any]) -> int:
        asked = options.get("max_new_tokens")
        if asked is None and "max_length" in options:
            asked = options["max_length"] - prompt_length
            if asked < 1:
                raise InputError(
                    f"The prompt's {prompt_length} tokens already fill max_length. "
                    "Use max_new_tokens."
                )
        params = SamplingParams(max_tokens=asked)
        return self._inputs.defaults.fill(params, prompt_length, 0).max_tokens or 1

    def _params(
        self, prompt_length: int, settings: dict[str, Any], options: dict[str, Any]
    ) -> SamplingParams:
        filters: dict[str, Any] = {name: settings.get(name) for name in rules.FILTERS}
        return SamplingParams(
            max_tokens=self._max_new_tokens(prompt_length, options),
            temperature=settings["temperature"] if settings["do_sample"] else 0,
            n=options.get("num_return_sequences", 1),
            stop=options.get("stop_strings", ()),
            stop_token_ids=options.get("eos_token_id", ()),
            ignore_eos="eos_token_id" in options,
            seed=int(torch.randint(2**62, (), device="cpu")),  # so that `set_seed` works
            **filters,
        )

    def _records(
        self, prompt: Any, ids: list[int], answers: list[list[int]], options: dict[str, Any]
    ) -> list[dict[str, Any]]:
        if not options.get("return_tensors"):
            return [{"generated_text": self._text(prompt, ids, each, options)} for each in answers]
        padding = [options["pad_token_id"]] if "pad_token_id" in options else []
        longest = max(map(len, answers))
        first = ids if options.get("return_full_text", True) else []
        return [
            {"generated_token_ids": first + each + padding * (longest - len(each))}
            for each in answers
        ]

    def _text(self, prompt: Any, ids: list[int], answer: list[int], options: dict[str, Any]) -> Any:
        """As in Transformers, it keeps a stop string, which `Completion.text` leaves out."""
        tokenizer = self._inputs.tokenizer
        continues = isinstance(prompt, str) or _continues(prompt, options)
        decoder = tokenizer.decoder(
            () if options.get("skip_special_tokens", True) else tokenizer.special_tokens
        )
        whole = decoder.after(decoder.context(ids) if continues else [], answer)
        if options.get("clean_up_tokenization_spaces"):
            whole = self.tokenizer.clean_up_tokenization(whole)
        if not options.get("return_full_text", True):
            return whole
        if isinstance(prompt, str):
            return prompt + whole
        if not continues:
            return [*prompt, {"role": "assistant", "content": whole}]
        *earlier, last = prompt
        content = last.get("content") or ""
        if isinstance(content, str):
            return [*earlier, {**last, "content": content + whole}]
        parts = [*content[:-1], {**content[-1], "text": content[-1].get("text", "") + whole}]
        return [*earlier, {**last, "content": parts}]


class _ImageTextToText(_TextGeneration):
    def __call__(self, images: Any = None, text: Any = None, **options: Any) -> list[Any]:  # type: ignore[override]
        """Takes chats, or a text with one or more images, which become a message of the user's."""
        options = {**options.pop("generate_kwargs", {}), **options}
        if images is None or text is None:
            chats = text if images is None else images
            return _with_inputs(self._answer(chats, options), chats)
        if not isinstance(text, str):
            raise InputError("With `images`, `text` must be one text. For more, give chats.")
        given = images if isinstance(images, list | tuple) else [images]
        parts = [*({"type": "image", "image": each} for each in given), {"text": text}]
        records = self._answer([{"role": "user", "content": parts}], options)
        for record in records:
            if isinstance(chat := record.get("generated_text"), list):
                record["generated_text"] = text + chat[-1]["content"]
        return _with_inputs(records, text)


def _with_inputs(results: list[Any], given: Any) -> list[Any]:
    if results and isinstance(results[0], list):
        return list(map(_with_inputs, results, given))
    return [{"input_text": given, **each} for each in results]


def _ids(prompt: Encoded) -> list[int]:
    return prompt.ids if isinstance(prompt, ImagePrompt) else prompt


def _continues(chat: Any, options: dict[str, Any]) -> bool:
    return bool(options.get("continue_final_message", chat[-1].get("role") == "assistant"))
