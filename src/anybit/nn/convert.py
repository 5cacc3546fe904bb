"""Turns a float layer into a quantized one in place, so that its hooks and references survive."""

from typing import Any

from torch import Tensor, nn

from anybit.nn.layers import Embedding, Linear
from anybit.tensor import QuantizedTensor

_mixed: dict[tuple[type, type], type] = {}


def _is_from_transformers(module: nn.Module, name: str) -> bool:
    kind = type(module)
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as [in, out]."""
    return _is_from_transformers(module, "Conv1D")


def is_convertible(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or weight.dim() != 2 or not weight.numel():
        return False
    if isinstance(module, nn.Embedding):
        return module.max_norm is None  # or each lookup would rewrite the weight
    return isinstance(module, nn.Linear) or is_transposed(module)


def convert(module: nn.Module, weight: nn.Parameter, activations: str) -> None:
    """weight: [out, in], quantized."""
    original: type = type(module)
    if isinstance(module, nn.Embedding):
        module.__class__ = _quantized_class(original)
    else:
        # These two compute a plain product, but not through `functional.linear`.
        plain = is_transposed(module) or _is_from_transformers(module, "FalconLinear")
        if is_transposed(module):
            vars(module)["_transposed_class"] = original
        module.__class__ = Linear if plain else _quantized_class(original)
        rows, cols = weight.shape
        vars(module).update(out_features=rows, in_features=cols, activations=activations)
    module.weight = weight


def to_float(model: nn.Module) -> None:
    """Gives each quantized layer a float weight. Those that shared one still do."""
    floats: dict[int, tuple[nn.Parameter, Tensor]] = {}
    for layer in model.modules():
        if isinstance(weight := layer._parameters.get("weight"), QuantizedTensor):
            if transposed := vars(layer).pop("_transposed_class", None):
                layer.__class__ = transposed
            if id(weight) not in floats:
                values = weight.dequantize().T.contiguous() if transposed else weight.dequantize()
                floats[id(weight)] = nn.Parameter(values, weight.requires_grad), weight
            layer.weight = floats[id(weight)][0]


def set_weight(layer: nn.Module, weight: Tensor) -> None:
    """Gives the layer a frozen weight of its own. Any that shared the old one keep that."""
    layer.weight = nn.Parameter(weight, requires_grad=False)


def convert_tied_heads(model: nn.Module) -> None:
    """Resizing the vocabulary makes a plain head, and ties it to the quantized embedding."""
    modes = (each.activations for each in model.modules() if isinstance(each, Linear))
    activations = next(modes, "int8")
    for layer in model.modules():
        if type(layer) is nn.Linear and isinstance(layer.weight, QuantizedTensor):
            convert(layer, layer.get_parameter("weight"), activations)


def has_quantized_layers(model: nn.Module) -> bool:
    return any(isinstance(each, Linear | Embedding) for each in model.modules())


def _quantized_class(original: type) -> type:
    """A subclass keeps its own forward (Gemma scales its embeddings), and ours is its `super()`."""
    if issubclass(original, Linear | Embedding):
        return original
    ours: type = Embedding if issubclass(original, nn.Embedding) else Linear
    return ours if original in (nn.Linear, nn.Embedding) else mixed_class(original, ours)


def mixed_class(first: type, second: type) -> type:
    """A subclass of both, whose instances can be pickled."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _unpickle, (first, second), self.__getstate__()

    if (first, second) not in _mixed:
        _mixed[first, second] = type(first.__name__, (first, second), {"__reduce_ex__": reduce})
    return _mixed[first, second]


def _unpickle(first: type, second: type) -> Any:
    """Stored pickles name this function: keep its place and its arguments."""
    return object.__new__(mixed_class(first, second))
