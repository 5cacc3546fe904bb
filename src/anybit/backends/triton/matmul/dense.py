"""Products of float matrices, by the vendor's own library."""

from functools import cache

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in fp32, since the sums may be beyond half precision. Both have one dtype."""
    if a.itemsize == 2 and _sums_in_float32(a.device):
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


@cache
def _sums_in_float32(device: torch.device) -> bool:
    """Whether torch multiplies halves into fp32 there. The CPU and older XPU builds do not."""
    tile = torch.zeros(8, 8, dtype=torch.float16, device=device)
    try:
        torch.mm(tile, tile, out_dtype=torch.float32)
    except NotImplementedError:
        return False
    return True
