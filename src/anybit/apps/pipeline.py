"""`anybit.pipeline`: Transformers' text-generation pipeline, on the engine."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from anybit.accelerator import get_accelerator
from anybit.apps.cache import quantized_folder
from anybit.apps.chat import load_engine
from anybit.conversion.convert import readable_folder
from anybit.engine.config import EngineConfig
from anybit.engine.engine import Engine
from anybit.engine.params import Completion, SamplingParams
from anybit.errors import AnybitError, InputError, suggestion
from anybit.quantization.config import QuantConfig

_SAME_NAMES = ("top_k", "top_p", "min_p", "repetition_penalty")
# These choose how Transformers pads, batches and stores. The engine needs none of them.
_NO_EFFECT = (
    "pad_token_id",
    "batch_size",
    "num_workers",
    "use_cache",
    "padding",
    "truncation",  # a prompt past the context is an error either way
    "dtype",
    "torch_dtype",
    "trust_remote_code",
)
# These are accepted only with the value that asks for nothing.
_NEUTRAL = {
    "num_beams": 1,
    "clean_up_tokenization_spaces": False,
    "skip_special_tokens": True,
}
_OPTIONS = (
    *(
        "max_new_tokens",
        "max_length",
        "do_sample",
        "temperature",
        "num_return_sequences",
        "eos_token_id",
    ),
    *("stop_strings", "return_full_text", "return_text", "return_tensors", "add_special_tokens"),
    *(
        "continue_final_message",
        "prefix",
        "tools",
        "documents",
        "tokenizer_encode_kwargs",
        *_SAME_NAMES,
        *_NO_EFFECT,
        *_NEUTRAL,
    ),
)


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
    if task != "text-generation":
        raise InputError(
            f"anybit.pipeline does 'text-generation', not {task!r}. Use Transformers' pipeline."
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
    engine_config = _with_device(engine_config or EngineConfig(), options)
    if engine_config.adapters:
        raise InputError("anybit.pipeline cannot choose an adapter. Use anybit.Engine.")
    if options.pop("tokenizer", name) not in (name, model, None):
        raise InputError("The engine uses the model's own tokenizer. Drop `tokenizer`.")
    folder = (
        quantized_folder(name, config, config.to_dict(), lambda cached: None)
        if config
        else readable_folder(name)
    )
    if engine := load_engine(folder, engine_config):
        return _TextGeneration(engine, folder, _checked(options))

    import transformers

    from anybit.integrations.transformers.models import check_writes_text, load_config, load_model
    from anybit.integrations.transformers.tokenizer import load_tokenizer

    if load_config(folder).is_encoder_decoder:
        raise InputError(f"{name} is not a causal language model, which 'text-generation' needs.")
    check_writes_text(folder)
    loaded = load_model(folder)
    options = {key: value for key, value in options.items() if "dtype" not in key}
    return transformers.pipeline(
        "text-generation", loaded, tokenizer=load_tokenizer(str(folder), loaded.config), **options
    )


def _with_device(config: EngineConfig, options: dict[str, Any]) -> EngineConfig:
    """Takes Transformers' two ways to name a device out of the options."""
    for key in ("device", "device_map"):
        device = options.pop(key, None)
        if isinstance(device, Mapping) and list(device) == [""]:
            device = device[""]
        if isinstance(device, int):
            device = "cpu" if device < 0 else f"{get_accelerator().device.type}:{device}"
            if device.startswith("cpu:"):
                raise InputError(f"{key} is the index of a GPU, but none can be used. Drop it.")
        if device is not None and device != "auto":
            placed = replace(config, device=device)
            if config.device not in (None, placed.device):
                raise InputError(f"{key} is {device}, but {config.device} was asked for too.")
            config = placed
    return config


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in options.items() if value is not None}
    for key, value in given.items():
        if key not in _OPTIONS or value != _NEUTRAL.get(key, value):
            hint = "" if key in _OPTIONS else suggestion(key, _OPTIONS)
            raise InputError(f"anybit.pipeline does not support {key}={value!r}.{hint}")
    return given


