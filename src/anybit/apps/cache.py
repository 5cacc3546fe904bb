"""Going: use `open_folder`."""

from collections.abc import Callable, Iterable
from pathlib import Path

from anybit.apps.open_model import open_folder
from anybit.quantization.config import QuantConfig


def quantized_folder(
    model: str, config: QuantConfig, asked: Iterable[str], announce: Callable[[Path], object]
) -> Path:
    return open_folder(model, config, list(asked), announce)
