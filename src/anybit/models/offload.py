"""Which of a model's matrices stay on the CPU, and what they and the others would take."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.backends.dispatch import backend_for
from anybit.checkpoint.tensors import TensorFiles
from anybit.formats.state import SPEC_SUFFIX, read_spec
from anybit.ir.ops import Expert
from anybit.ir.values import Matrix, Table
from anybit.models.experts import ExpertLayout
from anybit.models.partition import Partition
from anybit.models.sources import ModelTensors, layer_name
from anybit.models.tuning import HEAD, Tuning
from anybit.models.weights import Weights

_MIB = 2**20
_TOWER = re.compile("vision|visual|projector")


@dataclass(frozen=True)
class OnCpu:
    """Layers by their numbers. Embeddings and the head are never among them."""

    layers: frozenset[int] = frozenset()
    experts: frozenset[int] = frozenset()  # the layers of which only those are

    def holds(self, name: str, is_experts: bool = False) -> bool:
        number = layer_number(name)
        return number in self.layers or (is_experts and number in self.experts)


def layer_number(name: str) -> int | None:
    return next((int(each) for each in name.split(".") if each.isdecimal()), None)


class DividedWeights(Weights):
    """The device's weights, which leave some matrices to `cpu`."""

    def __init__(
        self,
        tensors: ModelTensors,
        cpu_tensors: ModelTensors,
        on_cpu: OnCpu,
        common: Sequence[Tuning],
        choices: Sequence[Tuning | None],
    ) -> None:
        super().__init__(tensors, Partition(), common, choices)
        self.cpu = Weights(cpu_tensors, self.partition, common, choices)
        self._on_cpu = on_cpu

    def is_on_cpu(self, matrix: Matrix) -> bool:
        return id(matrix.data) in self.cpu.held

    def whole(self, layer: str, rows: int, cols: int) -> Matrix:
        read = self.cpu.whole if self._on_cpu.holds(layer) else super().whole
        return read(layer, rows, cols)

    def matrix(
        self,
        layer: str,
        rows: int | Sequence[int],
        cols: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        read = self.cpu.matrix if self._on_cpu.holds(layer) else super().matrix
        return read(layer, rows, cols, bias, transposed)

    def rearranged(
        self, layer: str, rows: int, cols: int, arrange: Callable[[Tensor], Tensor]
    ) -> Matrix:
        read = self.cpu.rearranged if self._on_cpu.holds(layer) else super().rearranged
        return read(layer, rows, cols, arrange)

    def experts(self, name: str, layout: ExpertLayout, hidden: int) -> list[Expert]:
        read = self.cpu.experts if self._on_cpu.holds(name, is_experts=True) else super().experts
        return read(name, layout, hidden)


@dataclass(frozen=True)
class Sized:
    name: str  # empty for what is never on the CPU
    bytes: int  # on the device
    is_experts: bool = False


class SizedWeights(Weights):
    """Reads no weight. Its matrices have only their shapes, and `sizes` has what they stand for.

    What the files lack counts for nothing here, and is named when the model loads.
    """

    def __init__(
        self, files: TensorFiles, renamed: Mapping[str, str], device: torch.device
    ) -> None:
        self.partition = Partition()
        self.sizes: dict[Matrix, Sized] = {}
        self._files, self._backend = files, backend_for(device)
        self._keys = {layer_name(key): key for key in files} | dict(renamed)
        self._nothing = torch.empty(0, device="meta")

    def tower_bytes(self) -> int:
        """What the first image will load: a vision tower, and the embeddings once more."""
        files = self._files
        keys = (key for key in files if _TOWER.search(key))
        tower = sum(math.prod(files.shape(key)) * files.dtype(key).itemsize for key in keys)
        return tower and tower + sum(each.bytes for each in self.sizes.values() if not each.name)

    def vector(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.float32, device="cpu")

    def whole(self, layer: str, rows: int, cols: int) -> Matrix:
        return self.matrix(layer, rows, cols)

    def matrix(
        self,
        layer: str,
        rows: int | Sequence[int],
        cols: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> Matrix:
        size = Sized(layer, _allocated(self._bytes(f"{layer}.weight")))
        return self._stand_in(rows if isinstance(rows, int) else sum(rows), cols, size)

    def rearranged(
        self, layer: str, rows: int, cols: int, arrange: Callable[[Tensor], Tensor]
    ) -> Matrix:
        rows, cols = arrange(self._nothing.new_empty(rows, cols)).shape
        return self._stand_in(rows, cols, Sized(layer, _allocated(2 * rows * cols)))

    def experts(self, name: str, layout: ExpertLayout, hidden: int) -> list[Expert]:
        def stand_in(layer: str) -> Matrix:
            shape, fused = layout.shape(layer, hidden), layout.fused_name(layer)
            share = math.prod(shape) / math.prod(layout.fused_shape(layer, hidden))
            cut = round(share * self._bytes(f"{name}.{fused}"))
            sizes = (
                cut or self._bytes(f"{name}.{at}.{layer}.weight") for at in range(layout.count)
            )
            return self._stand_in(*shape, Sized(name, sum(map(_allocated, sizes)), True))

        *gate, up, down = map(stand_in, layout.layers)  # each for all of the experts
        return [Expert(gate[0] if gate else None, up, down)] * layout.count

    def embedding(self, layer: str, rows: int, cols: int, tied: bool, head: str = HEAD) -> Table:
        return self.positions(layer, rows, cols)

    def positions(self, layer: str, rows: int, cols: int, first: int = 0) -> Table:
        size = Sized("", _allocated(self._bytes(f"{layer}.weight")))
        return Table(self._stand_in(rows - first, cols, size))

    def head(
        self,
        embedding_layer: str,
        rows: int,
        cols: int,
        tied: bool,
        layer: str = HEAD,
        bias: bool = False,
    ) -> Matrix:
        return self.positions(layer, rows, cols).matrix

    def _stand_in(self, rows: int, cols: int, size: Sized) -> Matrix:
        self.sizes[matrix := Matrix(rows, cols, self._nothing, None)] = size
        return matrix

    def _bytes(self, name: str) -> int:
        files = self._files
        if (key := self._keys.get(layer_name(name))) is None:
            return 0
        if key + SPEC_SUFFIX in files:
            return self._backend.packed_bytes(read_spec(key, files))
        return math.prod(files.shape(key)) * (2 if files.dtype(key).itemsize == 2 else 4)


def _allocated(size: int) -> int:
    """Torch carves small tensors out of segments, whose ends may go unused. With experts of just
    over two thirds of a MiB, that is a third of the memory."""
    if size >= 10 * _MIB or not size:
        return -(-size // (2 * _MIB)) * 2 * _MIB
    segment = 2 * _MIB if size <= _MIB else 20 * _MIB
    return segment // (segment // size)
