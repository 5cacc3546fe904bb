"""Follows a module's tensors as it runs, and writes what happens to them into a Dataflow."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from anybit.integrations.tracing.aten import RULES, picked
from anybit.integrations.tracing.dataflow import (
    AXES,
    TOKENS,
    Cells,
    Dataflow,
    KnownFaultError,
    Level,
    UntraceableError,
)

# They only move their first argument's elements, so they can run on its cells.
_MOVES = {"clone", "cat", "stack", "repeat", "roll", "flip", "index", "index_select", "gather"}
# They read only shapes, or share their argument's memory without being marked as views.
_TRANSPARENT = {
    *(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")),
    *(f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "empty_strided")),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "promote_types"),
}
_BY_VALUE = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount", "equal"}

recording: ContextVar["Recorder | None"] = ContextVar("recording", default=None)


class Recorder(TorchDispatchMode):
    """Cells shadow a tensor's memory, so that views, and writes through them, need no rule.

    `placeholders` are the ids that stand for images or sound, which the engine replaces itself.
    """

    def __init__(
        self, vectors: Mapping[str, Tensor], context: int, placeholders: Collection[int]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flow, self.vectors, self.context = Dataflow(), vectors, context
        self.modules = [""]  # the names of those that are running
        self._placeholders = placeholders
        self._shadows = WeakIdKeyDictionary()
        self._unread = {each.untyped_storage()._cdata: name for name, each in vectors.items()}
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def cells(self, tensor: Tensor) -> Cells:
        if tensor.is_meta:
            raise UntraceableError("reads a stored table that is no layer's")
        if name := self._unread.pop(tensor.untyped_storage()._cdata, None):
            whole = self.vectors[name]
            settings = {"name": name, "shape": list(whole.shape)}
            cells = self.flow.source("vector", whole.numel(), Level.WEIGHTS, **settings)
            self.assign(whole, cells.reshape(whole.shape))
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None and not tensor.is_complex():
            return self.flow.literal(tensor.detach().double().numpy())
        if (
            shadow is None
            or shadow.size * tensor.element_size() != tensor.untyped_storage().nbytes()
        ):
            raise UntraceableError("reads numbers as another type")
        strides = [each * shadow.itemsize for each in tensor.stride()]
        return np.lib.stride_tricks.as_strided(
            shadow[tensor.storage_offset() :], tensor.shape, strides
        )

    def assign(self, tensor: Tensor, cells: Cells | int) -> Tensor:
        if tensor.is_complex():
            self.assign(torch.view_as_real(tensor), cells)
            return tensor
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            size = storage.nbytes() // tensor.element_size()
            self._shadows[storage] = (
                np.empty(size, np.int64)
                if size == tensor.numel()
                else self.cells(tensor.as_strided((size,), (1,), 0)).copy()
            )
        self.cells(tensor)[...] = cells
        return tensor

    def result(self, shape: Sequence[int], compute: Callable[[], Cells]) -> Tensor:
        """A tensor for an opaque call to return. Its values play no part."""
        cells = self._attempt(lambda: compute().reshape(shape))
        return self.assign(torch.zeros(*shape, dtype=torch.float32), cells)

    def explained(self, error: UntraceableError) -> KnownFaultError:
        if isinstance(error, KnownFaultError):
            return error
        return KnownFaultError(f"{self.modules[-1] or 'it'} {error}")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if (
            self._is_paused
            or func.is_view
            or name in _TRANSPARENT
            or torch.Tag.inplace_view in func.tags
        ):
            return func(*args, **kwargs)
        if not any(map(self._is_followed, _tensors([*args, *kwargs.values()]))):
            return self._counted(name, func(*args, **kwargs))
        if name == "eq" and self._is_placeholder(*args):
            return torch.zeros_like(args[0], dtype=torch.bool)
        if name == "index_put_" and self._selects_nothing(args[1]):
            return args[0]
        # A literal's cells come from its values, which an operation in place would change.
        cells = self._attempt(lambda: self._apply(name.removesuffix("_"), func, args, kwargs))
        results = func(*args, **kwargs)
        outputs = list(_tensors([results]))
        if not outputs or name in _BY_VALUE:
            raise self.explained(UntraceableError("takes a path that depends on its values"))
        given = list(cells) if isinstance(cells, tuple) else [cells]
        for tensor in outputs:
            lacking = f"{self.modules[-1]} uses a second result of {name}"
            self.assign(tensor, given.pop(0) if given else self._fault_like(cells, lacking))
        return results

    def _fault_like(self, cells: Any, reason: str) -> int:
        return cells if isinstance(cells, int) else self.flow.fault(reason)

    def _attempt(self, compute: Callable[[], Any]) -> Any:
        try:
            return compute()
        except UntraceableError as error:
            return self.flow.fault(str(self.explained(error)))

    def _apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        flow, first = self.flow, args[0]
        if name == "_to_copy":
            return self._cast(first, kwargs.get("dtype") or first.dtype)
        if name == "copy":
            return self._cast(args[1], first.dtype)
        if name == "polar" or any(each.is_complex() for each in _tensors(args)):
            return self._complex(name, *args)
        if name in _MOVES and not any(map(self._is_followed, _tensors(args[1:]))):
            many = isinstance(first, list | tuple)
            own = [torch.from_numpy(self.cells(each).copy()) for each in _tensors([first])]
            return func(own if many else own[0], *args[1:], **kwargs).numpy()
        if name == "index" and first.dim() == 1 and args[1][0].dtype is not torch.bool:
            return picked(flow, self.cells(first), self.cells(args[1][0]))
        if name == "bitwise_not" and first.dtype is torch.bool:
            name = "logical_not"
        if name not in RULES or not first.numel():
            for each in _tensors(args):
                if self._is_followed(each) and each.numel():
                    flow.check(self.cells(each))
            raise UntraceableError(f"uses {name}, which the engine lacks")

        def own_cells(value: Any) -> Any:
            return self.cells(value) if isinstance(value, Tensor) else value

        options = {key: own_cells(value) for key, value in kwargs.items()}
        return RULES[name](flow, *map(own_cells, args), **options)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Cells:
        if tensor.is_complex():
            return self.cells(torch.view_as_real(tensor))
        cells = self.cells(tensor)
        if dtype is torch.bool and tensor.dtype is not torch.bool:
            return self.flow.pointwise("eq", self.flow.pointwise("eq", cells, 0), 0)
        if tensor.is_floating_point() and not dtype.is_floating_point:
            raise UntraceableError("rounds floats to integers")
        return cells

    def _complex(self, name: str, a: Any, b: Any = None, *_: Any) -> Cells:
        """Some rotary embeddings are written with complex numbers."""
        apply = self.flow.pointwise

        def pair(value: Tensor) -> Cells:
            return np.moveaxis(self.cells(torch.view_as_real(value)), -1, 0)

        if name == "polar":
            parts = [apply("mul", apply(op, self.cells(b)), self.cells(a)) for op in ("cos", "sin")]
        elif name != "mul":
            raise UntraceableError(f"uses {name} on complex numbers")
        elif not (isinstance(b, Tensor) and b.is_complex()):
            parts = [apply("mul", each, self.cells(torch.as_tensor(b))) for each in pair(a)]
        else:
            (x, y), (cos, sin) = pair(a), pair(b)
            parts = [
                apply("sub", apply("mul", x, cos), apply("mul", y, sin)),
                apply("add", apply("mul", y, cos), apply("mul", x, sin)),
            ]
        return np.stack(parts, -1)

    def _counted(self, name: str, result: Any) -> Any:
        """Counting the tokens gives their positions, which a short run must not take for
        constants: floor(position / 8192) is 0 for all of ours."""
        if name in ("arange", "cumsum") and result.numel() == TOKENS:
            first, *_ = values = result.flatten().tolist()
            if values == [first + step for step in range(TOKENS)]:
                cells = self.flow.pointwise("add", self.flow.positions[AXES], first)
                self.assign(result, cells.reshape(result.shape))
        return result

    def _is_followed(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage in self._shadows or storage._cdata in self._unread or tensor.is_meta

    def _is_placeholder(self, ids: Tensor, value: Any) -> bool:
        return (
            isinstance(value, int)
            and value in self._placeholders
            and np.array_equal(self.cells(ids).reshape(-1), self.flow.tokens)
        )

    def _selects_nothing(self, indices: Sequence[Tensor | None]) -> bool:
        masks = (each for each in _tensors(indices) if each.dtype is torch.bool)
        return any(not self._is_followed(each) and not each.any() for each in masks)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
