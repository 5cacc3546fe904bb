# The part of _native that deals with recurrent operations.
from anybit.backends.cpu._native import Operation, StateSlots, Value

MAX_TAPS: int
STRIP_COLUMNS: int

def convolution(
    slots: StateSlots, weight: int, bias: int, taps: int, silu: bool, x: Value, out: Value, /
) -> Operation: ...
def delta_rule(
    slots: StateSlots,
    key_dim: int,
    q: Value,
    k: Value,
    v: Value,
    log_decay: Value,
    beta: Value,
    out: Value,
    /,
) -> Operation: ...
def mamba2(
    slots: StateSlots,
    state_size: int,
    a: int,
    d: int,
    c: Value,
    b: Value,
    x: Value,
    dt: Value,
    out: Value,
    /,
) -> Operation: ...
