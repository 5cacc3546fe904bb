"""Reads a checkpoint's tensors into the backend's layout, one at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from anybit.backends import backend_for
from anybit.backends.graph import Matrix
from anybit.backends.placement import Placement
from anybit.checkpoint.tensors import TensorFiles, check_shape
from anybit.formats.state import SPEC_SUFFIX, damaged, from_state, part_key


class Weights:
    """Names leave out the base model's prefix, which checkpoints may or may not have."""

    def __init__(self, files: TensorFiles, placement: Placement) -> None:
        self._files = files
        self._device, self._program = placement.device, placement.program
        self._keys = {key.removeprefix("model.").removeprefix("transformer."): key for key in files}
        self.bytes = 0  # held in memory

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def floats(self, name: str, *shape: int) -> Tensor:
        key = self._key(name)
        check_shape(key, self._files.shape(key), shape)
        self._files.require_float(key)
        return self._files[key]

    def vector(self, name: str, size: int) -> Tensor:
        vector = self.floats(name, size).to(torch.float32, copy=True)
        if not vector.isfinite().all():
            raise damaged(self._key(name), "holds NaN or infinite values")
        return vector

    def dense(self, weight: Tensor) -> Matrix:
        return self._counted(self._program.dense_matrix(weight, self._device))

    def matrix(
        self, layer: str, rows: int, cols: int, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        """`transposed` says that a float weight is stored as [cols, rows]."""
        name = f"{layer}.weight"
        if name + SPEC_SUFFIX in self or part_key(name, "scales") in self:
            spec, parts = from_state(self._key(name), self._files)
            check_shape(self._key(name), spec.shape, (rows, cols))
            if self._device.type != "cpu":
                parts = {name: part.to(self._device) for name, part in parts.items()}
            packed = backend_for(self._device).pack(spec, parts)
            matrix = self._counted(Matrix(rows, cols, packed, spec))
        else:
            matrix = self.dense(
                self.floats(name, cols, rows).T if transposed else self.floats(name, rows, cols)
            )
        if bias:
            return replace(matrix, bias=self.vector(f"{layer}.bias", rows).to(self._device))
        return matrix

    def head(self, embedding_layer: str, embedding: Matrix, tied: bool) -> Matrix:
        """As in Transformers, a stored head that differs from the embedding is not tied to it."""
        stored = self._keys.get("lm_head.weight")
        if tied and (
            stored is None
            or self._files.same_weight(stored, self._key(f"{embedding_layer}.weight"))
        ):
            return embedding
        return self.matrix("lm_head", embedding.rows, embedding.cols)

    def _key(self, name: str) -> str:
        if name not in self._keys:
            raise damaged(name, "is missing")
        return self._keys[name]

    def _counted(self, matrix: Matrix) -> Matrix:
        self.bytes += matrix.data.nbytes
        return matrix
