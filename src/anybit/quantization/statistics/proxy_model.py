"""A 6-bit copy of the model. It is close to the original, small, and runs on the fast kernels."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from anybit.backends.cpu.memory import release_freed_memory
from anybit.formats import FORMAT_VERSION, Scheme
from anybit.formats.state import from_state
from anybit.progress import progress
from anybit.quantization.plan import Target, other_tensors
from anybit.quantization.workspace import Workspace
from anybit.tensor import QuantizedTensor
from anybit.tensor.quantized import quantize_as

_SCHEME = Scheme("int6", 32, offsets=False)


class RoughCopy:
    """It lies in the workspace, with each matrix's transpose beside it for gradients."""

    def __init__(self, targets: Sequence[Target], workspace: Workspace) -> None:
        self.targets, self.workspace = targets, workspace
        self._indices = {target.key: at for at, target in enumerate(targets)}

    def make(self, with_transposes: bool = True) -> None:
        wanted = [
            (each, flip) for each in self.targets for flip in (False, True)[: 1 + with_transposes]
        ]
        todo = [each for each in wanted if not self.workspace.has(self._step(*each))]
        with progress("Copying", sum(target.parameter.numel() for target, _ in todo)) as bar:
            for target, flip in todo:
                matrix = target.matrix()
                rough = quantize_as(matrix.T if flip else matrix, _SCHEME, None, target.key)
                self.workspace.store(self._step(target, flip), rough._state(target.key))
                bar.update(rough.numel())
                del matrix, rough
                release_freed_memory()

    def weights(self) -> dict[str, QuantizedTensor]:
        return {target.key: self._read(target, False) for target in self.targets}

    def transposed(self, target: Target) -> QuantizedTensor:
        return self._read(target, True)

    def as_checkpoint(self, model: Any) -> Path:
        """Adds what the engine needs to load the workspace as a Transformers model's folder."""
        workspace, floats = self.workspace, other_tensors(model, self.targets)
        workspace.store("floats", floats)
        shards = dict.fromkeys(floats, workspace.path("floats").name)
        for target in self.targets:
            shards[target.key] = workspace.path(self._step(target, False)).name
        workspace.store_text("model.safetensors.index.json", json.dumps({"weight_map": shards}))
        settings = json.loads(model.config.to_json_string(use_diff=False))
        settings["quantization_config"] = {
            "quant_method": "anybit",
            "format_version": FORMAT_VERSION,
        }
        workspace.store_text("config.json", json.dumps(settings))
        return workspace.folder

    def _read(self, target: Target, flip: bool) -> QuantizedTensor:
        return stored_weight(target, self.workspace.require(self._step(target, flip)))

    def _step(self, target: Target, flip: bool) -> str:
        return f"{'transposed' if flip else 'rough'}-{self._indices[target.key]}"


def stored_weight(target: Target, state: dict[str, Tensor]) -> QuantizedTensor:
    like = target.parameter
    return QuantizedTensor._from_parts(*from_state(target.key, state), like.dtype, like.device)
