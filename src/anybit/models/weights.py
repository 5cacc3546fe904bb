"""Reads one process's share of a checkpoint into the backend's layout, a tensor at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from anybit.backends.dispatch import backend_for
from anybit.backends.placement import Placement
from anybit.checkpoint.tensors import TensorFiles, check_shape
from anybit.formats.state import SPEC_SUFFIX, damaged, from_state, part_key
from anybit.ir.graph import Matrix
from anybit.models.adapter import Adapter, layer_name
from anybit.models.partition import Share

_ALL = slice(None)
_FLOATS_AT_ONCE = 2**22


class Weights:
    """Names leave out the base model's prefix. `transposed` says that a float weight is stored as
    [cols, rows]."""

    def __init__(
        self, files: TensorFiles, placement: Placement, share: Share, adapters: Sequence[Adapter]
    ) -> None:
        self.share = share
        self.bytes = 0  # held in memory
        self._files, self._adapters = files, adapters
        self._device, self._program = placement.device, placement.program
        self._keys = {layer_name(key): key for key in files}
        self._embeddings: dict[str, Matrix] = {}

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

    def whole(self, layer: str, rows: int, cols: int) -> Matrix:
        """A matrix that is neither split between processes nor adapted."""
        return self._read(layer, (rows, cols), _ALL)

    def matrix(
        self,
        layer: str,
        rows: int | Sequence[int],
        cols: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        """This process's rows. For several layers fused into one, `rows` lists each one's."""
        widths = [rows] if isinstance(rows, int) else rows
        shape, kept = (sum(widths), cols), self._kept(widths)
        matrix = self._read(layer, shape, kept, transposed)
        if bias:
            vector = self.vector(f"{layer}.bias", shape[0])[kept]
            matrix = replace(matrix, bias=vector.to(self._device))
        return self._adapted(matrix, layer, layer, kept, transposed)

    def embedding(self, layer: str, rows: int, cols: int) -> Matrix:
        if layer not in self._embeddings:
            self._embeddings[layer] = self._read(layer, (rows, cols), self._kept([rows]))
        return self._embeddings[layer]

    def head(self, embedding_layer: str, rows: int, cols: int, tied: bool) -> Matrix:
        """As in Transformers, a stored head that differs from the embedding is not tied to it."""
        stored = self._keys.get("lm_head.weight")
        if tied and (
            stored is None
            or self._files.same_weight(stored, self._key(f"{embedding_layer}.weight"))
        ):
            embedding = self.embedding(embedding_layer, rows, cols)
            return self._adapted(embedding, "lm_head", embedding_layer, self._kept([rows]))
        return self.matrix("lm_head", rows, cols)

    def _kept(self, widths: Sequence[int]) -> slice | Tensor:
        if self.share.parts == 1:
            return _ALL
        runs = zip(accumulate([0, *widths]), map(self.share.rows, widths), strict=False)
        return torch.cat([torch.arange(r.start, r.stop, device="cpu") + at for at, r in runs])

    def _read(
        self, layer: str, shape: tuple[int, int], kept: slice | Tensor, transposed: bool = False
    ) -> Matrix:
        """A large tensor is mapped, so rows that are not kept are not read."""
        name = f"{layer}.weight"
        if name + SPEC_SUFFIX in self or part_key(name, "scales") in self:
            spec, parts = from_state(self._key(name), self._files)
            check_shape(self._key(name), spec.shape, shape)
            if isinstance(kept, Tensor):
                spec, parts = replace(spec, rows=len(kept)), spec.select_rows(parts, kept)
            if self._device.type != "cpu":
                parts = {name: part.to(self._device) for name, part in parts.items()}
            matrix = self._counted(
                Matrix(*spec.shape, backend_for(self._device).pack(spec, parts), spec)
            )
        else:
            matrix = self.dense(self._float_weight(layer, shape, transposed)[kept])
        return (
            replace(matrix, part_of=(int(kept[0]), shape[0]))
            if isinstance(kept, Tensor)
            else matrix
        )

    def _float_weight(self, layer: str, shape: tuple[int, int], transposed: bool) -> Tensor:
        name = f"{layer}.weight"
        return self.floats(name, *shape[::-1]).T if transposed else self.floats(name, *shape)

    def _adapted(
        self,
        matrix: Matrix,
        layer: str,
        source: str,
        kept: slice | Tensor,
        transposed: bool = False,
    ) -> Matrix:
        """`source` is the layer that the matrix was read from."""
        shape, step = (matrix.whole_rows, matrix.cols), max(1, _FLOATS_AT_ONCE // matrix.cols)

        def values() -> Iterator[Tensor]:
            if matrix.spec is None:
                for rows in self._float_weight(source, shape, transposed)[kept].split(step):
                    yield rows.float()
            else:
                for rows in torch.arange(matrix.rows, device=self._device).split(step):
                    yield backend_for(self._device).dequantize(matrix.spec, matrix.data, rows).cpu()

        bias = None if matrix.bias is None else matrix.bias.cpu()
        updates = [each.update(layer, shape, kept, values, bias) for each in self._adapters]
        if not any(updates):
            return matrix
        self.bytes += sum(each.down.nbytes + each.up.nbytes for each in updates if each)
        return replace(matrix, updates=self._program.pack_updates(updates, self._device))

    def _key(self, name: str) -> str:
        if name not in self._keys:
            raise damaged(name, "is missing")
        return self._keys[name]

    def _counted(self, matrix: Matrix) -> Matrix:
        self.bytes += matrix.data.nbytes
        return matrix
