"""A tensor that has a float matrix's shape and dtype, and holds only packed bytes.

Libraries read, slice, cast and write a layer's `.weight`, so all of that works: an operation that
has no kernel runs on a dequantized copy, and one that writes refits.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from anybit import ops
from anybit.backends.dispatch import backend_for
from anybit.errors import InputError
from anybit.formats import Scheme
from anybit.formats.spec import Parts, Spec, parse_spec
from anybit.formats.state import from_state, to_state
from anybit.tensor.fit import check_values, fit
from anybit.tensor.refit import Write
from anybit.tensor.view import WeightView

aten = torch.ops.aten

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class QuantizedTensor(Tensor):
    """A quantized matrix. Make one with `anybit.quantize_tensor`."""

    _packed: Tensor
    _spec_json: str  # a string, because torch.compile guards on it and operators take it

    @staticmethod
    def __new__(cls: type, packed: Tensor, spec_json: str, dtype: torch.dtype) -> "QuantizedTensor":
        shape = parse_spec(spec_json).shape
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)

    def __init__(self, packed: Tensor, spec_json: str, dtype: torch.dtype) -> None:
        self._packed = packed
        self._spec_json = spec_json
        self._matrix_shape = parse_spec(spec_json).shape  # `shape` costs microseconds to read

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def group_size(self) -> int | None:
        """None for a whole row."""
        return self._spec.group_size

    @property
    def bits_per_weight(self) -> float:
        """Counting codes, scales, offsets, tables and a merged adapter's term."""
        return self._spec.bits_per_weight

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._spec.stored_bytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The matrix as a plain tensor, by default in this tensor's dtype."""
        return self._rows(slice(None), dtype or self.dtype)

    @property
    def _spec(self) -> Spec:
        return parse_spec(self._spec_json)

    @classmethod
    def _from_parts(
        cls, spec: Spec, parts: Parts, dtype: torch.dtype, device: torch.device
    ) -> "QuantizedTensor":
        moved = {name: part.to(device) for name, part in parts.items()}
        return cls(backend_for(device).pack(spec, moved), spec.json, dtype)

    def _parts(self) -> dict[str, Tensor]:
        return backend_for(self.device).unpack(self._spec, self._packed)

    def _state(self, key: str) -> dict[str, Tensor]:
        return to_state(key, self._spec, self._parts())

    def _refit(self, values: Tensor) -> None:
        if self.is_meta:
            return
        values = values.detach().to(self.device).expand(self.shape)
        check_values(values.to(self.dtype), "The tensor written to a quantized weight")
        parts = self._write(values, self.dtype).apply()
        self._packed.copy_(self._from_parts(self._spec, parts, self.dtype, self.device)._packed)

    def _write(self, values: Tensor, dtype: torch.dtype) -> Write:
        read = partial(self._rows, dtype=torch.float32)
        return Write(self._spec, self._parts(), read, values, dtype)

    def _resized(self, values: Tensor) -> "QuantizedTensor":
        """Fits `values`, with more or fewer rows. Those that stay as they are keep their codes."""
        spec, parts = replace(self._spec, rows=len(values)), self._parts()
        rows = torch.arange(spec.rows, device=self.device).clamp(max=len(self) - 1)
        parts = spec.select_rows(parts, rows)
        if (added := spec.rows - len(self)) > 0:  # they start as zeros, and are then written to
            zeros = self._packed.new_zeros(added, spec.cols, dtype=torch.float32)
            fitted = fit(replace(spec.without_term, rows=added), zeros, None, parts)
            for name in parts.keys() - set(spec.shared_parts):
                parts[name][len(self) :] = fitted.get(name, 0)
        resized = self._from_parts(spec, parts, values.dtype, values.device)
        resized._refit(values)
        return resized

    def _rows(self, some: slice | Tensor, dtype: torch.dtype) -> Tensor:
        rows = torch.arange(self.shape[0], device=self.device)[some]
        return ops.dequantize(rows, self._packed, self._spec_json, dtype)  # type: ignore[no-any-return]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, QuantizedTensor):
            if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
                return self._refit(values)
            is_as_wide = values.shape[1:] == self.shape[1:] and values.dtype in FLOAT_DTYPES
            if is_as_wide and not (self.is_meta or values.is_meta):
                values = self._resized(values)
            else:
                values = quantize_as(values, self._spec, None, "The tensor assigned to a weight")
        torch._C.TensorBase.data.__set__(self, values)  # type: ignore[attr-defined]
        QuantizedTensor.__init__(self, values._packed, values._spec_json, values.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        copy = self.dequantize()
        copy[index] = values
        self._refit(copy)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def share_memory_(self) -> "QuantizedTensor":
        self._packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._packed.is_shared())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, format={self.format!r}, "
            f"group_size={self.group_size}, dtype={self.dtype}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = QuantizedTensor(self._packed.clone(), self._spec_json, self.dtype)
        return _like(copy, isinstance(self, torch.nn.Parameter), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # In the layout on disk, so that a pickle outlives any change to a backend's own.
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _unpickle, (self._state("weight"), self.dtype, is_parameter, self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["_packed"], (self._spec_json, self.dtype)

    def _stable_hash_for_caching(self) -> str:
        return (
            f"{self._spec_json} {self.dtype} {self.device} {self.requires_grad} "
            f"{self._packed.shape}"
        )

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], context: tuple[str, torch.dtype], size: Any, stride: Any
    ) -> "QuantizedTensor":
        return QuantizedTensor(inner["_packed"], *context)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], cls) and not isinstance(args[0], cls):
            if func is functional.linear:
                return linear(*args, **kwargs, activations="float")
            if func is functional.embedding and kwargs.get("max_norm") is None:
                return embedding(args[0], args[1])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # a view of a normal tensor must be normal too
                return cls.__torch_dispatch__(func, types, args, kwargs)
        handler = _HANDLERS.get(func)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is NotImplemented:
            return _run_dequantized(func, args, kwargs)
        return return_and_correct_aliasing(func, args, kwargs, result)


