"""Measuring speed and accuracy. The names in `__all__` are for users' own scripts."""

from anybit.measure.closeness import assert_close
from anybit.measure.cost import Timing, model_size, peak_memory, time_call
from anybit.measure.structure import DecoderBlock, decoder_blocks

__all__ = [
    "DecoderBlock",
    "Timing",
    "assert_close",
    "decoder_blocks",
    "model_size",
    "peak_memory",
    "time_call",
]
