"""Quantized layers. They subclass torch's, so that PEFT and others recognise them."""

from anybit.nn.experts import Experts
from anybit.nn.layers import Embedding, Linear

__all__ = ["Embedding", "Experts", "Linear"]
