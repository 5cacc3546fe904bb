"""One graph's weights: one process's partition of a checkpoint, as adapters change it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from anybit.ir.ops import Expert
from anybit.ir.values import Matrix, Table, Update
from anybit.models.edits import Edited
from anybit.models.partition import Partition
from anybit.models.sources import EXPERT_LAYERS, ModelTensors, Source
from anybit.models.tuning import HEAD, Tuning

_Edit = Callable[[Tuning, Edited], Edited]


@dataclass(frozen=True)
class Mapped:
    """Matrices that the caller holds in the backend's layout, in place of the files' tensors."""

    matrices: Mapping[str, Matrix]  # by their keys in a checkpoint
    after_layer: Callable[[int], object] | None = None  # called in each step, once a layer has run


class Weights:
    """Names leave out the base model's prefix.

    Every token gets the `common` adapters, in order, and then one of the `choices`, which must
    only update products. A matrix has an update for each choice.
    """

    def __init__(
        self,
        tensors: ModelTensors,
        partition: Partition,
        common: Sequence[Tuning] = (),
        choices: Sequence[Tuning | None] = (),
    ) -> None:
        self.partition = partition
        self.held: dict[object, int] = {}  # the bytes of each matrix, which graphs may share
        self._tensors, self._common, self._choices = tensors, common, choices
        self._device, self._program = tensors.placement.device, tensors.placement.program

    def vector(self, name: str, size: int) -> Tensor:
        vector = self._tensors.vector(name, size)
        for tuning in self._common:
            vector = vector if (saved := tuning.vector(name, size)) is None else saved
        return vector

    def whole(self, layer: str, rows: int, cols: int) -> Matrix:
        """A matrix that is not split between processes."""
        source = self._tensors.source(layer, (rows, cols))
        return self._matrix(source, lambda tuning, matrix: tuning.linear(layer, matrix))

    def matrix(
        self,
        layer: str,
        rows: int | Sequence[int],
        cols: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        """This process's rows. For several layers fused into one, `rows` lists each one's.

        `transposed` says that a float weight is stored as [cols, rows].
        """
        widths = [rows] if isinstance(rows, int) else rows
        source, kept = (
            self._tensors.source(layer, (sum(widths), cols), transposed),
            self._kept(widths),
        )
        vector = self.vector(f"{layer}.bias", sum(widths)) if bias else None
        matrix = self._matrix(
            source, lambda tuning, matrix: tuning.linear(layer, matrix, vector, transposed), kept
        )
        if vector is None:
            return matrix
        return replace(matrix, bias=_rows(vector, kept).to(self._device))

    def experts(self, name: str, count: int, inner: int, hidden: int) -> list[Expert]:
        """Those that this process holds."""
        tunings, own = [*self._common, *filter(None, self._choices)], self.partition.rows(count)
        for tuning in tunings:
            tuning.unfuse(name, count, inner, hidden)

        def matrix(index: int, layer: str) -> Matrix | None:
            shape = (hidden, inner) if layer == "down_proj" else (inner, hidden)
            source = self._tensors.expert(name, count, index, layer, shape)
            if index in own:
                return self._matrix(source, lambda t, old: t.expert(name, count, index, layer, old))
            for tuning in tunings:
                tuning.tensors.skip(f"{name}.{index}.{layer}")
            return None

        found = [[matrix(index, layer) for layer in EXPERT_LAYERS] for index in range(count)]
        return [Expert(gate, up, down) for gate, up, down in found if gate and up and down]

    def embedding(self, layer: str, rows: int, cols: int, tied: bool) -> Table:
        """`rows` is the config's vocabulary, which an adapter may change."""
        edited = Edited.of(self._tensors.source(layer, (rows, cols)))
        for tuning in self._common:
            edited = tuning.table(layer, edited, tuning.vocabulary, HEAD if tied else None)
        return self._table(edited, self._kept([edited.source.shape[0]]))

    def positions(self, layer: str, rows: int, cols: int) -> Table:
        edited = Edited.of(self._tensors.source(layer, (rows, cols)))
        for tuning in self._common:
            edited = tuning.table(layer, edited, rows)
        return self._table(edited, None)

    def head(self, embedding_layer: str, rows: int, cols: int, tied: bool) -> Matrix:
        """As in Transformers, a stored head that differs from the embedding is not tied to it."""
        is_shared = tied and self._tensors.is_absent_or_copy(HEAD, embedding_layer)
        source = self._tensors.source(embedding_layer if is_shared else HEAD, (rows, cols))
        tied_to = embedding_layer if tied else None
        return self._matrix(
            source,
            lambda tuning, matrix: tuning.table(HEAD, matrix, tuning.vocabulary, tied_to),
            self._kept([self._common[-1].vocabulary if self._common else rows]),
        )

    def _kept(self, widths: Sequence[int]) -> Tensor | None:
        if self.partition.parts == 1:
            return None
        runs = zip(accumulate([0, *widths]), map(self.partition.rows, widths), strict=False)
        return torch.cat([torch.arange(r.start, r.stop, device="cpu") + at for at, r in runs])

    def _matrix(self, source: Source, edit: _Edit, kept: Tensor | None = None) -> Matrix:
        edited = Edited.of(source)
        for tuning in self._common:
            edited = edit(tuning, edited)
        matrix = self._counted(edited.source.matrix(kept))
        wholes = [(edit(each, edited) if each else edited).update for each in self._choices]
        if not any(wholes):
            return matrix
        updates = [each and _rows_of_update(each, kept) for each in wholes]
        self.held[object()] = sum(each.down.nbytes + each.up.nbytes for each in updates if each)
        return replace(matrix, updates=self._program.pack_updates(updates, self._device))

    def _table(self, edited: Edited, kept: Tensor | None) -> Table:
        if edited.update and edited.update.gains is not None:
            edited = edited.replaced(edited.floats())
        matrix = self._counted(edited.source.matrix(kept))
        if (update := edited.update) is None:
            return Table(matrix)
        codes, basis = (
            self._counted(self._program.dense_matrix(each, self._device))
            for each in (_rows(update.up, kept), update.down.T)
        )
        return Table(matrix, (replace(codes, part_of=matrix.part_of), basis))

    def _counted(self, matrix: Matrix) -> Matrix:
        self.held[id(matrix.data)] = matrix.data.nbytes
        return matrix


def _rows(values: Tensor, kept: Tensor | None) -> Tensor:
    return values if kept is None else values[kept]


def _rows_of_update(update: Update, kept: Tensor | None) -> Update:
    gains, shift = (
        each if each is None else _rows(each, kept) for each in (update.gains, update.shift)
    )
    return Update(update.down, _rows(update.up, kept), gains, shift)
