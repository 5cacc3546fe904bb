"""Running through Transformers. Importing this package registers anybit's quantizer."""

from anybit.integrations.transformers.quantizer import mark_quantized
from anybit.integrations.transformers.tokenizer import own_tokenizer

__all__ = ["mark_quantized", "own_tokenizer"]
