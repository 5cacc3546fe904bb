"""From a model's name to a folder that can be loaded, converted or quantized once if need be."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anybit.checkpoint.config import quantization_entry, stated_quantization
from anybit.checkpoint.side_files import has_tokenizer
from anybit.errors import CheckpointError, InputError
from anybit.quantization.config import QuantConfig
from anybit.store.cache import Entry
from anybit.store.hub import HubModel
from anybit.store.records import CONVERTED, FIRST_SETTINGS
from anybit.store.resolve import Resolved, find_base, resolve
from anybit.store.sentence_models import is_encoder

Announce = Callable[[Path], object]


@dataclass(frozen=True)
class OpenedModel:
    folder: Path
    adapter: Path | None = None  # if an adapter was named; then the folder is its base's


def open_model(
    model: str,
    quantize: QuantConfig | None = None,
    asked: Collection[str] = (),
    announce: Announce | None = None,
) -> OpenedModel:
    """`model` is a Hub name, a folder or a GGUF file. The caller must apply the result's adapter.

    Another library's checkpoint is converted into the cache, and with `quantize`, a float model
    for text is quantized into it. `asked` names the settings that the user chose, which a quantized
    model must already have. `announce` is told the entry's folder before it is quantized.
    """
    return _Opening(quantize, asked, announce, takes_adapter=True).open(model)


def open_folder(
    model: str,
    quantize: QuantConfig | None = None,
    asked: Collection[str] = (),
    announce: Announce | None = None,
) -> Path:
    """`open_model`, for callers that need a whole model. An adapter is refused before any work."""
    return _Opening(quantize, asked, announce, takes_adapter=False).open(model).folder


@dataclass(frozen=True)
class _Opening:
    quantize: QuantConfig | None
    asked: Collection[str]
    announce: Announce | None
    takes_adapter: bool

    def open(self, model: str) -> OpenedModel:
        base = self._allowed(find_base(model))
        # A Hub model is looked for in the cache first, so that a warm start downloads nothing.
        cached = self._cached(base) if isinstance(base.place, HubModel) else None
        if cached and cached.serves_warm():
            return OpenedModel(cached.folder, base.adapter)
        try:
            source = self._allowed(resolve(model))
            return OpenedModel(self._folder(source), source.adapter)
        except CheckpointError as error:
            if not cached or not cached.is_whole():
                raise
            warnings.warn(
                f"The cached copy of {base.name} is out of date, and is used all the same. {error}",
                stacklevel=3,
            )
            return OpenedModel(cached.folder, base.adapter)

    def _allowed(self, source: Resolved) -> Resolved:
        if source.adapter and not self.takes_adapter:
            raise source.adapter_refusal()
        return source

    def _cached(self, source: Resolved) -> Entry | None:
        """The entry that would answer this request, told from the cache alone."""
        if copy := self._existing_copy(source):
            return copy
        converted = Entry(source, CONVERTED)
        if self._asks_for_a_size or not converted.is_whole():
            return None
        if self.quantize and not quantization_entry(converted.folder):
            return None
        self._check_settings(source.name, converted.folder)
        return converted

    def _existing_copy(self, source: Resolved) -> Entry | None:
        """A copy's own files show whether the model is an encoder, whose default differs."""
        if not (given := self.quantize):
            return None
        for config in (given, given.for_encoder()):
            copy = _copy_entry(source, config)
            if copy.folder.exists() and config == _suited(given, copy.folder):
                return copy
        further = _copy_entry(source, given, is_further=True)
        return further if self._asks_for_a_size and further.folder.exists() else None

    @property
    def _asks_for_a_size(self) -> bool:
        """Only that has another library's checkpoint quantized further."""
        return bool(self.quantize and {"format", "bits", "size"} & set(self.asked))

    def _folder(self, source: Resolved) -> Path:
        config, is_imported = self.quantize, source.kind in ("foreign", "gguf")
        if config and is_imported and self._asks_for_a_size:
            # A GGUF file of floats may have been quantized so without being asked.
            copy = self._existing_copy(source) or _copy_entry(source, config, is_further=True)
            return self._quantized(copy, config, lambda: source.name)
        if source.kind != "gguf":
            self._check_settings(source.name, source.path)
        if is_imported:
            from anybit.conversion.convert import converted_folder

            folder = converted_folder(source)
            self._check_settings(source.name, folder)
        else:
            folder = source.path
        if not config or source.kind == "anybit" or quantization_entry(folder):
            return folder if is_imported else source.fetch()
        config = _suited(config, folder)
        floats = partial(_fetched_floats, source, folder)
        return self._quantized(_copy_entry(source, config), config, floats)

    def _quantized(self, entry: Entry, config: QuantConfig, get_model: Callable[[], str]) -> Path:
        def make(output: Path) -> None:
            from anybit.integrations.transformers.quantize import quantize_to_folder

            model = get_model()
            if self.announce:
                self.announce(entry.folder)
            quantize_to_folder(model, output, config)

        return entry.get(make)

    def _check_settings(self, name: str, folder: Path) -> None:
        """Refuses settings that a quantized model does not have."""
        if not self.quantize or not self.asked or not (entry := stated_quantization(folder)):
            return
        method = entry["quant_method"]
        if method := entry.get("converted_from") if method == "anybit" else method:
            raise InputError(
                f"{name} is already quantized, by {method}. Drop the options for quantizing "
                f"({', '.join(self.asked)}), or to quantize the original further, give a format."
            )
        if not entry.get("embedding_format") and "embedding_format" in self.asked:
            entry["embedding_format"] = _embedding_format(QuantConfig(entry.get("format", "any4")))
        if entry.get("bits") or entry.get("size"):
            entry["format"] = "mixed"
        settings = self.quantize.to_dict() | {"embedding_format": _embedding_format(self.quantize)}
        for setting in self.asked:
            if entry.get(setting) != settings[setting]:
                raise InputError(
                    f"{name} is already quantized, with {setting} {entry.get(setting)!r}. "
                    "Drop that option, or start from the float model."
                )


def _copy_entry(source: Resolved, config: QuantConfig, is_further: bool = False) -> Entry:
    """A model that is quantized further has a key which a run without options does not find."""
    return Entry(source, _key_settings(config) | ({"requantized": True} if is_further else {}))


def _key_settings(config: QuantConfig) -> dict[str, Any]:
    given, defaults = config.to_dict(), type(config)().to_dict()
    chosen = {name: value for name, value in given.items() if value != defaults[name]}
    return {name: given[name] for name in FIRST_SETTINGS} | chosen


def _fetched_floats(source: Resolved, folder: Path) -> str:
    """Refuses, before the download where it can, what should not be quantized."""
    from anybit.integrations.transformers.models import check_writes_text, load_config
    from anybit.integrations.transformers.tokenizer import load_tokenizer

    if not is_encoder(folder):
        check_writes_text(folder)
    if source.kind == "float":
        source.fetch()
    # Without its tokenizer the fit would be unweighted, and would be kept for good.
    if has_tokenizer(folder) or (source.snapshot and not source.snapshot.is_online):
        load_tokenizer(str(folder), load_config(folder))
    return str(folder)


def _suited(config: QuantConfig, folder: Path) -> QuantConfig:
    return config.for_encoder() if is_encoder(folder) else config


def _embedding_format(config: QuantConfig) -> str:
    return config.scheme_for(is_embedding=True).format
