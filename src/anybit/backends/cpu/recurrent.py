"""The native program's recurrent operations."""

from collections.abc import Callable

import torch
from torch import Tensor

from anybit.backends.cpu import _native
from anybit.backends.cpu.attention import Caches
from anybit.backends.cpu.kernels import _address
from anybit.ir.nodes import Op
from anybit.ir.recurrent import Convolution, DeltaRule, Mamba2

_Values = list[_native.Value]


def _floats(constant: Tensor) -> int:
    return _address(constant, torch.float32, constant.numel())


def _convolution(
    op: Convolution, caches: Caches, inputs: _Values, outputs: _Values
) -> _native.Operation:
    settings = _floats(op.weight), _floats(op.bias), len(op.weight), op.silu
    return _native.convolution(caches.slots(op.state), *settings, inputs[0], outputs[0])


def _delta_rule(
    op: DeltaRule, caches: Caches, inputs: _Values, outputs: _Values
) -> _native.Operation:
    q, k, v, log_decay, beta = inputs
    slots = caches.slots(op.state)
    return _native.delta_rule(slots, op.key_dim, q, k, v, log_decay, beta, outputs[0])


def _mamba2(op: Mamba2, caches: Caches, inputs: _Values, outputs: _Values) -> _native.Operation:
    c, b, x, dt = inputs
    settings = op.key_dim, _floats(op.a), _floats(op.d)
    return _native.mamba2(caches.slots(op.state), *settings, c, b, x, dt, outputs[0])


OPERATIONS: dict[type[Op], Callable[..., _native.Operation]] = {
    Convolution: _convolution,
    DeltaRule: _delta_rule,
    Mamba2: _mamba2,
}
