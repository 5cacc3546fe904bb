"""Tests marked `gpu` run on a GPU, or on the CPU in the process that test_interpreter.py starts."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import anybit

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def cheap_calls(monkeypatch):
    """The interpreter patches all of `tl` again at each call within a kernel, which takes most of
    its time. The launch has already done so."""
    if INTERPRETED:
        from triton.runtime.interpreter import InterpretedFunction

        usual = InterpretedFunction.__call__

        def call(self, *args, **kwargs):
            if self.fn.__module__.startswith("anybit."):
                return self.rewrite()(*args, **kwargs)
            return usual(self, *args, **kwargs)

        monkeypatch.setattr(InterpretedFunction, "__call__", call)


@pytest.fixture
def device(use_backend):
    device = torch.device("cpu") if INTERPRETED else anybit.get_accelerator().device
    if not INTERPRETED and device.type not in ("cuda", "xpu"):
        pytest.skip("needs a GPU; test_interpreter.py runs it without one")
    use_backend("triton")
    return device


@pytest.fixture
def quick(device, monkeypatch):
    """The interpreter takes a tenth of a second for each program, so there it gets larger tiles."""
    from anybit.backends.triton import tilings
    from anybit.backends.triton.matmul import products

    def enlarged(tiling):
        return replace(
            tiling, rows=128, blocks=max(tiling.blocks, 8), tokens=max(tiling.tokens, 128)
        )

    def choose(key, device, candidates, run):
        default = candidates()[0]
        if key[0] == "few tokens":  # whose time goes by the registers of a thread
            return replace(default, rows=16, blocks=64, warps=16)
        if key[0] == "many tokens":
            return replace(default, rows=256, warps=16, tokens=128)
        return enlarged(default)

    if INTERPRETED:
        one_token = tilings.one_token
        monkeypatch.setattr(tilings, "one_token", lambda layout: [enlarged(one_token(layout)[0])])
        monkeypatch.setattr(products, "choose", choose)
    return device


@pytest.fixture
def hardware(device):
    if INTERPRETED:
        pytest.skip("too large for the interpreter")
    return device


class NoReadsOrWritesByTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "unique_consecutive", "lift_fresh")
        return func(*args, **kwargs or {})


@pytest.fixture
def recorder(monkeypatch):
    """The interpreter has no graphs. Like one, this stand-in repeats a step on the same inputs,
    into the same result, and refuses a step that waits for the host."""

    class Repeater:
        def record(self, step):
            result = None

            def replay():
                nonlocal result
                with monkeypatch.context() as patch, NoReadsOrWritesByTheHost():
                    patch.setattr(torch.Tensor, "tolist", None)
                    result = step() if result is None else result.copy_(step())
                return result

            return replay

    if INTERPRETED:
        monkeypatch.setattr("anybit.backends.triton.capture.recorder_for", lambda _: Repeater())
