"""Writes a merged model: its floats in a precision that holds the tuning, and its tokenizer."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anybit.checkpoint.config import read_json
from anybit.checkpoint.shards import write_json
from anybit.checkpoint.side_files import TOKENIZER_FILES, copy_side_files, has_tokenizer
from anybit.engine.text.tokenizer import Tokenizer
from anybit.finetune.merging.kept import Sketches
from anybit.tensor import QuantizedTensor

# The squared error that rounding may add, over the update's own square. A model hardly feels noise
# that is independent, and feels an update, whose parts pull together, hundreds of times as much.
_MOST_NOISE = 4.0
_AT_ONCE = 2**22


def narrow(model: nn.Module, dtype: torch.dtype, updates: Sketches) -> None:
    """Takes an fp32 model to `dtype`, unless the tuning would drown in that rounding."""
    if dtype.itemsize >= 4:
        return
    weights = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
    floats = {n: each for n, each in weights.items() if not isinstance(each, QuantizedTensor)}
    noises = {name: _rounding_variance(each, dtype) for name, each in floats.items()}
    # Some models keep a few vectors in fp32 on purpose.
    wide = {n for n, each in floats.items() if each.dim() < 2 and noises[n] and n not in updates}
    signal = sum(float(updates[name].square().sum()) for name in floats.keys() & updates.keys())
    if not sum(noises[name] for name in floats.keys() - wide) <= _MOST_NOISE * signal:
        return
    draws = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if name in floats and name in updates:
            weight.data = round_at_random(weight.data, dtype, draws)
        elif name not in wide:
            weight.data = weight.data.to(dtype)


def round_at_random(values: Tensor, dtype: torch.dtype, draws: torch.Generator) -> Tensor:
    """Right on average. Rounding to nearest would give back most of the weights as they were."""
    rounded = []
    for some in values.flatten().split(_AT_ONCE):
        near, far = _neighbours(some, dtype)
        chance = (some - near) / (far.float() - near)
        is_far = torch.rand(len(some), generator=draws).to(some.device) < chance
        rounded.append(torch.where(is_far, far, near))
    return torch.cat(rounded).view(values.shape)


def _rounding_variance(values: Tensor, dtype: torch.dtype) -> float:
    """Summed over the values. It is not finite where they overflow."""
    total = 0.0
    for some in values.detach().flatten().split(_AT_ONCE):
        near, far = _neighbours(some, dtype)
        total += float(((some - near) * (far - some)).abs().sum())
    return total


def _neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest number of that dtype, and the one on the value's other side."""
    near = values.to(dtype)
    return near, near.nextafter(torch.where(values > near, torch.inf, -torch.inf).to(dtype))


def save(model: Any, folder: Path, source: Path, adapter: Path) -> None:
    model.save_pretrained(folder)
    copy_files_of_tuning(folder, source, adapter)


def copy_files_of_tuning(folder: Path, source: Path, adapter: Path) -> None:
    """The model's side files. The adapter's tokenizer, template and processor replace its own."""
    copy_side_files(adapter, folder)
    if not has_tokenizer(adapter):
        _remove(folder, TOKENIZER_FILES)
    brought = set(folder.rglob("*"))
    copy_side_files(source, folder)
    if has_tokenizer(adapter):
        _remove(folder, TOKENIZER_FILES, brought)
    if not any(path for name in TOKENIZER_FILES for path in adapter.glob(name)):
        return
    tokenizer = Tokenizer(source, adapter)
    if tokenizer.chat_templates != Tokenizer(folder).chat_templates:
        shutil.rmtree(others := folder / "additional_chat_templates", ignore_errors=True)
        for name, template in tokenizer.chat_templates.items():
            is_default = name == "default"
            path = folder / "chat_template.jinja" if is_default else others / f"{name}.jinja"
            if path.parent in (folder, others):
                path.parent.mkdir(exist_ok=True)
                path.write_text(template, "utf-8")
    _stop_at(tokenizer.eos_id, folder / "generation_config.json")


def _remove(folder: Path, patterns: Sequence[str], spared: set[Path] | None = None) -> None:
    for path in {path for each in patterns for path in folder.glob(each)} - (spared or set()):
        path.unlink()


def _stop_at(token: int | None, path: Path) -> None:
    """Transformers stops only at what this file lists, and a tuning may end its turns anew."""
    if token is None or not path.is_file():
        return
    settings = read_json(path)
    listed = settings.get("eos_token_id")
    listed = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if token not in listed:
        write_json(path, settings | {"eos_token_id": [token, *listed]})
