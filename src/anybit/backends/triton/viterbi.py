"""Viterbi's search in one launch. anybit/formats/viterbi.py has the contract.

One warp takes a few rows, and holds their states in its registers. Tensors are [rows, states]. A
state is reached from `state >> 1` by its lower branch, and from 32 further on by its upper one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import launch
from anybit.errors import InputError
from anybit.formats.viterbi import MAX_COLS, MEMORY, OWN_MISSES, Feedback

_ROWS = 2  # for each program
_MOST_ROWS = 2**13  # for each launch: enough to fill a large GPU, in 128 MB of decisions
_COLS, _MEMORY, _OWN = map(tl.constexpr, (MAX_COLS, MEMORY, OWN_MISSES))
_STATES = tl.constexpr(2**MEMORY)


@triton.jit
def _nearest(levels, subsets, values, BITS: tl.constexpr):
    """The upper bits of the code, by bisection, and its level."""
    found = tl.zeros(values.shape, tl.int32)
    for bit in tl.static_range(BITS - 2, -1, -1):
        above = levels + subsets + 4 * (found + (1 << bit))
        found += tl.where(values >= (tl.load(above - 4) + tl.load(above)) * 0.5, 1 << bit, 0)
    return found, tl.load(levels + subsets + 4 * found)


@triton.jit
def _of_best(values, is_best):
    return tl.sum(tl.where(is_best, values, 0.0), 1, keep_dims=True)


@triton.jit(do_not_specialize=["count", "cols"])
def search(
    aims,
    levels,
    before,
    shares,
    importance,
    decisions,
    codes,
    count,
    cols,
    BITS: tl.constexpr,
    R: tl.constexpr,
):
    """decisions: [rows, cols, states], of each state's code, plus 128 for the upper branch."""
    own_rows = tl.program_id(0) * R + tl.arange(0, R)[:, None]
    rows, zeros = tl.minimum(own_rows, count - 1), tl.zeros([R, _STATES], tl.float32)
    states = tl.broadcast_to(tl.arange(0, _STATES)[None, :], R, _STATES)
    subsets = 2 * ((states ^ states >> 1) & 1) + ((states >> 2 ^ states >> 4) & 1)
    lower, upper = states >> 1, (states >> 1) + _STATES // 2
    start = tl.zeros([R, 1], tl.int32)
    for lag in tl.static_range(_MEMORY):
        start = 2 * start + (tl.load(before + rows * _MEMORY + lag) & 1).to(tl.int32)
    totals = tl.where(states == start, zeros, float("inf"))
    # Each survivor's latest misses, from the oldest, and the best one's before those.
    misses = ()  # type: tuple[tl.tensor, ...]
    settled = tl.zeros([R, _COLS], tl.float32)
    for _ in tl.static_range(_OWN):
        misses += (zeros,)
    places = tl.arange(0, _COLS)[None, :]
    for col in range(cols):
        aim = tl.load(aims + rows * cols + col) + zeros
        lower_aim, upper_aim, weight = aim, aim, 1.0
        if shares is not None:
            line, weight = shares + col * cols, tl.load(importance + col)
            aim += tl.sum(settled * tl.load(line + places, places < col, 0.0), 1, keep_dims=True)
            for n in tl.static_range(_OWN):
                aim += misses[n] * tl.load(line + (col - _OWN + n), col - _OWN + n >= 0, 0.0)
            is_best = states == tl.argmin(totals, 1, keep_dims=True)
            settled = tl.where(places == col - _OWN, _of_best(misses[0], is_best), settled)
            lower_aim, upper_aim = tl.gather(aim, lower, 1), tl.gather(aim, upper, 1)
            aim = _of_best(aim, is_best) + zeros
        lower_code, lower_level = _nearest(levels, subsets, aim, BITS)
        upper_code, upper_level = _nearest(levels, subsets ^ 2, aim, BITS)
        lower_miss, upper_miss = lower_aim - lower_level, upper_aim - upper_level
        lower_total = tl.gather(totals, lower, 1) + lower_miss * lower_miss * weight
        upper_total = tl.gather(totals, upper, 1) + upper_miss * upper_miss * weight
        is_upper = upper_total < lower_total
        totals = tl.where(is_upper, upper_total, lower_total)
        decision = tl.where(is_upper, 2 * upper_code + 128, 2 * lower_code) + (states & 1)
        tl.store(decisions + (own_rows * cols + col) * _STATES + states, decision)
        if shares is not None:
            origins = tl.where(is_upper, upper, lower)
            kept = ()  # type: tuple[tl.tensor, ...]
            for n in tl.static_range(1, _OWN):
                kept += (tl.gather(misses[n], origins, 1),)
            kept += (tl.where(is_upper, upper_miss, lower_miss),)
            misses = kept
    tl.debug_barrier()  # other threads wrote the decisions
    state = tl.argmin(totals, 1, keep_dims=True)
    for step in range(cols):
        at = own_rows * cols + (cols - 1 - step)
        chosen = tl.load(decisions + at * _STATES + state).to(tl.int32)
        tl.store(codes + at, chosen & 127, own_rows < count)
        state = (state >> 1) + (chosen >> 7) * (_STATES // 2)


def search_path(
    aims: Tensor, levels: Tensor, before: Tensor, feedback: Feedback | None = None
) -> Tensor:
    (rows, cols), bits = aims.shape, len(levels).bit_length() - 2
    if cols > MAX_COLS or not 2 <= bits <= 6:
        raise InputError(f"The search takes at most {MAX_COLS} columns, of 2 to 6 bits.")

    def checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, aims.device):
            raise InputError(
                f"The search needs {list(shape)} of {dtype} on {aims.device}, not "
                f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}."
            )
        return tensor.contiguous()

    aims, levels = checked(aims, rows, cols), checked(levels, 2 << bits)
    before = checked(before, rows, MEMORY, dtype=torch.uint8)
    shares = checked(feedback.shares, cols, cols) if feedback else None
    importance = checked(feedback.importance, cols) if feedback else None
    codes = before.new_empty(rows, cols)
    decisions = before.new_empty(min(rows, _MOST_ROWS) + _ROWS, cols, 2**MEMORY)
    for first in range(0, rows, _MOST_ROWS):
        count = min(rows - first, _MOST_ROWS)
        given = aims[first:], levels, before[first:], shares, importance
        arguments = *given, decisions, codes[first:], count, cols, bits, _ROWS
        launch.launch(search, (-(-count // _ROWS),), *arguments, num_warps=1, num_stages=1)
    return codes
