"""Views of a quantized tensor, such as `weight[3]` or `weight.T`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")
)


class WeightView(Tensor):
    """A view of a dequantized copy. Writing to it, as in `weight[0].zero_()`, refits its owner."""

    _owner: Tensor
    _copy: Tensor
    _rows: slice  # of the owner, that the copy holds

    @classmethod
    def of(
        cls, view: Tensor, owner: Tensor, copy: Tensor, rows: slice = slice(None)
    ) -> "WeightView":
        wrapped = view.as_subclass(cls)
        wrapped._owner, wrapped._copy, wrapped._rows = owner, copy, rows
        return wrapped

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        written = kwargs.get("out")
        name = getattr(func, "__name__", "")
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            written = args[0] if args else kwargs.get("tensor")
        with torch._C.DisableTorchFunctionSubclass():
            if not isinstance(written, cls):
                result = func(*args, **kwargs)
                return cls._keep_owner(result, tree_leaves((args, kwargs)))
            whole = written._owner.dequantize()  # another view may have written since
            written._copy.copy_(whole[written._rows])
            result = func(*args, **kwargs)
            whole[written._rows] = written._copy
            written._owner.copy_(whole)
            return result

    @classmethod
    def _keep_owner(cls, result: Any, inputs: list[Any]) -> Any:
        """A view of a view writes through too. Anything else is a plain tensor."""
        source = next((each for each in inputs if isinstance(each, cls)), None)
        if source is None:
            return result

        def adopt(output: Tensor) -> Tensor:
            shares = type(output) is Tensor and torch._C._is_alias_of(output, source)  # type: ignore[attr-defined]
            return cls.of(output, source._owner, source._copy, source._rows) if shares else output

        return tree_map_only(Tensor, adopt, result)

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)
