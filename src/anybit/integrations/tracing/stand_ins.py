"""A model's module without its weights, so that tracing costs the same whatever its size."""

import copy
import math
import re
import zlib
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from anybit.integrations.tracing.dataflow import AXES, Cells, Level, UntraceableError
from anybit.integrations.tracing.recorder import Recorder, recording
from anybit.models.tuning import ABSORBED
from anybit.nn.experts import fused_names

DISTINCT_EXPERTS = 13  # more would only take time
_DISTINCT_ABSORBED = 2
_RANK = 16
_OFFSETS = 2**12
_LARGEST_VECTOR = 2**24
_READS = {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__", "__get__"}
_CASTS = {"to", "float", "type", "type_as", "contiguous", "detach"}


class Factors:
    """Random matrices of low rank, as windows on one pool of numbers. Every input still reaches
    every output, so that a misplaced column shows."""

    def __init__(self, longest: int) -> None:
        if longest > _LARGEST_VECTOR:
            raise UntraceableError(f"it has a matrix with a side of {longest:,}")
        self._pool = torch.empty(longest + _OFFSETS, _RANK, dtype=torch.float32, device="cpu")

    def draw(self, generator: torch.Generator) -> None:
        self._pool.normal_(generator=generator)

    def of(self, name: str, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        first, second = divmod(zlib.crc32(name.encode()) % _OFFSETS**2, _OFFSETS)
        return self._pool[first : first + rows], self._pool[second : second + cols]


class StandIn(Tensor):
    """A matrix, left @ right.T * gain, or a stack of experts' matrices. It can only be multiplied
    by, or looked up in. While a recorder runs, that becomes a node."""

    key: str  # the parameter's name in the module
    is_flipped: bool
    _factors: Factors
    _left: Tensor
    _right: Tensor
    _gain: float

    @staticmethod
    def of(key: str, shape: tuple[int, ...], factors: Factors) -> "StandIn":
        own = _shaped(shape)
        own.key, own.is_flipped, own._factors = key, False, factors
        own._left, own._right = factors.of(drawn_as(key), *shape[-2:])
        own._gain = 1 / math.sqrt(_RANK * shape[-1])
        return own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            name = "detach" if func.__self__.__name__ == "data" else "t"
        if name in _READS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        match name, args:
            case _, (first, *_) if name in _CASTS:
                return first
            case "t", (StandIn() as matrix,):
                return matrix._transposed()
            case "linear", (x, StandIn() as matrix, *bias):
                return matrix._times(x, bias[0] if bias else kwargs.get("bias"))
            case "matmul" | "__matmul__" | "mm", (x, StandIn() as matrix):
                return matrix._transposed()._times(x, None)
            case "addmm", (bias, x, StandIn() as matrix) if not kwargs:
                return matrix._transposed()._times(x, bias)
            case "embedding", (ids, StandIn() as matrix) if not kwargs.get("max_norm"):
                return matrix._rows(ids)
            case "index_select", (StandIn() as matrix, 0, ids):
                return matrix._rows(ids)
            case "__getitem__", (StandIn() as matrix, index) if not recording.get():
                return matrix._part(index)
        raise UntraceableError(f"uses {name} on a matrix")

    def _with(self, left: Tensor, right: Tensor, is_flipped: bool) -> "StandIn":
        own = _shaped((len(left), len(right)))
        vars(own).update(vars(self), _left=left, _right=right, is_flipped=is_flipped)
        return own

    def _transposed(self) -> "StandIn":
        return self._with(self._right, self._left, not self.is_flipped)

    def _part(self, index: Any) -> "StandIn":
        if len(shape := self.shape) == 3:
            return StandIn.of(
                f"{self.key}.{int(index) % DISTINCT_EXPERTS}", shape[1:], self._factors
            )
        return self._with(self._left[index], self._right, self.is_flipped)

    def _times(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if (recorder := recording.get()) is None:
            return functional.linear(x @ self._right * self._gain, self._left, bias)
        layer, (rows, cols), flow = self._layer(), self.shape, recorder.flow
        has_own = bias is not None and bias is recorder.vectors.get(f"{layer}.bias")
        settings = {"layer": layer, "bias": has_own, "transposed": self.is_flipped}

        def product() -> Cells:
            if len(flow.row(cells := recorder.cells(x))) != cols:
                raise UntraceableError("applies one matrix to several parts of a token")
            return flow.opaque("linear", rows, cells, **settings)

        y = recorder.result((*x.shape[:-1], rows), product)
        return y if bias is None or has_own else y + bias

    def _rows(self, ids: Tensor) -> Tensor:
        if (recorder := recording.get()) is None:
            return self._left[ids] @ self._right.T * self._gain
        return recorder.result((*ids.shape, self.shape[1]), lambda: self._lookup(recorder, ids))

    def _lookup(self, recorder: Recorder, ids: Tensor) -> Cells:
        flow, (rows, cols), offset = recorder.flow, self.shape, 0.0
        index = flow.row(recorder.cells(ids))
        while (terms := flow.operands(index, "add", "sub")) and (step := flow.scalar(terms[1])):
            offset, index = offset + (step if flow.have(index, "add").all() else -step), terms[0]
        settings = {"layer": self._layer(), "rows": rows, "cols": cols}
        if index.tolist() == flow.row(flow.tokens).tolist() and not offset:
            return flow.source("embed", cols, Level.TOKENS, scale=1.0, **settings)
        if index.tolist() == flow.row(flow.positions[AXES]).tolist() and offset >= 0:
            return flow.source("embed_positions", cols, Level.TOKENS, first=int(offset), **settings)
        raise UntraceableError("is looked up by something other than the token or its position")

    def _layer(self) -> str:
        layer, _, own = self.key.rpartition(".")
        if own != "weight":
            raise UntraceableError(f"keeps a matrix outside a layer, as {own}")
        return layer


def drawn_as(key: str) -> str:
    """Matrices with the same result get the same numbers. The check must multiply out the one that
    latent attention absorbs, so it has only a few of those, however many layers there are."""
    if not key.endswith(f"{ABSORBED}.weight"):
        return key
    return re.sub(r"\d+", lambda layer: str(int(layer[0]) % _DISTINCT_ABSORBED), key)


def _shaped(shape: tuple[int, ...]) -> StandIn:
    zeros = torch.zeros((), dtype=torch.float32, device="cpu").expand(shape)
    return zeros.as_subclass(StandIn)


class Skeleton:
    """`vectors` are its small tensors, by name. They are random, as the matrices are."""

    def __init__(self, kind: Any, config: Any) -> None:
        with torch.device("meta"):
            self.model = kind._from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            ).eval()
        self.state: dict[str, Tensor] = self.model.state_dict()  # with shapes alone
        self.matrices: dict[str, StandIn] = {}
        self.vectors: dict[str, Tensor] = {}
        self._factors = Factors(max(max(each.shape, default=1) for each in self.state.values()))
        computed = [
            each
            for each, _ in self.model.named_buffers(remove_duplicate=False)
            if each not in self.state
        ]
        _compute_buffers(self.model, computed)
        for name, module in self.model.named_modules(remove_duplicate=False):
            self._fill(f"{name}.".lstrip("."), module)

    def draw(self, seed: int, query_gain: float = 1) -> None:
        """`query_gain` is for the weights of the queries' norms."""
        generator = torch.Generator().manual_seed(seed)
        self._factors.draw(generator)
        for name, vector in self.vectors.items():
            # A slow decay lets a recurrence remember, and keeps its outputs away from zero.
            middle = -2 if name.endswith("A_log") else 0 if name.endswith("bias") else 1
            vector.uniform_(middle - 0.5, middle + 0.5, generator=generator)
            vector *= query_gain if "q_norm" in name else 1

    def _fill(self, prefix: str, module: Any) -> None:
        fused, is_norm = fused_names(module), "Norm" in type(module).__name__
        for holder in (module._parameters, module._buffers):
            for own, old in holder.items():
                if (key := prefix + own) not in self.state or not old.is_floating_point():
                    continue  # a stored table of integers stays unreadable, on the meta device
                if own in fused or (old.dim() == 2 and own == "weight" and not is_norm):
                    holder[own] = self.matrices[key] = StandIn.of(key, old.shape, self._factors)
                elif old.numel() <= _LARGEST_VECTOR:
                    holder[own] = self.vectors[key] = torch.empty_like(
                        old, dtype=torch.float32, device="cpu"
                    )


def _compute_buffers(model: Any, keys: list[str]) -> None:
    """Those that no checkpoint holds, as `from_pretrained` does it. The check would not notice a
    wrong one, so one that is left unset goes back to the meta device, where it cannot be read."""
    places = [
        (model.get_submodule(owner), own) for owner, _, own in (key.rpartition(".") for key in keys)
    ]
    for module, own in places:
        old = getattr(module, own)
        unset = math.nan if old.is_floating_point() else -1 if old.dtype.is_signed else 0
        setattr(module, own, torch.full_like(old, unset, device="cpu"))
    holders = {module for module, _ in places}

    def initialize(module: Any, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for child in module.children():
            initialize(child, owner)
        if module in holders or module is owner:
            owner._init_weights(module)

    initialize(model, model)
    for module, own in places:
        new = getattr(module, own)
        if (new.isnan() if new.is_floating_point() else new == -1).any():
            setattr(module, own, new.to("meta"))