def _like(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _unpickle(
    state: Mapping[str, Tensor], dtype: torch.dtype, is_parameter: bool, requires_grad: bool
) -> Tensor:
    """Stored pickles name this function: keep its place and its arguments."""
    tensor = QuantizedTensor._from_parts(
        *from_state("weight", state), dtype, state["weight"].device
    )
    return _like(tensor, is_parameter, requires_grad)


torch.serialization.add_safe_globals([_unpickle])


def _alias(self: QuantizedTensor) -> QuantizedTensor:
    return QuantizedTensor(self._packed.detach(), self._spec_json, self.dtype)


def _to_copy(
    self: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    dtype, device = dtype or self.dtype, device or self.device
    if dtype not in FLOAT_DTYPES:
        return NotImplemented
    if device.type == self.device.type:
        return QuantizedTensor(self._packed.to(device, copy=True), self._spec_json, dtype)
    return QuantizedTensor._from_parts(self._spec, self._parts(), dtype, device)


def _empty_like(
    self: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> Any:
    """Stays quantized, for `Module.to_empty`."""
    dtype, device = dtype or self.dtype, device or self.device
    if dtype not in FLOAT_DTYPES:
        return NotImplemented
    size = backend_for(device).packed_bytes(self._spec)
    return QuantizedTensor(self._packed.new_zeros(size, device=device), self._spec_json, dtype)


def _copy_into(self: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(self, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        return NotImplemented
    if self._spec_json != source._spec_json:
        return NotImplemented
    moved = source if source.device == self.device else _to_copy(source, device=self.device)
    self._packed.copy_(moved._packed)
    return self


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy_into,
}


_UPDATES = (aten.add_.Tensor, aten.sub_.Tensor)


def _run_dequantized(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # In inference mode, operators such as `to` arrive whole; their parts have handlers.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in func.tags:
        raise InputError(f"{func} would reshape a quantized tensor in place. Dequantize it first.")
    if func is aten.slice.Tensor and args[1:2] in ((0,), (-2,)) and type(args[0]._packed) is Tensor:
        some = slice(*(*args[2:], None, None)[:3])  # as TRL's loss reads a head
        rows = args[0]._rows(some, args[0].dtype)
        return WeightView.of(rows, args[0], rows, some)
    copies: dict[int, Tensor] = {}
    if func in _UPDATES and isinstance(args[0], QuantizedTensor) and args[0].itemsize < 4:
        copies[id(args[0])] = args[0].dequantize(torch.float32)  # or a small one rounds away

    def copy_of(tensor: QuantizedTensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.dequantize()
        return copies[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(QuantizedTensor, copy_of, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func.is_view and type(plain_args[0]) is Tensor:  # and so not being traced
        return tree_map_only(
            Tensor, lambda view: WeightView.of(view, args[0], plain_args[0]), result
        )
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written = args[index] if index < len(args) else kwargs.get(argument.name)
            tree_map_only(QuantizedTensor, lambda each: each._refit(copy_of(each)), written)
            if isinstance(written, QuantizedTensor) and result is copy_of(written):
                result = written
    return result


def quantize_tensor(
    weight: Tensor,
    format: str = "any4",
    group_size: int | None = 32,
    *,
    offsets: bool = False,
    importance: Tensor | None = None,
) -> QuantizedTensor:
    """Quantizes a [rows, cols] matrix, in groups along each row.

    `group_size` is 32, 64, 128, or None for a whole row, which a trellis always has.
    `importance`, [cols], weights each column's squared error; the mean square of the column's
    inputs is a good choice.
    """
    return quantize_as(weight, Scheme(format, group_size, offsets), importance, "The weight")


def quantize_as(
    weight: Tensor, scheme: Scheme, importance: Tensor | None, name: str
) -> QuantizedTensor:
    """`name` stands for the weight in errors."""
    if not isinstance(weight, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(weight).__name__}.")
    if weight.dim() != 2 or weight.dtype not in FLOAT_DTYPES or weight.layout != torch.strided:
        raise InputError(
            f"{name} must be a dense float matrix of 16 bits or more, not {weight.dtype} with "
            f"shape {list(weight.shape)}. Reshape or convert it first."
        )
    spec = Spec(scheme.format, scheme.group_size, scheme.offsets, *weight.shape)
    if isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    check_values(weight, name)
    parts = spec.empty_parts("meta") if weight.is_meta else fit(spec, weight, importance)
    return QuantizedTensor._from_parts(spec, parts, weight.dtype, weight.device)


def linear(
    x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None, *, activations: str = "int8"
) -> Tensor:
    """`x @ weight.T + bias` from the packed weight, in x's dtype. Gradients reach x and the bias.

    With `activations="int8"`, x is rounded in groups of 32, or for a trellis once rotated, which
    is several times faster; "float" is exact. float64 inputs are always exact.
    """
    if not isinstance(weight, QuantizedTensor):
        raise InputError("The weight must come from anybit.quantize_tensor.")
    if activations not in ("int8", "float"):
        raise InputError(f"activations must be 'int8' or 'float', not {activations!r}.")
    rows, cols = weight._matrix_shape
    packed = weight._packed
    if x.dtype not in FLOAT_DTYPES or not x.dim() or x.shape[-1] != cols:
        raise InputError(
            f"The input must be floats of shape [..., {cols}], not {x.dtype} of {list(x.shape)}."
        )
    if bias is not None and bias.shape != (rows,):
        raise InputError(f"The bias must have shape [{rows}], not {list(bias.shape)}.")
    if not (x.is_cpu and packed.is_cpu) and x.device != packed.device:
        raise InputError(f"The input is on {x.device} and the weight on {weight.device}. Move one.")
    if not torch._C._is_any_autocast_enabled():
        return ops.linear(x, packed, weight._spec_json, bias, activations == "float")
    x, dtype = _autocast(x)
    bias = None if bias is None else bias.to(x.dtype)
    return ops.linear(x, packed, weight._spec_json, bias, activations == "float").to(dtype)


def linear_grouped(
    x: Tensor, weights: Sequence[QuantizedTensor], counts: list[int], activations: str
) -> Tensor:
    """x: [sum(counts), cols]. Each run of its rows meets its own weight."""
    x, dtype = _autocast(x)
    packed, specs = [each._packed for each in weights], (each._spec_json for each in weights)
    y: Tensor = ops.linear_grouped(x, packed, "\n".join(specs), counts, activations == "float")
    return y.to(dtype)


def _autocast(x: Tensor) -> tuple[Tensor, torch.dtype]:
    """The input for the kernel, and the result's dtype. The CPU's kernels take only fp32."""
    if x.is_meta or x.dtype is torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x, x.dtype
    dtype = torch.get_autocast_dtype(x.device.type)
    return x if x.is_cpu else x.to(dtype), dtype


def embedding(indices: Tensor, weight: QuantizedTensor) -> Tensor:
    if indices.dtype not in (torch.int64, torch.int32):
        raise InputError(f"An embedding's indices must be int64 or int32, not {indices.dtype}.")
    return ops.dequantize(indices, weight._packed, weight._spec_json, weight.dtype)  # type: ignore[no-any-return]
