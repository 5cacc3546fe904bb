"""One graph's weights: one process's partition of a checkpoint, as adapters change it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from anybit.errors import UnsupportedModelError
from anybit.ir.ops import Expert
from anybit.ir.values import Matrix, Table, Update
from anybit.models.edits import Edited, narrowed
from anybit.models.experts import ExpertLayout
from anybit.models.partition import Partition
from anybit.models.sources import ModelTensors, Source, layer_name
from anybit.models.tuning import HEAD, Tuning

_Edit = Callable[[Tuning, Edited], Edited]


@dataclass(frozen=True)
class Mapped:
    """Matrices that the caller holds in the backend's layout, in place of the files' tensors."""

    matrices: Mapping[str, Matrix]  # by their keys in a checkpoint
    after_layer: Callable[[int], object] | None = None  # called in each step, once a layer has run


class Weights:
    """Names may leave out the base model's prefix.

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

    def vector(self, name: str, *shape: int) -> Tensor:
        vector = self._tensors.vector(name := layer_name(name), *shape)
        for tuning in self._common:
            vector = vector if (saved := tuning.vector(name, *shape)) is None else saved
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
        layer, widths = layer_name(layer), [rows] if isinstance(rows, int) else rows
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

    def rearranged(
        self, layer: str, rows: int, cols: int, arrange: Callable[[Tensor], Tensor]
    ) -> Matrix:
        """A float matrix that `arrange` makes of the whole layer's."""
        layer = layer_name(layer)
        edited = Edited.of(self._tensors.source(layer, (rows, cols)))
        for tuning in self._common:
            edited = tuning.linear(layer, edited)
        if (update := edited.update) and update.shift is not None:
            raise UnsupportedModelError(f"The engine's latent attention has no bias in {layer}.")
        weight = narrowed(arrange(edited.floats()))
        return self._counted(self._program.dense_matrix(weight, self._device))

    def experts(self, name: str, layout: ExpertLayout, hidden: int) -> list[Expert]:
        """Those that this process holds."""
        name, own = layer_name(name), self.partition.rows(layout.count)
        tunings = [*self._common, *filter(None, self._choices)]
        for tuning in tunings:
            tuning.unfuse(name, layout, hidden)
        biases = {
            each: self.vector(f"{name}.{each}_bias", layout.count, layout.shape(each, hidden)[0])
            for each in {*map(layout.fused_name, layout.layers)}
            if layout.has_bias
        }

        def matrix(index: int, layer: str) -> Matrix | None:
            source = self._tensors.expert(name, layout, index, layer, hidden)
            if index not in own:
                for tuning in tunings:
                    tuning.tensors.skip(f"{name}.{index}.{layer}")
                return None
            held = self._matrix(source, lambda t, old: t.expert(name, layout, index, layer, old))
            if not biases:
                return held
            bias = layout.rows(biases[layout.fused_name(layer)][index], layer)
            return replace(held, bias=bias.contiguous().to(self._device))

        found = [[matrix(index, layer) for layer in layout.layers] for index in range(layout.count)]
        return [
            Expert(gate[0] if gate else None, up, down) for *gate, up, down in found if up and down
        ]

    def embedding(self, layer: str, rows: int, cols: int, tied: bool, head: str = HEAD) -> Table:
        """`rows` is the config's vocabulary, which an adapter may change."""
        layer, head = layer_name(layer), layer_name(head)
        edited = Edited.of(self._tensors.source(layer, (rows, cols)))
        for tuning in self._common:
            edited = tuning.table(layer, edited, tuning.vocabulary, head if tied else None)
        return self._table(edited, self._kept([edited.source.shape[0]]))

    def positions(self, layer: str, rows: int, cols: int, first: int = 0) -> Table:
        """A table that keeps its size. Position 0 has the row `first`."""
        layer = layer_name(layer)
        edited = Edited.of(self._tensors.source(layer, (rows, cols)))
        for tuning in self._common:
            edited = tuning.table(layer, edited, rows)
        if first:
            floats = edited.floats()[first:]
            edited = Edited(Source((rows - first, cols), lambda: floats, self._tensors.placement))
        return self._table(edited, None)

    def head(
        self,
        embedding_layer: str,
        rows: int,
        cols: int,
        tied: bool,
        layer: str = HEAD,
        bias: bool = False,
    ) -> Matrix:
        """As in Transformers, a stored head that differs from the embedding is not tied to it."""
        layer, embedding_layer = layer_name(layer), layer_name(embedding_layer)
        is_shared = tied and self._tensors.is_absent_or_copy(layer, embedding_layer)
        source = self._tensors.source(embedding_layer if is_shared else layer, (rows, cols))
        tied_to = embedding_layer if tied else None
        vocabulary = self._common[-1].vocabulary if self._common else rows
        if bias and vocabulary != rows:
            raise UnsupportedModelError("The engine cannot resize a head that has a bias.")
        matrix = self._matrix(
            source,
            lambda tuning, matrix: tuning.table(layer, matrix, tuning.vocabulary, tied_to, True),
            self._kept([vocabulary]),
        )
        if not bias:
            return matrix
        return replace(matrix, bias=self.vector(f"{layer}.bias", rows).to(self._device))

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
