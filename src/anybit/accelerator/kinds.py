"""The kinds of device, in order of preference."""

from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Kind:
    name: str
    device_type: str  # also the name of its module in torch
    distributed_backend: str
    build: str | None = None  # the field of torch.version that a build for it sets
    package: str | None = None  # the import that adds it to torch
    # Each mask is a list of variables, of which the runtime reads the first that is set.
    masks: tuple[tuple[str, ...], ...] = ()


_ROCM_MASKS = (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"))

KINDS = MappingProxyType(
    {
        each.name: each
        for each in (
            Kind("cuda", "cuda", "nccl", build="cuda", masks=(("CUDA_VISIBLE_DEVICES",),)),
            Kind("rocm", "cuda", "nccl", build="hip", masks=_ROCM_MASKS),  # RCCL, to torch
            Kind("xpu", "xpu", "xccl", build="xpu"),
            Kind("mps", "mps", "gloo"),
            Kind("npu", "npu", "hccl", package="torch_npu"),
            Kind("hpu", "hpu", "hccl", package="habana_frameworks.torch"),
            Kind("mlu", "mlu", "cncl", package="torch_mlu"),
            Kind("cpu", "cpu", "gloo"),
        )
    }
)
