"""The model that lm-eval knows as "anybit"."""

from typing import Any

from lm_eval.models.huggingface import HFLM

from anybit.backends.placement import place
from anybit.conversion.convert import converted_folder
from anybit.errors import InputError
from anybit.integrations.transformers.models import check_writes_text, load_model
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.nn.layers import set_activations
from anybit.quantization.config import QuantConfig
from anybit.store.hub import with_revision
from anybit.store.resolve import resolve


class HarnessModel(HFLM):  # type: ignore[misc]
    """`pretrained` is a folder or a Hub name, quantized or not. The rest is as for "hf"."""

    def __init__(
        self,
        pretrained: str,
        activations: str | None = None,
        device: str | None = None,
        dtype: str = "float32",
        revision: str | None = None,
        **settings: Any,
    ) -> None:
        if unread := sorted(settings.keys() & {"peft", "delta", "subfolder", "tokenizer"}):
            raise InputError(f"The model 'anybit' does not take {unread[0]}. Use 'hf' for that.")
        source = resolve(with_revision(str(pretrained), revision))
        if source.adapter:
            raise source.adapter_refusal()
        folder = source.fetch() if source.kind in ("float", "anybit") else converted_folder(source)
        check_writes_text(folder)
        model = load_model(folder, dtype, device=place(device).device)
        if activations is not None:
            set_activations(model, QuantConfig(activations=activations).activations)
        super().__init__(model, tokenizer=load_tokenizer(str(folder), model.config), **settings)
