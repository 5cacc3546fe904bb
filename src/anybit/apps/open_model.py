"""From a model's name to a folder that can be loaded, converted or quantized once if need be."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from anybit.checkpoint.config import quantization_entry, stated_quantization
from anybit.checkpoint.side_files import has_tokenizer
from anybit.errors import CheckpointError, InputError
from anybit.quantization.config import QuantConfig
from anybit.store.cache import CONVERTED, Entry
from anybit.store.hub import HubModel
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
        """The entry that would answer this request, if there is one."""
        for config in (self.quantize, self.quantize.for_encoder()) if self.quantize else ():
            copy = Entry(source, config.to_dict())
            if copy.folder.exists() and config == _suited(self.quantize or config, copy.folder):
                return copy
        if self.quantize and self._asks_for_a_size:
            copy = _requantized(source, self.quantize)
            return copy if copy.folder.exists() else None
        converted = Entry(source, CONVERTED)
        if not converted.is_whole() or (self.quantize and not quantization_entry(converted.folder)):
            return None
        self._check_settings(source.name, converted.folder)
        return converted

    @property
    def _asks_for_a_size(self) -> bool:
        """Only that has another library's checkpoint quantized further."""
        return bool({"format", "bits", "size"} & set(self.asked))

    def _folder(self, source: Resolved) -> Path:
        if (
            self.quantize
            and self._asks_for_a_size
            and source.kind in ("foreign", "gguf")
            and not Entry(source, self.quantize.to_dict()).folder.exists()  # of a GGUF of floats
        ):
            return self._quantized_further(source, self.quantize)
        if source.kind != "gguf":
            self._check_settings(source.name, source.path)
        if source.kind in ("float", "anybit"):
            if self.quantize and source.kind == "float":
                return self._quantized(source, source.path, self.quantize)
            return source.fetch()
        from anybit.conversion.convert import converted_folder

        folder = converted_folder(source)
        if self.quantize and not quantization_entry(folder):  # a GGUF file of floats
            return self._quantized(source, folder, self.quantize)
        self._check_settings(source.name, folder)
        return folder

    def _quantized(self, source: Resolved, floats: Path, config: QuantConfig) -> Path:
        config = _suited(config, floats)
        entry = Entry(source, config.to_dict())

        def make(output: Path) -> None:
            from anybit.integrations.transformers.models import check_writes_text, load_config
            from anybit.integrations.transformers.quantize import quantize_to_folder
            from anybit.integrations.transformers.tokenizer import load_tokenizer

            if not is_encoder(floats):
                check_writes_text(floats)
            if source.kind == "float":
                source.fetch()
            # Without its tokenizer the fit would be unweighted, and would be kept for good.
            if has_tokenizer(floats) or (source.snapshot and not source.snapshot.is_online):
                load_tokenizer(str(floats), load_config(floats))
            if self.announce:
                self.announce(entry.folder)
            quantize_to_folder(str(floats), output, config)

        return entry.get(make)

    def _quantized_further(self, source: Resolved, config: QuantConfig) -> Path:
        entry = _requantized(source, config)

        def make(output: Path) -> None:
            from anybit.integrations.transformers.quantize import quantize_to_folder

            if self.announce:
                self.announce(entry.folder)
            quantize_to_folder(source.name, output, config)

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


def _requantized(source: Resolved, config: QuantConfig) -> Entry:
    """Its key differs from the default one, which a run without options would find."""
    return Entry(source, config.to_dict() | {"requantized": True})


def _suited(config: QuantConfig, folder: Path) -> QuantConfig:
    return config.for_encoder() if is_encoder(folder) else config


def _embedding_format(config: QuantConfig) -> str:
    return config.scheme_for(is_embedding=True).format
