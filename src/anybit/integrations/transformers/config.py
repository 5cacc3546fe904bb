"""anybit's entry in config.json, in the mutable form that Transformers expects."""

from dataclasses import fields
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

import anybit.quantization.config
from anybit.checkpoint.config import check_version
from anybit.errors import InputError, suggestion


# Transformers compares this class's name with that of the config that a user passes.
@register_quantization_config("anybit")
class QuantConfig(QuantizationConfigMixin):
    def __init__(self, **entry: Any) -> None:
        entry = {"format_version": 1, "quantized_tensors": None} | entry
        check_version(entry)
        vars(self).update(entry, quant_method="anybit")

    def _settings(self, strict: bool) -> anybit.quantization.config.QuantConfig:
        """Unless `strict`, only what a loaded model needs: the rest just records the fit."""
        kind = anybit.quantization.config.QuantConfig
        known = [each.name for each in fields(kind)]
        entry = self.to_dict()
        if not strict:
            return kind(activations=entry.get("activations", "int8"))
        for key in entry.keys() - {*known, "quant_method", "format_version", "quantized_tensors"}:
            raise InputError(f"{key!r} is not a setting of anybit.{suggestion(key, known)}")
        return kind(**{key: entry[key] for key in known if key in entry})


ConfigEntry = QuantConfig  # for code that also has the user's settings in hand
