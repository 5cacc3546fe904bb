"""A 6-bit copy of the model, which stands in for it: close to the original, and quick to run.

It lies in the workspace in the backend's own layout, so that a matrix is mapped when it is used and
takes no memory in between. One file has the matrices, and another their transposes, for gradients.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from itertools import accumulate

import torch

from anybit.backends.cpu.memory import release_freed_memory
from anybit.backends.dispatch import backend_for
from anybit.formats import Scheme
from anybit.formats.spec import Spec
from anybit.progress import progress
from anybit.quantization.plan import Target
from anybit.quantization.rounding.table_grid import TableGrid
from anybit.quantization.workspace import Workspace, cache_errors
from anybit.tensor import QuantizedTensor

PROXY_GRID = TableGrid(Scheme("int6", 32, offsets=False))
_BYTES_BETWEEN_SAVES = 2**26


class PackedFile:
    """Each matrix starts on a page of its own."""

    def __init__(self, targets: Sequence[Target], workspace: Workspace, transposed: bool) -> None:
        self._targets, self._workspace, self._transposed = targets, workspace, transposed
        self._backend = backend_for(targets[0].parameter.device)
        backend_name = self._backend.names[PROXY_GRID.scheme.format]
        self._step = f"proxy-{backend_name}" + "-transposed" * transposed
        self._path = workspace.folder / f"{self._step}.bin"
        sizes = [self._backend.packed_bytes(self.spec(each)) for each in targets]
        page = mmap.ALLOCATIONGRANULARITY
        starts = accumulate((-(-size // page) * page for size in sizes), initial=0)
        self.places = {
            target.key: range(start, start + size)
            for target, start, size in zip(targets, starts, sizes, strict=False)
        }
        self.size = self.places[targets[-1].key].stop

    def spec(self, target: Target) -> Spec:
        rows, cols = target.shape
        return PROXY_GRID.spec((cols, rows) if self._transposed else (rows, cols))

    def missing(self) -> list[Target]:
        stored = self._workspace.load(self._step)
        size = self._path.stat().st_size if self._path.exists() else 0
        end = min(int(stored["end"]), size) if stored else 0
        return [each for each in self._targets if self.places[each.key].stop > end]

    def write(self, target: Target) -> None:
        """In the targets' order. What was written counts once a step records its end."""
        matrix, place = target.matrix(), self.places[target.key]
        parts = PROXY_GRID.fit(matrix.T if self._transposed else matrix, None)
        packed = self._backend.pack(self.spec(target), parts).cpu()
        with cache_errors():
            self._path.touch()
            with self._path.open("rb+") as file:
                file.seek(place.start)
                file.write(packed.numpy().data)
                is_due = place.start // _BYTES_BETWEEN_SAVES < place.stop // _BYTES_BETWEEN_SAVES
                if is_due or target is self._targets[-1]:
                    file.flush()
                    os.fsync(file.fileno())
                    self._workspace.store(self._step, {"end": torch.tensor(place.stop)})

    def read(self, target: Target) -> QuantizedTensor:
        like = target.parameter
        packed = torch.frombuffer(self.map(self.places[target.key]), dtype=torch.uint8)
        return QuantizedTensor(packed.to(like.device), self.spec(target).json, like.dtype)

    def map(self, place: range | None = None) -> mmap.mmap:
        """Shared, since a private mapping that torch may write to counts as committed memory."""
        with cache_errors(), self._path.open("rb+") as file:
            return mmap.mmap(file.fileno(), len(place or ()), offset=place.start if place else 0)


def drop_pages(mapping: mmap.mmap, place: range) -> None:
    """They stay in the system's file cache for as long as it has room. Windows needs no hint."""
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED, place.start, len(place))


class ProxyModel:
    def __init__(
        self, targets: Sequence[Target], workspace: Workspace, with_transposes: bool = True
    ) -> None:
        """Quantizes what the workspace does not hold yet."""
        self.targets, self.workspace = targets, workspace
        self.file, self._transposes = (
            PackedFile(targets, workspace, each) for each in (False, True)
        )
        self._on_device: dict[str, QuantizedTensor] = {}
        files = (self.file, self._transposes) if with_transposes else (self.file,)
        todo = [(file, target) for file in files for target in file.missing()]
        with progress("Making the proxy", sum(each.parameter.numel() for _, each in todo)) as bar:
            for file, target in todo:
                file.write(target)
                bar.update(target.parameter.numel())
                release_freed_memory()

    def matrix(self, target: Target) -> QuantizedTensor:
        """A GPU keeps it, since a copy to the device takes longer than the product."""
        if target.parameter.is_cpu:
            return self.file.read(target)
        if target.key not in self._on_device:
            self._on_device[target.key] = self.file.read(target)
        return self._on_device[target.key]

    def transposed(self, target: Target) -> QuantizedTensor:
        return self._transposes.read(target)

    def free_device(self) -> None:
        self._on_device.clear()
