"""The tokenizer, chat template and end tokens that each adapter's requests get."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.engine.config import EngineConfig
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.inputs import InputProcessor
from anybit.engine.model import Model
from anybit.engine.params import ModelDefaults
from anybit.engine.text.tokenizer import Tokenizer


def input_processors(
    folder: Path, model: Model, config: EngineConfig
) -> dict[str | None, InputProcessor]:
    tokenizer, size = Tokenizer(folder), model.vocabulary
    base = InputProcessor(
        tokenizer, Grammars(tokenizer, size), ModelDefaults.read(folder), config, size
    )
    return adapted_processors(folder, base, model.adapters, model.vocabularies)


def adapted_processors(
    folder: Path,
    base: InputProcessor,
    adapters: Sequence[Adapter | None],
    vocabularies: Sequence[int],
) -> dict[str | None, InputProcessor]:
    """By the adapters' names, with None for a request that names none."""
    defaults = base.defaults
    if holds_adapter(folder):
        defaults = _ending_also(defaults, base.tokenizer.eos_id)
    shared = {(base.tokenizer, base.vocabulary): base.grammars}
    processors = {}
    for number, name in enumerate([None, *base.config.adapters]):
        tokenizer, own, size = base.tokenizer, defaults, vocabularies[number]
        if adapter := adapters[number]:
            if (adapter.folder / "generation_config.json").exists():
                own = _ending_also(ModelDefaults.read(adapter.folder), *defaults.eos_token_ids)
            if adapter.has_tokenizer or adapter.has_chat_settings:
                tokenizer = Tokenizer(folder, adapter.folder)
                own = _ending_also(own, tokenizer.eos_id)
        grammars = shared.setdefault((tokenizer, size), Grammars(tokenizer, size))
        processors[name] = replace(
            base,
            tokenizer=tokenizer,
            grammars=grammars,
            defaults=own,
            vocabulary=size,
            adapter=number,
        )
    return processors


def _ending_also(defaults: ModelDefaults, *tokens: int | None) -> ModelDefaults:
    """A tuning often brings a new end token, and PEFT saves no generation_config.json with it."""
    ends = defaults.eos_token_ids | {each for each in tokens if each is not None}
    return replace(defaults, eos_token_ids=ends)
