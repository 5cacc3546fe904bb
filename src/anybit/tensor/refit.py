"""Makes a matrix's parts follow a write. Rows that keep their values are not rounded twice."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from anybit.formats.spec import Parts, Spec
from anybit.tensor import trellis_writes
from anybit.tensor.fit import fit
from anybit.tensor.nudge import nudge

# Of a row's largest value. Backends differ by less in how they round a rotation's sums.
_ROTATION_SLACK = 2**-18


def is_copy(spec: Spec, old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
    """For each row, whether `new` is the decoded fp32 `old`, rounded to `dtype`."""
    if spec.kind.table != "trellis":
        return (old.to(dtype) == new).all(1)
    slack = old.abs().amax(1, keepdim=True) * _ROTATION_SLACK
    return (((old - slack).to(dtype) <= new) & (new <= (old + slack).to(dtype))).all(1)


class Write:
    """Of `values` to a matrix of that dtype. `read` gives some of its old rows, in fp32.

    A low-rank term stays, and the codes take the rest.
    """

    def __init__(
        self,
        spec: Spec,
        parts: Parts,
        read: Callable[[slice], Tensor],
        values: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._spec, self._parts = spec, dict(parts)
        self._read, self._values, self._dtype = read, values, dtype
        if spec.permuted and not parts["order"].any():  # as `to_empty` leaves it
            self._parts["order"] = torch.arange(spec.cols).to(parts["order"])
        if "table" in spec.shared_parts and not parts["table"].any():
            self._parts["table"] = parts["table"].new_tensor(spec.kind.entries)

    def apply(self) -> Parts:
        """Returns the new parts. A trellis's column scales suit only values like the old ones."""
        spec, parts = self._spec, self._parts
        if spec.kind.table == "trellis" and trellis_writes.needs_new_columns(
            spec, parts, self._runs()
        ):
            values = self._as_stored(self._values, slice(None))
            return parts | fit(spec.without_term.unpermuted, values, None)
        return self.apply_to_changed_rows()

    def apply_to_changed_rows(self) -> Parts:
        plain = self._spec.without_term.unpermuted
        parts = {name: self._parts[name] for name in plain.parts}
        for some in plain.row_chunks():
            old, new = self._read(some), self._values[some]
            is_same = is_copy(plain, old, new.to(self._dtype), self._dtype)
            if len(changed := (~is_same).nonzero()[:, 0]):
                rows = changed + some.start
                old, new = (self._as_stored(each[changed].float(), rows) for each in (old, new))
                _put_rows(plain, parts, rows, _follow(plain, parts, rows, old, new))
        return self._parts

    def _runs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for some in self._spec.row_chunks():
            old, new = self._read(some), self._values[some].float()
            yield self._as_stored(old, some), self._as_stored(new, some)

    def _as_stored(self, values: Tensor, rows: slice | Tensor) -> Tensor:
        """What the codes of those rows stand for."""
        if self._spec.rank:
            values = values - self._parts["up"][rows].float() @ self._parts["down"].float()
        return values[:, self._parts["order"]] if self._spec.permuted else values


def _follow(spec: Spec, parts: Parts, rows: Tensor, old: Tensor, new: Tensor) -> Parts:
    """The parts of `rows`, as they go from the fp32 values `old` to `new`."""
    spec, parts = replace(spec, rows=len(rows)), spec.select_rows(parts, rows)
    is_trellis = spec.kind.table == "trellis"
    moved, follows = (trellis_writes.nudge if is_trellis else nudge)(spec, parts, old, new)
    if len(far := (~follows).nonzero()[:, 0]):
        aims = trellis_writes.dithered(spec, parts, old[far], new[far]) if is_trellis else new[far]
        _put_rows(spec, moved, far, fit(replace(spec, rows=len(far)), aims, None, parts))
    return moved


def _put_rows(spec: Spec, parts: Parts, rows: Tensor, found: Parts) -> None:
    for name, part in found.items():
        if name not in spec.shared_parts:
            parts[name][rows] = part
