"""Operations that carry a state from each token of a sequence to the next.

For each chunk, one starts from the state in its source slot, or from zeros. It takes the tokens in
order, and writes the state to a slot after each that has a save. Each program lays a state out as
it likes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from anybit.ir.attention import AttentionNodes, State
from anybit.ir.nodes import Op, require
from anybit.ir.values import Value

# The C++ engine is compiled with the same numbers.
MAX_TAPS = 64
STRIP_COLUMNS = 32
NORM_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """x -> each channel's weighted sum over the latest tokens. The state is the earlier ones."""

    state: State
    weight: Tensor  # [taps, channels], with the present token's last
    bias: Tensor
    silu: bool


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """q, k, v and gates -> y. Each head's state S is a [key_dim, value_dim] matrix.

    Neighbouring heads may share their queries and keys.
    """

    state: State
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, eq=False)
class DeltaRule(Scan):
    """The gates are log_decay and beta. q and k are scaled to length 1, and then

    S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  y = q @ S / sqrt(key_dim)
    """


@dataclass(frozen=True, eq=False)
class Mamba2(Scan):
    """q, k and v are the paper's C, B and x, and the gate is dt.

    S *= exp(dt * a);  S += outer(k, dt * v);  y = q @ S + d * v
    """

    a: Tensor  # [heads]
    d: Tensor


@dataclass
class RecurrentNodes(AttentionNodes):
    """Each method's `name` names its state."""

    def convolution(
        self, name: str, x: Value, weight: Tensor, bias: Tensor | None, silu: bool
    ) -> Value:
        """Causal and depthwise. `weight` is [channels, taps], as in Conv1d."""
        channels, taps = weight.shape
        bias = torch.zeros(channels, dtype=torch.float32, device="cpu") if bias is None else bias
        require(
            x.width == channels == len(bias) and 0 < taps <= MAX_TAPS and not x.per_output,
            "a convolution",
        )
        state = self.state(name, max(1, taps - 1) * channels)
        op = Convolution(state, weight.T.contiguous(), bias.contiguous(), silu)
        return self._one(op, (x,), channels)

    def delta_rule(
        self, name: str, q: Value, k: Value, v: Value, log_decay: Value, beta: Value, key_dim: int
    ) -> Value:
        """The gates have a column for each head of `v`."""
        inputs = q, k, v, log_decay, beta
        return self._one(DeltaRule(*self._scan(name, key_dim, *inputs)), inputs, v.width)

    def mamba2(
        self,
        name: str,
        x: Value,
        dt: Value,
        b: Value,
        c: Value,
        a: Tensor,
        d: Tensor,
        state_size: int,
    ) -> Value:
        """`dt` has a column for each head, and has been through its bias and softplus."""
        require(a.shape == d.shape == (dt.width,), "a recurrent layer")
        inputs = c, b, x, dt
        op = Mamba2(*self._scan(name, state_size, *inputs), a.contiguous(), d.contiguous())
        return self._one(op, inputs, x.width)

    def _scan(
        self, name: str, key_dim: int, q: Value, k: Value, v: Value, *gates: Value
    ) -> tuple[State, int, int, int, int]:
        heads = gates[0].width
        require(
            0 < key_dim <= k.width == q.width
            and k.width % key_dim == heads % (k.width // key_dim) == v.width % heads == 0
            and all(each.width == heads for each in gates)
            and not any(each.per_output for each in (q, k, v, *gates)),
            "a recurrent layer",
        )
        value_dim = v.width // heads
        # The C++ kernels keep whole strips of columns, each with one more row.
        size = heads * (key_dim + 1) * -(-value_dim // STRIP_COLUMNS) * STRIP_COLUMNS
        return self.state(name, size), heads, k.width // key_dim, key_dim, value_dim
