"""Running through Transformers. Importing this package registers anybit's quantizer."""

from anybit.integrations.transformers.quantizer import mark_quantized, module_writer
from anybit.integrations.transformers.tokenizer import own_tokenizer

__all__ = ["mark_quantized", "module_writer", "own_tokenizer"]
