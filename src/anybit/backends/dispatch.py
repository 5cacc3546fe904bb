"""Sends each format on each type of device to the best backend that loads.

A backend keeps a matrix as one flat uint8 tensor, in a layout of its own. Anything that leaves the
process or the device goes through `unpack`, to the one layout that all share. So the choice is
made once, and holds for the life of the process.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol

from anybit.backends import registry
from anybit.backends.registry import Backend, Status
from anybit.errors import InputError, first_line
from anybit.formats import FORMATS

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from anybit.formats.spec import Parts, Spec


class Kernels(Protocol):
    """A backend's module. It may also have `linear_transposed`, `linear_grouped` and `fit`, as
    `Dispatch` does, and `check_device(device_type)`, which raises where it cannot run."""

    def packed_bytes(self, spec: Spec) -> int: ...

    def pack(self, spec: Spec, parts: Parts) -> Tensor: ...

    def unpack(self, spec: Spec, packed: Tensor) -> dict[str, Tensor]: ...

    def dequantize(self, spec: Spec, packed: Tensor, rows: Tensor) -> Tensor:
        """rows: [n] int64, all in range. Returns [n, cols] fp32."""

    def linear(
        self, spec: Spec, packed: Tensor, x: Tensor, bias: Tensor | None, exact: bool
    ) -> Tensor:
        """x: [..., cols], in a declared dtype that the bias and the result share. Unless `exact`,
        x may be rounded."""


class Dispatch:
    """The kernels of one type of device, for every format and float dtype.

    No backend sees a permutation of the columns, or a low-rank term. They are kept after the
    backend's bytes, in that order, and applied here to what goes in or comes out.
    """

    def __init__(self, chosen: Mapping[str, Status]) -> None:
        import torch

        self.names = MappingProxyType({format: each.name for format, each in chosen.items()})
        self.kernels: Mapping[str, Kernels] = {
            format: each.kernels for format, each in chosen.items()
        }
        declared = {format: each.backend for format, each in chosen.items() if each.backend}
        self.tuned = frozenset(format for format, each in declared.items() if each.tuned)
        self._dtypes = {
            format: {getattr(torch, name) for name in each.dtypes}
            for format, each in declared.items()
        }

    def packed_bytes(self, spec: Spec) -> int:
        if spec.rank:
            floats = spec.rank * (spec.rows + spec.cols)
            return 4 * (-(-self.packed_bytes(spec.without_term) // 4) + floats)
        if spec.permuted:
            return 4 * (-(-self.packed_bytes(spec.unpermuted) // 4) + spec.cols)
        return self.kernels[spec.format].packed_bytes(spec)

    def split_order(self, spec: Spec, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Views of a permuted matrix: the bytes of `spec.unpermuted`, and the order."""
        import torch

        order = packed[-4 * spec.cols :].view(torch.int32)
        return packed[: self.packed_bytes(spec.unpermuted)], order

    def split_term(self, spec: Spec, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views: the bytes of `spec.without_term`, and `up` and `down` in fp32."""
        import torch

        floats = packed[-4 * spec.rank * (spec.rows + spec.cols) :].view(torch.float32)
        up, down = floats.split([spec.rows * spec.rank, spec.rank * spec.cols])
        plain = packed[: self.packed_bytes(spec.without_term)]
        return plain, up.view(spec.rows, spec.rank), down.view(spec.rank, spec.cols)

    def pack(self, spec: Spec, parts: Parts) -> Tensor:
        if spec.rank:
            plain = self.pack(spec.without_term, {n: parts[n] for n in spec.without_term.parts})
            packed = plain.new_zeros(self.packed_bytes(spec))
            pieces = plain, parts["up"], parts["down"]
            for view, part in zip(self.split_term(spec, packed), pieces, strict=True):
                view.copy_(part)
            return packed
        if not spec.permuted:
            return self.kernels[spec.format].pack(spec, parts)
        plain = self.pack(spec.unpermuted, {name: parts[name] for name in spec.unpermuted.parts})
        packed = plain.new_zeros(self.packed_bytes(spec))
        for view, part in zip(self.split_order(spec, packed), (plain, parts["order"]), strict=True):
            view.copy_(part)
        return packed

    def unpack(self, spec: Spec, packed: Tensor) -> dict[str, Tensor]:
        if spec.rank:
            plain, up, down = self.split_term(spec, packed)
            term = {"up": up.bfloat16(), "down": down.bfloat16()}
            return self.unpack(spec.without_term, plain) | term
        if spec.permuted:
            plain, order = self.split_order(spec, packed)
            return self.unpack(spec.unpermuted, plain) | {"order": order.clone()}
        return self.kernels[spec.format].unpack(spec, packed)

    def dequantize(self, spec: Spec, packed: Tensor, rows: Tensor) -> Tensor:
        if spec.rank:
            plain, up, down = self.split_term(spec, packed)
            return self.dequantize(spec.without_term, plain, rows).addmm_(up[rows], down)
        if spec.permuted:
            plain, order = self.split_order(spec, packed)
            return _restore_columns(self.dequantize(spec.unpermuted, plain, rows), order)
        return self.kernels[spec.format].dequantize(spec, packed, rows)

    def linear(
        self, spec: Spec, packed: Tensor, x: Tensor, bias: Tensor | None, exact: bool
    ) -> Tensor:
        if spec.rank:
            plain, up, down = self.split_term(spec, packed)
            return _add_term(self.linear(spec.without_term, plain, x, bias, exact), x, down.T, up.T)
        if spec.permuted:
            packed, order = self.split_order(spec, packed)
            spec, x = spec.unpermuted, x.index_select(-1, order)
        linear = self.kernels[spec.format].linear
        if x.dtype in self._dtypes[spec.format] and (bias is None or bias.dtype is x.dtype):
            return linear(spec, packed, x, bias, exact)
        bias = None if bias is None else bias.float()
        return linear(spec, packed, x.float(), bias, exact).to(x.dtype)

    def linear_transposed(self, spec: Spec, packed: Tensor, y: Tensor, exact: bool) -> Tensor:
        """y: [n, rows] to [n, cols]. Unless `exact`, y and the weights may be rounded."""
        import torch

        from anybit.backends.torch.reference import transposed_in_float

        if spec.rank:
            plain, up, down = self.split_term(spec, packed)
            x = self.linear_transposed(spec.without_term, plain, y, exact)
            return _add_term(x, y, up, down)
        if spec.permuted:
            plain, order = self.split_order(spec, packed)
            return _restore_columns(self.linear_transposed(spec.unpermuted, plain, y, exact), order)
        own = getattr(self.kernels[spec.format], "linear_transposed", None)
        if own is None or y.dtype is torch.float64:
            return transposed_in_float(spec, y, partial(self.dequantize, spec, packed))
        given = y if y.dtype in self._dtypes[spec.format] else y.float()
        found: Tensor = own(spec, packed, given, exact)
        return found.to(y.dtype)

    def linear_grouped(
        self,
        specs: Sequence[Spec],
        packed: Sequence[Tensor],
        x: Tensor,
        counts: Sequence[int],
        exact: bool,
    ) -> Tensor:
        """x: [sum(counts), cols]. Each run of its rows meets its own matrix, all of one shape."""
        import torch

        kernels, *others = {self.kernels[each.format] for each in specs}
        own = getattr(kernels, "linear_grouped", None)
        if others or not own or any(each.permuted or each.rank for each in specs):
            runs = zip(specs, packed, x.split(list(counts)), strict=True)
            return torch.cat([self.linear(*each, None, exact) for each in runs])
        given = x if x.dtype in self._dtypes[specs[0].format] else x.float()
        y: Tensor = own(specs, packed, given, counts, exact)
        return y.to(x.dtype)

    def fit(self, spec: Spec, weights: Tensor, importance: Tensor, parts: Parts) -> None:
        """As a format's `Codec` does. Backends fit only the `any` and `int` formats."""
        own = getattr(self.kernels[spec.format], "fit", None)
        (own if own and spec.kind.table in ("learned", "even") else spec.codec.fit)(
            spec, weights, importance, parts
        )


def _add_term(product: Tensor, given: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`product + given @ first @ second`. Autocast leaves a sum in place in the product's dtype."""
    wide = given.dtype if given.itemsize > 4 else first.dtype
    return product.add_(given.to(wide) @ first.to(wide) @ second.to(wide))


def _restore_columns(stored: Tensor, order: Tensor) -> Tensor:
    restored = stored.new_zeros(stored.shape)
    restored[:, order] = stored
    return restored


def backend_for(device: torch.device) -> Dispatch:
    return dispatch_for(device.type)


@cache
def dispatch_for(device_type: str) -> Dispatch:
    chosen: dict[str, Status] = {}
    for status, backend in _usable(device_type):
        chosen = dict.fromkeys(backend.formats, status) | chosen
        if len(chosen) == len(FORMATS):
            break
    return Dispatch(chosen)


def asked_backend() -> Status | None:
    """The one that ANYBIT_BACKEND names, which comes first for whatever it declares."""
    if not (name := os.environ.get("ANYBIT_BACKEND", "").strip()):
        return None
    known = [each for each, _ in registry.declared()]
    matches = [each for each in known if each.lower() == name.lower()]
    if not matches:
        raise InputError(f"ANYBIT_BACKEND is {name!r}. Unset it, or use one of {', '.join(known)}.")
    status = registry.load(matches[0])
    if status.problem:
        raise InputError(
            f"ANYBIT_BACKEND is {name!r}, which does not load: {status.problem}. {status.fix}"
        )
    return status


def device_problem(status: Status, device_type: str) -> str | None:
    """Why a backend cannot run on a type of device that it declares."""
    if status.problem or not hasattr(status.kernels, "check_device"):
        return status.problem
    try:
        status.kernels.check_device(device_type)
    except Exception as error:
        return first_line(error).rstrip(".")
    return None


def _usable(device_type: str) -> Iterator[tuple[Status, Backend]]:
    if device_type == "meta":  # which has no values to compute
        yield from ((each, each.backend) for each in [registry.load("reference")] if each.backend)
    if (asked := asked_backend()) and asked.backend and asked.backend._runs_on(device_type):
        if problem := device_problem(asked, device_type):
            raise InputError(f"ANYBIT_BACKEND is {asked.name!r}, which cannot run: {problem}.")
        yield asked, asked.backend
    for name, backend in registry.declared():
        if backend and not backend._runs_on(device_type):
            continue
        status = registry.load(name)
        if problem := device_problem(status, device_type):
            _warn_once(name, problem, status.fix or "Run `anybit doctor` for more.")
        elif backend:
            yield status, backend


@cache
def _warn_once(name: str, problem: str, fix: str) -> None:
    what = "C++ extension" if name == "cpu" else f"{name} backend"
    warnings.warn(
        f"anybit goes on without its {what}, perhaps far more slowly: {problem}. {fix}",
        stacklevel=2,
    )
