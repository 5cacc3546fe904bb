"""The tokenizer, chat template and end tokens that each adapter's requests get."""

from dataclasses import replace
from pathlib import Path

from anybit.checkpoint.adapter import holds_adapter
from anybit.engine.config import EngineConfig
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.inputs import InputProcessor
from anybit.engine.model import Model
from anybit.engine.params import ModelDefaults
from anybit.engine.text.tokenizer import Tokenizer


def input_processors(
    folder: Path, model: Model, config: EngineConfig
) -> dict[str | None, InputProcessor]:
    """By the adapters' names, with None for a request that names none."""
    tokenizer, defaults = Tokenizer(folder), ModelDefaults.read(folder)
    if holds_adapter(folder):
        defaults = _ending_also(defaults, tokenizer.eos_id)
    shared: dict[tuple[Tokenizer, int], Grammars] = {}
    processors = {}
    for number, name in enumerate([None, *config.adapters]):
        own_tokenizer, own_defaults, size = tokenizer, defaults, model.vocabularies[number]
        if adapter := model.adapters[number]:
            if (adapter.folder / "generation_config.json").exists():
                stated = ModelDefaults.read(adapter.folder)
                own_defaults = _ending_also(stated, *defaults.eos_token_ids)
            if adapter.has_tokenizer or adapter.has_chat_settings:
                own_tokenizer = Tokenizer(folder, adapter.folder)
                own_defaults = _ending_also(own_defaults, own_tokenizer.eos_id)
        grammars = shared.setdefault((own_tokenizer, size), Grammars(own_tokenizer, size))
        processors[name] = InputProcessor(
            own_tokenizer, grammars, own_defaults, config, size, number
        )
    return processors


def _ending_also(defaults: ModelDefaults, *tokens: int | None) -> ModelDefaults:
    """A tuning often brings a new end token, and PEFT saves no generation_config.json with it."""
    ends = defaults.eos_token_ids | {each for each in tokens if each is not None}
    return replace(defaults, eos_token_ids=ends)
