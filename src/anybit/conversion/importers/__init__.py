"""The checkpoints that can be read. Each importer yields the quantized matrices of one library."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

import torch

from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.checkpoint.config import read_json, stated_quantization, without_quantization
from anybit.checkpoint.side_files import copy_adapter, copy_side_files
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.conversion.importers import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    own,
)
from anybit.conversion.matrices import Matrix
from anybit.conversion.source import FLOATS, Entry, Item, Source, Tensors, unsupported
from anybit.errors import AnybitError, InputError
from anybit.formats.state import damaged
from anybit.store.verified import verify_once

# By the `quant_method` in config.json.
IMPORTERS: Mapping[str, Callable[[Entry, Tensors], Iterator[Matrix]]] = MappingProxyType(
    {
        "anybit": own.read,
        "bitsandbytes": bitsandbytes.read,
        "gptq": gptq.read,
        "awq": awq.read,
        "compressed-tensors": compressed_tensors.read,
        "mxfp4": mxfp4.read,
        "fp8": fp8.read,
        "modelopt": modelopt.read,
    }
)


def open_source(path: Path) -> Source:
    """`path` is a Transformers folder or a GGUF file."""
    if path.is_dir():
        return _open_folder(path)
    try:
        from anybit.conversion.importers.gguf import open_gguf
    except ModuleNotFoundError as error:
        raise AnybitError(
            f"Reading GGUF needs {error.name}. Install it with: pip install 'anybit[gguf]'"
        ) from error
    return open_gguf(path)


def _open_folder(folder: Path) -> Source:
    entry = stated_quantization(folder)
    if entry is None:
        raise InputError(f"{folder} is not quantized. To quantize it, use `anybit quantize`.")
    method = entry["quant_method"]
    if not isinstance(method, str) or method not in IMPORTERS:
        raise unsupported(f"the quant_method {method!r}", f"{', '.join(IMPORTERS)} and GGUF")
    config = without_quantization(read_json(folder / "config.json"))
    tensors = Tensors(TensorFiles(weight_files(folder)), config)
    verify_once(weight_files(folder))  # or an export would give the damage checksums of its own
    if holds_adapter(folder):
        Adapter(folder)  # one that cannot come along is refused before the work

    def items() -> Iterator[Item]:
        yield from IMPORTERS[method](entry, tensors)
        if len(tensors.left) == len(tensors.files):
            raise InputError(
                f"config.json says that {folder} is quantized by {method}, but no tensor is. "
                "If it is a float model, remove its quantization_config."
            )
        for key in list(tensors.left):
            tensor = tensors.take(key)
            if key.endswith("weight") and tensor.dtype not in FLOATS:
                raise damaged(key, f"has dtype {tensor.dtype}, and no scales")
            yield key, tensor

    def write_side_files(target: Path) -> None:
        copy_side_files(folder, target)
        copy_adapter(folder, target)

    return Source(
        method,
        config,
        items(),
        lambda: 1 - len(tensors.left) / len(tensors.files),
        write_side_files,
        _least_weights(entry, tensors.files),
    )


def _least_weights(entry: Entry, files: TensorFiles) -> int:
    """From the headers alone. A word whose codes' width is not stated counts as holding bytes."""
    bits = entry.get("bits")
    packed = {torch.uint8: 2, torch.int32: 32 // int(bits) if bits in (2, 3, 4) else 4}
    return sum(
        math.prod(files.shape(key)) * packed.get(files.dtype(key), 1)
        for key in files
        if key.endswith(("weight", "_packed", "_proj", "_blocks"))
    )
