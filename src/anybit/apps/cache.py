"""Quantizes a model once, and finds it again."""

from collections.abc import Callable, Iterable
from pathlib import Path

from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.staging import OutputExistsError
from anybit.conversion.convert import readable_folder
from anybit.errors import CheckpointError, InputError
from anybit.quantization.config import QuantConfig
from anybit.store.locate import cache_folder


def quantized_folder(
    model: str,
    config: QuantConfig,
    asked: Iterable[str],
    before_quantizing: Callable[[Path], object],
) -> Path:
    """The language model itself if it is quantized, or else its copy in the cache, made if need be.

    `asked` names the settings that the user chose, which a quantized model must already have.
    """
    settings = config.to_dict()
    cached = cache_folder(model, settings)
    if (cached / "config.json").exists():
        return cached
    source = readable_folder(model)
    if entry := quantization_entry(source):
        if (method := entry.get("converted_from")) and (options := ", ".join(asked)):
            raise InputError(
                f"{model} is already quantized, by {method}. Drop the options for quantizing "
                f"({options}), or start from the float model."
            )
        if not entry.get("embedding_format") and "embedding_format" in asked:
            entry["embedding_format"] = (
                QuantConfig(entry.get("format", "any4"))._scheme(is_embedding=True).format
            )
        if entry.get("bits") or entry.get("size"):
            entry["format"] = "mixed"
        settings["embedding_format"] = config._scheme(is_embedding=True).format
        for name in asked:
            if entry.get(name) != settings[name]:
                raise InputError(
                    f"{model} is already quantized, with {name} {entry.get(name)!r}. "
                    "Drop that option, or start from the float model."
                )
        return source
    before_quantizing(cached)
    from anybit.integrations.transformers.models import check_writes_text
    from anybit.integrations.transformers.quantize import quantize_to_folder

    check_writes_text(source)
    try:
        quantize_to_folder(str(source), cached, config)
    except OutputExistsError:
        if not (cached / "config.json").exists():  # or else another run has just made it
            raise CheckpointError(f"The cached model {cached} is incomplete. Delete it.") from None
    return cached