class _TextGeneration:
    def __init__(self, engine: Engine, folder: Path, options: dict[str, Any]) -> None:
        self._folder = folder
        self._engine = engine
        self._options = options

    @cached_property
    def tokenizer(self) -> Any:
        """Transformers' own, for code that reads its ids or applies its template."""
        from anybit.integrations.transformers.models import load_config
        from anybit.integrations.transformers.tokenizer import load_tokenizer

        return load_tokenizer(str(self._folder), load_config(self._folder))

    def __call__(self, text_inputs: Any, **options: Any) -> list[Any]:
        options = self._options | _checked(options)
        prompts = (
            list(text_inputs)
            if isinstance(text_inputs, Iterable) and not isinstance(text_inputs, str | Mapping)
            else text_inputs
        )
        is_one = not isinstance(prompts, list) or (
            bool(prompts) and isinstance(prompts[0], Mapping)
        )
        prompts = [prompts] if is_one else prompts
        ids = [self._engine._token_ids(self._encode(prompt, options)) for prompt in prompts]
        completions = self._engine.generate(ids, [self._params(len(each), options) for each in ids])
        n = options.get("num_return_sequences", 1)
        results = [
            [
                self._record(prompt, own, each, options)
                for each in completions[index * n : (index + 1) * n]
            ]
            for index, (prompt, own) in enumerate(zip(prompts, ids, strict=True))
        ]
        return results[0] if is_one else results

    def _encode(self, prompt: Any, options: dict[str, Any]) -> list[int]:
        tokenizer = self._engine._tokenizer
        extra = options.get("tokenizer_encode_kwargs", {})
        if isinstance(prompt, str):
            if extra:
                raise InputError(
                    "tokenizer_encode_kwargs go to the chat template, so they need a chat."
                )
            return tokenizer.encode(
                f"{options.get('prefix', '')}{prompt}", options.get("add_special_tokens", True)
            )
        if (
            not isinstance(prompt, list | tuple)
            or not prompt
            or not isinstance(prompt[-1], Mapping)
        ):
            raise InputError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
        variables = {key: options.get(key) for key in ("tools", "documents")}
        return tokenizer.encode_chat(prompt, _continues(prompt, options), **variables | extra)

    def _params(self, prompt_length: int, options: dict[str, Any]) -> SamplingParams:
        # Where the model does not say, Transformers' pipeline samples, unlike its `generate`.
        defaults = {"do_sample": True, "temperature": 0.7, "top_k": 50}
        settings = {**defaults, **self._engine._defaults.settings, **options}
        max_tokens = options.get("max_new_tokens")
        if max_tokens is None and "max_length" in options:
            max_tokens = options["max_length"] - prompt_length
            if max_tokens < 1:
                raise InputError(
                    f"The prompt's {prompt_length} tokens already fill max_length. "
                    "Use max_new_tokens."
                )
        filters: dict[str, Any] = {name: settings.get(name) for name in _SAME_NAMES}
        eos = torch.as_tensor(options.get("eos_token_id", [])).reshape(-1).tolist()
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=settings["temperature"] if settings["do_sample"] else 0,
            n=options.get("num_return_sequences", 1),
            stop=options.get("stop_strings", ()),
            stop_token_ids=eos,
            ignore_eos="eos_token_id" in options,
            seed=int(torch.randint(2**62, (), device="cpu")),  # so that `set_seed` works
            **filters,
        )

    def _record(
        self, prompt: Any, ids: list[int], completion: Completion, options: dict[str, Any]
    ) -> dict[str, Any]:
        if completion.error:
            raise AnybitError(completion.error)
        if options.get("return_tensors"):
            return {"generated_token_ids": ids + completion.token_ids}
        # As in Transformers, this keeps a stop string, which `completion.text` leaves out.
        text = self._engine._tokenizer.decode(completion.token_ids)
        if not options.get("return_full_text", True):
            return {"generated_text": text}
        if isinstance(prompt, str):
            return {"generated_text": prompt + text}
        if _continues(prompt, options):
            return {
                "generated_text": [
                    *prompt[:-1],
                    {**prompt[-1], "content": prompt[-1]["content"] + text},
                ]
            }
        return {"generated_text": [*prompt, {"role": "assistant", "content": text}]}


def _continues(chat: Any, options: dict[str, Any]) -> bool:
    return bool(options.get("continue_final_message", chat[-1].get("role") == "assistant"))
