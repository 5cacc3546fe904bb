"""One quantized matrix: fitting it, holding it, and multiplying by it."""

from anybit.tensor.quantized import QuantizedTensor, embedding, linear, quantize_tensor

__all__ = ["QuantizedTensor", "embedding", "linear", "quantize_tensor"]
