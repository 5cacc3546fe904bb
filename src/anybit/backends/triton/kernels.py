"""The backend's functions: each chooses a kernel and its tiling, and launches it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import launch, one_token, tiles, tilings, tuning
from anybit.backends.triton.layout import Layout, layout_of
from anybit.backends.triton.layout import pack as pack
from anybit.backends.triton.layout import packed_bytes as packed_bytes
from anybit.backends.triton.layout import unpack as unpack
from anybit.backends.triton.tuning import Tiling, choose
from anybit.errors import InputError
from anybit.formats.spec import Spec

_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = 80
# What fp32 inputs are rounded to for the matrix cores. The interpreter computes bf16 wrongly.
_ROUNDED = torch.float16 if launch.INTERPRETED else torch.bfloat16


@triton.jit
def _count(out):
    tl.store(out + tl.arange(0, 4), tl.arange(0, 4))


def check_device(device_type: str) -> None:
    """Runs a kernel, since Triton may import and yet lack a driver or a C compiler."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise InputError(f"Triton {triton.__version__} is too old: it must be 3.6 or newer")
    tuning.is_allowed()  # a mistaken variable should not wait for the first large product
    if not launch.INTERPRETED:
        target = triton.runtime.driver.active.get_current_target()
        if target.backend == "cuda" and target.arch < _OLDEST_NVIDIA:
            raise InputError(f"its kernels need sm_80 or newer, and this GPU is sm_{target.arch}")
    out = torch.zeros(4, dtype=torch.int32, device=device_type)
    launch.launch(_count, (1,), out)
    if out.tolist() != [0, 1, 2, 3]:
        raise InputError("a trial kernel gave a wrong result")


def _layout(spec: Spec, packed: Tensor, *others: Tensor | None) -> Layout:
    """Kernels take bare addresses, so the bytes must be those of this matrix."""
    layout = layout_of(spec, launch.vendor())
    if packed.shape != (layout.at_unit + 4,) or packed.dtype is not torch.uint8:
        raise InputError(
            f"The GPU kernels need {packed_bytes(spec)} bytes for {spec.json}, not "
            f"{list(packed.shape)} of {packed.dtype}."
        )
    for each in others:
        if each is not None and each.device != packed.device:
            raise InputError(f"A tensor is on {each.device} and the weight on {packed.device}.")
    return layout


def dequantize(spec: Spec, packed: Tensor, rows: Tensor) -> Tensor:
    layout, count = _layout(spec, packed, rows), len(rows)
    out = packed.new_empty(count, spec.cols, dtype=torch.float32)
    if count:
        grid = (-(-count // 8) * -(-spec.blocks // 16),)
        arguments = rows.contiguous(), packed, out, count, layout
        launch.launch(tiles.look_up_rows, grid, *arguments, R=8, B=16, enable_fp_fusion=False)
    return out


def linear(spec: Spec, packed: Tensor, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    layout = _layout(spec, packed, x, bias)
    if x.shape[-1] != spec.cols or (bias is not None and bias.shape != (spec.rows,)):
        raise InputError(f"The GPU kernels need an input and a bias that fit {spec.json}.")
    y, count = x.new_empty(*x.shape[:-1], spec.rows), x.numel() // spec.cols
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    if count == 1:
        _one_token(layout, packed, x, bias, y)
    elif count:
        rounds = x.dtype is torch.float32 and not exact
        _many_tokens(layout, packed, x.to(_ROUNDED) if rounds else x, bias, y, count)
    return y


def _one_token(layout: Layout, packed: Tensor, x: Tensor, bias: Tensor | None, y: Tensor) -> None:
    def run(t: Tiling) -> None:
        grid, arguments = (-(-layout.rows // t.rows),), (x, packed, bias, y, layout)
        launch.launch(one_token.one_token, grid, *arguments, t.rows, t.blocks, num_warps=t.warps)

    run(choose(("one token", layout, x.dtype), x.device, lambda: tilings.one_token(layout), run))


def _many_tokens(
    layout: Layout, packed: Tensor, x: Tensor, bias: Tensor | None, y: Tensor, count: int
) -> None:
    def run(t: Tiling) -> None:
        whole = t.splits == 1
        out = y if whole else y.new_empty(t.splits, count, layout.rows, dtype=torch.float32)
        launch.launch(
            tiles.product,
            (-(-layout.rows // t.rows) * -(-count // t.tokens), t.splits),
            *(x, packed, bias if whole else None, out, count, layout, _precision(x)),
            *(t.rows, t.blocks, t.tokens, t.splits),
            num_warps=t.warps,
            num_stages=t.stages,
        )
        if not whole:
            grid = (-(-layout.rows // 512), count)
            launch.launch(tiles.add_splits, grid, out, bias, y, count, layout.rows, t.splits, 512)

    size, wide = min(max(16, launch.power_of_two(count)), 256), x.dtype is torch.float32
    options = tilings.small_batch if count <= tilings.SMALL_BATCH else tilings.many_tokens
    key = "product", layout, x.dtype, size
    run(choose(key, x.device, lambda: options(layout, size, wide), run))


def linear_transposed(spec: Spec, packed: Tensor, y: Tensor, exact: bool) -> Tensor:
    if y.dtype is torch.float32 and not exact and not launch.INTERPRETED:
        return linear_transposed(spec, packed, y.to(_ROUNDED), exact).float()
    layout, count = _layout(spec, packed, y), len(y)
    x, y = y.new_empty(count, spec.cols), y.contiguous()

    def run(t: Tiling) -> None:
        launch.launch(
            tiles.transposed_product,
            (-(-layout.blocks // t.blocks) * -(-count // t.tokens),),
            *(y, packed, x, count, layout, _precision(y), t.rows, t.blocks, t.tokens),
            num_warps=t.warps,
            num_stages=t.stages,
        )

    if count:
        key, wide = ("transposed", layout, y.dtype), y.dtype is torch.float32
        run(choose(key, y.device, lambda: tilings.transposed(layout, wide), run))
    return x


def _precision(operand: Tensor) -> str:
    """NVIDIA's matrix cores have no fp32, but three products in tf32 are as good."""
    return "tf32x3" if operand.dtype is torch.float32 and launch.vendor() == "cuda" else "ieee"
