"""The C++ search of one group's scale with error feedback. csrc/feedback.h has the contract."""

import torch
from torch import Tensor

from anybit.backends.cpu import _native
from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.kernels import _address
from anybit.backends.cpu.threads import thread_count
from anybit.errors import InputError

_LANES = 32
_MAX_COLS = 128


def search_group(
    values: Tensor,
    feedback: Tensor,
    importance: Tensor,
    bits: int,
    tables: Tensor | None,
    scales: Tensor,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, cols = values.shape
    if cols > _MAX_COLS or not 2 <= bits <= 8:
        raise InputError(f"The search takes at most {_MAX_COLS} columns, of 2 to 8 bits.")
    if spare := -scales.shape[1] % _LANES:  # a repeat of the first candidate never wins
        scales = torch.cat([scales, scales[:, :1].expand(-1, spare)], 1)
        if offsets is not None:
            offsets = torch.cat([offsets, offsets[:, :1].expand(-1, spare)], 1)
    candidates = scales.shape[1]
    sizes = rows * cols, cols * cols, cols, rows << bits, rows * candidates, rows * candidates
    inputs = [
        None if each is None else each.contiguous()
        for each in (values, feedback, importance, tables, scales, offsets)
    ]
    addresses = [
        0 if each is None else _address(each, torch.float32, size)
        for each, size in zip(inputs, sizes, strict=True)
    ]
    choices = values.new_empty(rows, dtype=torch.int64)
    codes = values.new_empty(rows, cols, dtype=torch.uint8)
    addresses += [choices.data_ptr(), codes.data_ptr()]
    _native.search_group(instruction_set(), rows, cols, bits, candidates, addresses, thread_count())
    return choices, codes
