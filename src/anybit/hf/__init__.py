"""Running through Transformers. Importing this package registers anybit's quantizer."""

from anybit.hf.quantizer import mark_quantized
from anybit.hf.tokenizer import own_tokenizer

__all__ = ["mark_quantized", "own_tokenizer"]
