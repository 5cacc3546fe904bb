"""A 6-bit copy of the model, which stands in for it: close to the original, and quick to run.

It lies in the workspace in the backend's own layout, so that a matrix is mapped when it is used and
takes no memory in between.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from anybit import ops
from anybit.backends.cpu.memory import release_freed_memory
from anybit.backends.dispatch import backend_for
from anybit.formats import BLOCK, Scheme
from anybit.formats.codes import pack_codes
from anybit.formats.spec import Spec
from anybit.progress import progress
from anybit.quantization.plan import Target
from anybit.quantization.rounding.table_grid import TableGrid
from anybit.quantization.workspace import Workspace, cache_errors
from anybit.tensor import QuantizedTensor

PROXY_GRID = TableGrid(Scheme("int6", 32, offsets=False))
_BYTES_BETWEEN_SAVES = 2**28


def _round_quickly(spec: Spec, weight: Tensor) -> dict[str, Tensor]:
    """Each group's largest weight sets its scale. A search would take several times as long."""
    parts, middle = spec.empty_parts(weight.device), 2 ** (spec.kind.bits - 1)
    for some in spec.row_chunks(2**18 if weight.is_cpu else 2**24):
        rows = pad(weight[some].float(), (0, -spec.cols % BLOCK)).unflatten(1, (-1, BLOCK))
        low, high = rows.amin(-1), rows.amax(-1)
        steps = torch.where(high > -low, high, low) / -middle  # the negative end reaches further
        units = (steps.abs().amax(1, keepdim=True) / 127).clamp_(min=2.0**-120)
        scales = (steps / units).abs_().ceil_().clamp_(1, 127).copysign_(steps)
        codes = (rows / (scales * units)[..., None]).add_(middle + 0.5).clamp_(0, 2 * middle - 1)
        parts["codes"][some] = pack_codes(codes.flatten(1).to(torch.int8), spec.kind.bits)
        parts["scales"][some], parts["row_scales"][some] = scales, units[:, 0]
    return parts


class PackedFile:
    """Each matrix starts on a page of its own."""

    def __init__(self, targets: Sequence[Target], workspace: Workspace) -> None:
        self._targets, self._workspace = targets, workspace
        self._backend = backend_for(targets[0].parameter.device)
        backend_name = self._backend.names[PROXY_GRID.scheme.format]
        self._step = f"proxy-{backend_name}"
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
        return PROXY_GRID.spec(target.shape)

    def missing(self) -> list[Target]:
        stored = self._workspace.load(self._step)
        size = self._path.stat().st_size if self._path.exists() else 0
        end = min(int(stored["end"]), size) if stored else 0
        return [each for each in self._targets if self.places[each.key].stop > end]

    def write(self, target: Target) -> None:
        """In the targets' order. What was written counts once a step records its end."""
        spec, place = self.spec(target), self.places[target.key]
        packed = self._backend.pack(spec, _round_quickly(spec, target.matrix())).cpu()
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

    def packed(self, target: Target) -> Tensor:
        return torch.frombuffer(self.map(self.places[target.key]), dtype=torch.uint8)

    def map(self, place: range | None = None) -> mmap.mmap:
        """Shared, since a private mapping that torch may write to counts as committed memory."""
        with cache_errors(), self._path.open("rb+") as file:
            return mmap.mmap(file.fileno(), len(place or ()), offset=place.start if place else 0)


def drop_pages(mapping: mmap.mmap, place: range) -> None:
    """They stay in the system's file cache for as long as it has room. Windows needs no hint."""
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED, place.start, len(place))


class ProxyModel:
    def __init__(self, targets: Sequence[Target], workspace: Workspace) -> None:
        """Quantizes what the workspace does not hold yet."""
        self.targets, self.workspace = targets, workspace
        self.file = PackedFile(targets, workspace)
        self._on_device: dict[str, Tensor] = {}
        todo = self.file.missing()
        with progress("Making the proxy", sum(each.parameter.numel() for each in todo)) as bar:
            for target in todo:
                self.file.write(target)
                bar.update(target.parameter.numel())
                release_freed_memory()

    def matrix(self, target: Target) -> QuantizedTensor:
        spec = self.file.spec(target)
        return QuantizedTensor(self._packed(target), spec.json, target.parameter.dtype)

    def pass_back(self, target: Target, gradient: Tensor) -> Tensor:
        """[..., rows] to [..., cols]."""
        packed, spec = self._packed(target), self.file.spec(target)
        passed: Tensor = ops.linear_transposed(gradient, packed, spec.json, False)
        return passed

    def free_device(self) -> None:
        self._on_device.clear()

    def _packed(self, target: Target) -> Tensor:
        """A GPU keeps it, since a copy to the device takes longer than the product."""
        if target.parameter.is_cpu:
            return self.file.packed(target)
        if target.key not in self._on_device:
            self._on_device[target.key] = self.file.packed(target).to(target.parameter.device)
        return self._on_device[target.key]
