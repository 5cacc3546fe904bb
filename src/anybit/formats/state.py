"""A quantized matrix as entries of a state dict or a safetensors file."""

from collections.abc import Mapping

import torch
from torch import Tensor

from anybit.errors import CheckpointError, InputError
from anybit.formats.spec import PART_NAMES, Parts, Spec, parse_spec, value_problem

SPEC_SUFFIX = "_spec"
MAX_SPEC_BYTES = 1024


def part_key(key: str, name: str) -> str:
    """The codes take the float weight's own key, so that a loader without anybit fails on them."""
    return key if name == "codes" else f"{key}_{name}"


def possible_keys(key: str) -> list[str]:
    return [*(part_key(key, name) for name in PART_NAMES), key + SPEC_SUFFIX]


def to_state(key: str, spec: Spec, parts: Parts) -> dict[str, Tensor]:
    state = {part_key(key, name): part for name, part in parts.items()}
    text = list(spec.json.encode())
    return state | {key + SPEC_SUFFIX: torch.tensor(text, dtype=torch.uint8, device="cpu")}


def read_spec(key: str, state: Mapping[str, Tensor]) -> Spec:
    name = key + SPEC_SUFFIX
    text = _entry(state, name)
    if text.dtype != torch.uint8 or text.dim() != 1 or len(text) > MAX_SPEC_BYTES or text.is_meta:
        raise damaged(name, f"must be at most {MAX_SPEC_BYTES} bytes of JSON")
    try:
        return parse_spec(bytes(text.tolist()).decode(errors="replace"))
    except InputError as error:
        raise CheckpointError(f"Tensor {name!r} cannot be read. {error}") from error


def from_state(key: str, state: Mapping[str, Tensor]) -> tuple[Spec, dict[str, Tensor]]:
    """Checks everything that a kernel will rely on."""
    spec, parts = read_spec(key, state), {}
    for name, (shape, dtype) in spec.parts.items():
        stored = part_key(key, name)
        part = parts[name] = _entry(state, stored)
        if part.dtype != dtype:
            raise damaged(stored, f"has dtype {part.dtype}, where {spec.format} needs {dtype}")
        if part.shape != shape:
            raise damaged(stored, f"has shape {list(part.shape)}, not {list(shape)}")
        if problem := value_problem(spec, name, part):
            raise damaged(stored, problem)
    return spec, parts


def _entry(state: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in state:
        raise damaged(key, "is missing")
    return state[key]


def damaged(key: str, problem: str) -> CheckpointError:
    return CheckpointError(
        f"Tensor {key!r} {problem}. The checkpoint is damaged: copy or quantize it again."
    )
