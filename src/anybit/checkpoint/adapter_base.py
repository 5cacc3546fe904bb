"""Tells whether a model is the one that an adapter was trained on.

An adapter records only a name or a path, and models are copied, renamed and quantized. So weights
decide where both models are at hand, and otherwise names do.
"""

import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from anybit.backends.dispatch import dispatch_for
from anybit.checkpoint.adapter import SETTINGS_FILE, Adapter, has_terms, holds_adapter
from anybit.checkpoint.card import hub_source
from anybit.checkpoint.config import stated_quantization
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.errors import AnybitError, InputError
from anybit.formats.state import SPEC_SUFFIX, from_state

_HUB_NAME = re.compile(r"(?:(\w[\w.-]*)/)?\w[\w.-]*")
_SNAPSHOT = re.compile(r"models--(.+?)[/\\]snapshots[/\\]")
# What the name of a copy adds: a format or a tool; or a publisher, or our cache's digest.
_FORMAT_WORDS = (
    r"(any|int|nf|fp|bf|mxfp|trellis)\d+|i?q\d(_[a-z0-9]+)*|w\da\d+|\d-?bits?|g\d+"
    r"|anybit|awq|bnb|converted|gguf|gptq|mixed|quant|quantized"
)
_FORMAT = re.compile(rf"(?<![a-z0-9])({_FORMAT_WORDS})(?![a-z0-9])")
_COPY = re.compile(rf"(?<![a-z0-9])({_FORMAT_WORDS}|hf|meta|unsloth|[0-9a-f]{{16}})(?![a-z0-9])")
_COMPARED_ROWS = 64
# A matrix keeps 0.9 of its direction at 2 bits, and unrelated ones share none.
_LEAST_COSINE = 0.5
_ROUNDING = 2**-7  # twice bfloat16's


def check_base(adapter: Adapter, model: Path) -> None:
    """Refuses a model that is surely another, and warns of one that may be."""
    if doubt := _doubt(adapter, model):
        warnings.warn(doubt, stacklevel=2)


def _doubt(adapter: Adapter, model: Path) -> str | None:
    if holds_adapter(model) and adapter.is_copy_of(model):
        return None
    if adapter.base is None:
        return (
            f"The adapter {adapter.folder} does not name its base model, so anybit cannot tell "
            f"whether that is {model}."
        )
    wanted, names = _hub_name(adapter.base), list(_names_of(model))
    if _owner(wanted) and wanted in names:
        return None
    folder = _local_folder(adapter.base)
    kinship = _compare(folder, model) if folder else None
    if kinship is None:
        aliases = [wanted, *(_names_of(folder) if folder else ())]
        if {*map(_stem, aliases)} & {*map(_stem, names)} - {""}:
            return None
        if downloaded := not folder and _downloaded_folder(wanted, adapter.revision):
            kinship = _compare(downloaded, model)
    if kinship == "same":
        return None
    given = next((name for name in names if _owner(name)), str(model))
    trained = f"The adapter {adapter.folder} was trained on {wanted}"
    if kinship == "unrelated" or _are_siblings(wanted, given, model):
        raise InputError(
            f"{trained}, and {given} is another model. Use that one; or, if you mean to move the "
            f"adapter, change base_model_name_or_path in its {SETTINGS_FILE}."
        )
    if kinship == "related":
        return f"{trained}, whose weights differ from those of {given}. Its answers may be worse."
    return f"{trained}, and anybit cannot tell whether {given} is the same model."


def _are_siblings(wanted: str, given: str, model: Path) -> bool:
    """One publisher does not give one model two names, except to a quantized copy."""
    is_published_copy = _SNAPSHOT.search(str(model)) and stated_quantization(model)
    if is_published_copy or _FORMAT.search(f"{wanted} {given}".lower()):
        return False
    return (
        bool(_owner(wanted)) and _owner(wanted) == _owner(given) and _stem(wanted) != _stem(given)
    )


def _names_of(model: Path) -> Iterator[str]:
    """What it was made from, and where it lies."""
    if source := hub_source(model):
        yield source.partition("@")[0]
    yield str(model.absolute())


def _hub_name(name: str) -> str:
    """A folder in the Hub's cache, of any machine, stands for its repository."""
    found = _SNAPSHOT.search(name)
    return found[1].replace("--", "/") if found else name


def _owner(name: str) -> str | None:
    found = _HUB_NAME.fullmatch(name)
    return found[1].lower() if found and found[1] and not os.path.isdir(name) else None


def _stem(name: str) -> str:
    last = re.split(r"[/\\]|--", name.rstrip("/\\"))[-1].lower()  # our cache writes owner--name
    return re.sub(r"[\W_]", "", _COPY.sub("", last))


def _local_folder(name: str) -> Path | None:
    config = os.path.join(os.path.expanduser(name), "config.json")
    return Path(config).parent if os.path.isfile(config) else None


def _downloaded_folder(name: str, revision: str | None) -> Path | None:
    """If the Hub's cache has it. The Hub itself is not asked."""
    if not _HUB_NAME.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _compare(first: Path, second: Path) -> Literal["same", "related", "unrelated"] | None:
    """By the first rows of one small matrix, and by the last norm, which quantizing keeps."""
    if os.path.samefile(first, second):
        return "same"
    try:
        methods = {
            (stated_quantization(each) or {}).get("quant_method") for each in (first, second)
        }
        if not methods <= {None, "anybit"}:
            return None
        ours, theirs = (TensorFiles(weight_files(each)) for each in (first, second))
        shared = sorted(key for key in ours if key in theirs and key.endswith("weight"))
        matrices = [key for key in shared if len(ours.shape(key)) == 2 or key + SPEC_SUFFIX in ours]
        if not matrices:
            return None
        key = min(matrices, key=lambda each: math.prod(ours.shape(each)))
        is_rounded = any(key + SPEC_SUFFIX in each for each in (ours, theirs))
        pairs = [(a, b) for a in _corners(ours, key) for b in _corners(theirs, key)]
        if not any(_is_same(a, b) or _cosine(a, b) > _LEAST_COSINE for a, b in pairs):
            return "unrelated"
        vectors = [key for key in shared if len(ours.shape(key)) == 1][-1:]
        exact = [(ours[each], theirs[each]) for each in vectors] + ([] if is_rounded else pairs[:1])
    except AnybitError:  # it is for loading to name a damaged model
        return None
    if has_terms(ours) != has_terms(theirs):  # one has an adapter merged in
        return "related"
    return "same" if all(_is_same(a, b) for a, b in exact) else "related"


def _corners(files: TensorFiles, key: str) -> list[Tensor]:
    """A float matrix may be stored transposed, as GPT-2's are."""
    if key + SPEC_SUFFIX not in files:
        matrix = files[key]
        return [matrix[:_COMPARED_ROWS].float(), matrix.T[:_COMPARED_ROWS].float()]
    spec, parts = from_state(key, files)
    rows = torch.arange(min(spec.rows, _COMPARED_ROWS), device="cpu")
    backend = dispatch_for("cpu")
    return [backend.dequantize(spec, backend.pack(spec, parts), rows)]


def _cosine(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.flatten(), b.flatten(), 0)) if a.shape == b.shape else 0


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), _ROUNDING, 1e-6)
