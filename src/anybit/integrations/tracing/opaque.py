"""The calls that a trace does not look into: attention, experts and recurrences.

They are the only places where tokens may meet.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils

from anybit.integrations.tracing.dataflow import TOKENS, Cells, Level, UntraceableError
from anybit.integrations.tracing.recorder import Recorder, recording
from anybit.ir.step import MAX_HEAD_DIM

ATTENTION = "anybit_trace"
_FAR = 2**16
# What models hand to every kind of attention, and the eager kind ignores.
_IGNORED = {"dropout", "sliding_window", "position_ids", "use_cache", "is_causal", "logits_to_keep"}


def register() -> None:
    transformers.AttentionInterface.register(ATTENTION, _attention)
    transformers.AttentionMaskInterface.register(ATTENTION, _mask)


def replace_functions(model: Any) -> None:
    """Those that Transformers has no interface for. Outside a recording they run as before."""
    for file in {masking_utils, *(sys.modules[type(each).__module__] for each in model.modules())}:
        for name, traced in _FUNCTIONS.items():
            if (old := getattr(file, name, None)) and not hasattr(old, "is_traceable"):
                setattr(file, name, _traceable(old, traced))


def experts(module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    recorder = _recorder()
    flow, (count, *sides) = recorder.flow, module.down_proj.shape
    inner = sides[0 if module.is_transposed else 1]
    if module.has_post_expert_norm:
        raise UntraceableError("has a norm after each expert")
    arguments = [flow.source("argument", inner, Level.TOKENS, index=0)]
    if module.has_gate:
        arguments.append(flow.source("argument", inner, Level.TOKENS, index=1))
    fused = np.stack(arguments, 1 if module.is_concatenated else 2)
    products = recorder.result((TOKENS, fused.size // TOKENS), lambda: fused)
    activated = (module._apply_gate if module.has_gate else module.act_fn)(products)

    def cells() -> Cells:
        layout = {
            "count": count,
            "inner": inner,
            "is_gated": module.has_gate,
            "has_bias": module.has_bias,
            "is_transposed": module.is_transposed,
            "is_concatenated": module.is_concatenated,
        }
        return flow.opaque(
            "experts",
            x.shape[-1],
            *map(recorder.cells, (x, choices, shares)),
            layer=recorder.modules[-1],
            layout=layout,
            activation=flow.row(recorder.cells(activated)),
        )

    return recorder.result(x.shape, cells)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    recorder = _recorder()

    def cells() -> Cells:
        with recorder.paused():
            window = _window(mask_function, local_size, recorder.context)
        return recorder.flow.source("mask", TOKENS, Level.POSITION, window=window)

    return recorder.result((1, 1, TOKENS, TOKENS), cells)


def _window(sees: Callable[..., Tensor], size: int | None, context: int) -> tuple[int | None, bool]:
    """Its size, and whether it is a chunk. The mask is asked far past the few tokens that run."""
    size = size or _FAR
    last = min(context - 1, 2 * size + _FAR)
    edges = 0, 1, 2, size - 1, size, size + 1, 2 * size - 1, 2 * size + 2, last
    queries = torch.tensor([min(each, last) for each in edges])[:, None]
    keys, zero = torch.arange(last + 1)[None], torch.zeros((), dtype=torch.int64)
    seen, earlier = sees(zero, zero, queries, keys), keys <= queries
    if seen.equal(earlier):
        return None, False
    if seen.equal(earlier & (queries - keys < size)):
        return size, False
    if seen.equal(earlier & (queries // size == keys // size)):
        return size, True
    raise UntraceableError("has a mask that is not causal")


def _blocks(block_sequence_ids: Tensor) -> Callable[..., Tensor]:
    """Tokens in one block, such as an image's, see each other. Text is in none."""
    if (block_sequence_ids >= 0).any():
        raise UntraceableError("has a mask that is not causal")
    return lambda batch, head, query, key: key < 0


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    recorder = _recorder()
    flow, (_, heads, _, head_dim) = recorder.flow, query.shape

    def cells() -> Cells:
        for name, each in others.items():
            if (
                name not in _IGNORED
                and not name.startswith(("output_", "return_"))
                and each is not None
            ):
                raise UntraceableError(f"gives its attention {name}, which the engine lacks")
        columns = None if attention_mask is None else flow.row(recorder.cells(attention_mask))
        mask = None if columns is None else flow.only(columns)
        if columns is None or mask is None or mask.op != "mask" or not mask.is_whole(columns):
            raise UntraceableError("makes its own attention mask")
        if max(head_dim, value.shape[-1]) > MAX_HEAD_DIM:
            raise UntraceableError(f"has heads that are wider than {MAX_HEAD_DIM}")
        window, is_chunked = mask.settings["window"]
        return flow.opaque(
            "attention",
            heads * value.shape[-1],
            *(recorder.cells(each).swapaxes(1, 2) for each in (query, key, value)),
            head_dim=head_dim,
            scale=float(head_dim**-0.5 if scaling is None else scaling),
            window=window,
            chunked=is_chunked,
            softcap=softcap,
            sinks=None if s_aux is None else flow.constant(recorder.cells(s_aux)),
        )

    return recorder.result((1, query.shape[2], heads, value.shape[-1]), cells), None


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **others: Any
) -> tuple[Tensor, None]:
    recorder = _recorder()

    def cells() -> Cells:
        if not others.get("use_qk_l2norm_in_kernel") or others.get("initial_state") is not None:
            raise UntraceableError("has a variant of the delta rule that the engine lacks")
        q, k, *rest = map(recorder.cells, (query, key, value, g, beta))
        return recorder.flow.opaque(
            "delta_rule", value[0, 0].numel(), *_unrepeated(q, k), *rest, key_dim=key.shape[-1]
        )

    return recorder.result(value.shape, cells), None


def _unrepeated(q: Cells, k: Cells) -> tuple[Cells, Cells]:
    """Some models repeat the heads of their keys, which the kernel does for nothing."""
    times = int((k[0, 0, :, 0] == k[0, 0, 0, 0]).sum())
    few = q[:, :, ::times], k[:, :, ::times]
    pairs = zip(few, (q, k), strict=True)
    return few if all(np.array_equal(a.repeat(times, 2), b) for a, b in pairs) else (q, k)


def _mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **others: Any,
) -> Tensor:
    recorder = _recorder()
    dt = dt if dt_bias is None else dt + dt_bias
    dt = functional.softplus(dt) if dt_softplus else dt
    dt = dt.clamp(*map(float, dt_limit))

    def cells() -> Cells:
        if others.get("D") is None or any(
            others.get(each) is not None for each in ("z", "initial_states")
        ):
            raise UntraceableError("has a variant of Mamba-2 that the engine lacks")
        flow = recorder.flow
        return flow.opaque(
            "mamba2",
            x[0, 0].numel(),
            *map(recorder.cells, (x, dt, b, c)),
            a=flow.constant(recorder.cells(a)),
            d=flow.constant(recorder.cells(others["D"])),
            state_size=b.shape[-1],
        )

    return recorder.result(x.shape, cells)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "blockwise_overlay": _blocks,
}


def _traceable(original: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (traced if recording.get() else original)(*args, **kwargs)

    vars(either)["is_traceable"] = True
    return either


def _recorder() -> Recorder:
    recorder = recording.get()
    assert recorder is not None
    return recorder
