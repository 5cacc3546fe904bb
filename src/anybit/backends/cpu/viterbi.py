"""Viterbi's search in C++. anybit/formats/viterbi.py has the contract."""

import torch
from torch import Tensor

from anybit.backends.cpu import _native
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.kernels import _address
from anybit.backends.cpu.threads import thread_count
from anybit.errors import InputError
from anybit.formats.viterbi import MAX_COLS, MEMORY, Feedback


def search_path(
    aims: Tensor, levels: Tensor, before: Tensor, feedback: Feedback | None = None
) -> Tensor:
    (rows, cols), bits = aims.shape, len(levels).bit_length() - 2
    if cols > MAX_COLS or not 2 <= bits <= 6:
        raise InputError(f"The search takes at most {MAX_COLS} columns, of 2 to 6 bits.")
    aims, before, codes = aims.contiguous(), before.contiguous(), before.new_empty(rows, cols)
    addresses = [
        _address(levels, torch.float32, 2 << bits),
        _address(aims, torch.float32, rows * cols),
        _address(before, torch.uint8, rows * MEMORY),
        _address(feedback.shares, torch.float32, cols * cols) if feedback else 0,
        _address(feedback.importance, torch.float32, cols) if feedback else 0,
        codes.data_ptr(),
    ]
    _native.search_path(instruction_set(), rows, cols, bits, addresses, thread_count())
    return codes
