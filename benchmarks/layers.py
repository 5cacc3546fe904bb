"""any4 on SmolLM2-1.7B's layer shapes, beside fp32, PyTorch's int4 and bitsandbytes' NF4.

Needs the `test` extra. Run it with nothing else running.
"""

import copy
from functools import partial

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor

from anybit.backends.cpu.threads import limit_torch_threads
from anybit.cli.reports import layer_speeds
from anybit.formats import Scheme
from anybit.measure.layers import Contestant, bench_layers, float32_peer

GROUP = 32


def torch_int4(dtype: torch.dtype, weight: Tensor) -> Contestant:
    groups = weight.view(len(weight), -1, GROUP)
    scales = groups.abs().amax(-1) / 7
    codes = (groups / scales[..., None]).round().add(8).int().view_as(weight)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    factors = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).to(dtype)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return Contestant(
        lambda: partial(
            multiply, mat2=packed.clone(), qGroupSize=GROUP, qScaleAndZeros=factors.clone()
        ),
        packed.nbytes + factors.nbytes,
        dtype,
    )


def bitsandbytes_nf4(dtype: torch.dtype, weight: Tensor) -> Contestant:
    rows, cols = weight.shape
    layer = Linear4bit(cols, rows, bias=False, compute_dtype=dtype, quant_type="nf4", device="meta")
    layer.weight = Params4bit(
        weight.to(dtype), quant_type="nf4", compress_statistics=False, module=layer
    )
    layer = layer.to("cpu").eval()
    size = layer.weight.nbytes + layer.weight.quant_state.absmax.nbytes
    return Contestant(lambda: copy.deepcopy(layer), size, dtype)


def main() -> None:
    limit_torch_threads()
    scheme = Scheme("any4", GROUP, offsets=False)
    # Each peer runs in both dtypes, since which is faster depends on the CPU.
    peers = {
        f"{name} {label}": partial(peer, dtype)
        for name, peer in (("int4", torch_int4), ("NF4", bitsandbytes_nf4))
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
    }
    print(layer_speeds(bench_layers(scheme, token_counts=[1], rounds=31, peers=peers)))
    print(
        layer_speeds(
            bench_layers(scheme, token_counts=[1, 8, 512], rounds=31, peers={"fp32": float32_peer})
        )
    )


if __name__ == "__main__":
    main()
