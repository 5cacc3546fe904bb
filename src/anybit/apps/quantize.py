"""`anybit.quantize`, which serves plain modules and Transformers' models alike."""

import sys
from typing import Any, TypeVar

from torch import nn

from anybit.errors import InputError
from anybit.nn.experts import separate_experts
from anybit.quantization.calibration.sources import Calibration
from anybit.quantization.config import QuantConfig
from anybit.quantization.efforts import quantize_targets
from anybit.quantization.plan import plan
from anybit.quantization.workspace import Workspace
from anybit.quantization.writer import ModuleWriter

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    config: QuantConfig | None = None,
    *,
    tokenizer: Any = None,
    calibration: Calibration = None,
) -> Model:
    """Quantizes the linear and embedding layers of any module in place, and returns it.

    The fit is calibrated on a built-in text, or from effort "balanced" on text that the model
    writes. Both need a `tokenizer`; a model from `from_pretrained` finds its own. `calibration`
    may instead be a prompt, a text or JSON Lines file, an iterable of texts or chats, or one of
    the model's inputs (each a tensor, a tuple or a dict). With none, all columns count the same.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"quantize takes an nn.Module, not {type(model).__name__}. "
            "For a matrix, use quantize_tensor."
        )
    config = QuantConfig() if config is None else config
    if not isinstance(config, QuantConfig):
        raise InputError(f"config must be an anybit.QuantConfig, not {config!r}.")
    if "transformers.modeling_utils" not in sys.modules:
        with Workspace() as workspace:
            targets, writer = plan(model, config), ModuleWriter(model)
            quantize_targets(model, targets, config, tokenizer, calibration, workspace, writer)
        return model

    from anybit.integrations.transformers import mark_quantized, module_writer, own_tokenizer
    from anybit.integrations.transformers.encoder import encodes
    from anybit.integrations.transformers.quantizer_patches import loaded_revision
    from anybit.integrations.transformers.sampling import SAMPLERS

    config = config.for_encoder() if encodes(model) else config
    with separate_experts(model), Workspace() as workspace:
        targets, writer = plan(model, config), module_writer(model)
        if tokenizer is None:
            tokenizer = own_tokenizer(model, calibration is None, loaded_revision(model))
        applied = quantize_targets(
            model, targets, config, tokenizer, calibration, workspace, writer, SAMPLERS
        )
    mark_quantized(model, applied)
    return model
