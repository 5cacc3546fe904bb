"""Where two models part: in their weights, in each layer's output, and in each prediction."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anybit.apps.open_model import open_folder
from anybit.data.examples import Example
from anybit.data.files import read_examples
from anybit.data.tokens import as_windows, example_ids
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import CheckpointError, InputError
from anybit.integrations.transformers.models import load_model
from anybit.nn.convert import is_transposed
from anybit.quantization.calibration.sources import writes_text
from anybit.quantization.calibration.windows import builtin_prose, window_size
from anybit.quantization.divergence import divergence_terms
from anybit.tensor import QuantizedTensor

MAX_TOKENS = 512


@dataclass(frozen=True)
class LayerDifference:
    """Errors are the norm of the difference over the larger norm: 0 for equal, and at most 2."""

    name: str
    formats: tuple[str, str]
    weight_error: float | None  # None where the shapes differ
    output_error: float | None  # includes what earlier layers passed on; None if it did not run


@dataclass(frozen=True)
class TokenDifference:
    """What each model expects after `token`."""

    position: int
    token: str
    predictions: tuple[str, str]
    agree: bool
    kl_divergence: float  # KL(A || B)


@dataclass(frozen=True)
class Difference:
    layers: list[LayerDifference]  # in the order that they ran
    tokens: list[TokenDifference]  # empty unless both are language models of one vocabulary
    only_in_a: list[str]
    only_in_b: list[str]
    first_layer: str | None  # that differs
    first_position: int | None  # where the predictions differ


@torch.no_grad()
def diff(
    a: str, b: str, text: str | os.PathLike[str] | None = None, max_tokens: int = 128
) -> Difference:
    """Both models read the start of a text, of a file's first example, or of a built-in text."""
    if max_tokens > MAX_TOKENS:
        raise InputError(f"A diff reads at most {MAX_TOKENS} tokens, not {max_tokens}.")
    if isinstance(text, os.PathLike):
        example = read_examples(text)[0]
    else:
        example = Example(builtin_prose() if text is None else text, "The text")
    folders = open_folder(a), open_folder(b)
    models = [load_model(folder) for folder in folders]
    ours, theirs = (_layers(model) for model in models)
    if not ours.keys() & theirs.keys():
        raise InputError(f"{a} and {b} share no layer. Compare two versions of one model.")
    errors: dict[str, float | None] = {}
    tokens: list[TokenDifference] = []
    if tokenizer := _shared_tokenizer(folders, models, is_needed=text is not None):
        length = min(max_tokens, *map(window_size, models))
        ids = next(as_windows(example_ids(example, tokenizer), tokenizer, length), [])[:length]
        if not ids:
            raise InputError("The text is empty. Give some, or leave it out.")
        errors, logits = _run_both(models, (ours, theirs), torch.tensor([ids]))
        tokens = _token_differences(tokenizer, ids, *logits)
    layers = [
        LayerDifference(
            name,
            (_format(ours[name]), _format(theirs[name])),
            _weight_error(ours[name], theirs[name]),
            errors.get(name),
        )
        for name in dict.fromkeys([*errors, *ours])
        if name in theirs
    ]
    return Difference(
        layers,
        tokens,
        [name for name in ours if name not in theirs],
        [name for name in theirs if name not in ours],
        next((each.name for each in layers if each.weight_error != 0 or each.output_error), None),
        next((each.position for each in tokens if not each.agree), None),
    )


def _layers(model: Any) -> dict[str, nn.Module]:
    """Those with tensors of their own in the checkpoint."""
    return {
        name or "(model)": module for name, module in model.named_modules() if _own_tensors(module)
    }


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return {name: each for name, each in tensors if name not in layer._non_persistent_buffers_set}


def _shared_tokenizer(
    folders: tuple[Path, Path], models: list[Any], is_needed: bool
) -> Tokenizer | None:
    problem = "They are not both causal language models"
    if all(map(writes_text, models)):
        try:
            first, second = map(Tokenizer, folders)
            if first.backend is None or second.backend is None:
                problem = "They do not both have a tokenizer"
            elif first.backend.get_vocab() != second.backend.get_vocab():
                problem = "Their vocabularies differ"
            else:
                return first
        except CheckpointError as error:
            problem = str(error).rstrip(".")
    if is_needed:
        raise InputError(f"{problem}, so only weights can be compared. Leave out the text.")
    return None


def _run_both(
    models: list[Any], layers: tuple[dict[str, nn.Module], ...], ids: Tensor
) -> tuple[dict[str, float | None], list[Tensor]]:
    outputs: dict[str, Tensor] = {}
    errors: dict[str, float | None] = {}

    def see(name: str, is_first: bool, output: Any) -> None:
        tensor = next((each for each in tree_leaves(output) if isinstance(each, Tensor)), None)
        if tensor is not None and is_first:
            outputs.setdefault(name, tensor.clone())
        elif tensor is not None and name in outputs:
            errors.setdefault(name, _error([outputs.pop(name)], [tensor]))

    logits = []
    for model, own, is_first in zip(models, layers, (True, False), strict=True):
        for name, layer in own.items():
            layer.register_forward_hook(
                lambda _, __, y, name=name, first=is_first: see(name, first, y)
            )
        logits.append(model(input_ids=ids, use_cache=False).logits[0])
    return errors, logits


def _token_differences(
    tokenizer: Tokenizer, ids: list[int], a: Tensor, b: Tensor
) -> list[TokenDifference]:
    shared = min(a.shape[1], b.shape[1])  # one head may be padded
    p, q = a[:, :shared].log_softmax(-1), b[:, :shared].log_softmax(-1)
    divergences = divergence_terms(p, q).sum(-1).clamp(min=0)
    rows = zip(ids, p.argmax(-1).tolist(), q.argmax(-1).tolist(), divergences.tolist(), strict=True)

    def shown(token: int) -> str:
        return str(tokenizer.backend.decode([token], skip_special_tokens=False))

    return [
        TokenDifference(
            position,
            shown(token),
            (shown(first), shown(second)),
            first == second,
            divergence,
        )
        for position, (token, first, second, divergence) in enumerate(rows)
    ]


def _format(layer: nn.Module) -> str:
    weight = layer._parameters.get("weight")
    if not isinstance(weight, QuantizedTensor):
        return "float"
    return weight._spec.label


def _weight_error(a: nn.Module, b: nn.Module) -> float | None:
    def values(layer: nn.Module) -> list[Tensor]:
        found = []
        for name, each in sorted(_own_tensors(layer).items()):
            plain = each.dequantize() if isinstance(each, QuantizedTensor) else each
            found.append(plain.T if name == "weight" and is_transposed(layer) else plain)
        return found

    return _error(values(a), values(b))


def _error(a: list[Tensor], b: list[Tensor]) -> float | None:
    if [each.shape for each in a] != [each.shape for each in b]:
        return None

    def norm(tensors: list[Tensor]) -> float:
        norms = [torch.linalg.vector_norm(each, dtype=torch.float64) for each in tensors]
        return float(torch.stack(norms).norm())

    a, b = [each.float() for each in a], [each.float() for each in b]
    missed = norm([x - y for x, y in zip(a, b, strict=True)])
    return missed and missed / max(norm(a), norm(b))
