import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from anybit.backends.triton.matmul import dense


class Conversions(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.float, torch.Tensor.to)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_a_half_matrix_is_multiplied_as_it_is_on_a_gpu(device):
    with FakeTensorMode():
        x, head = (torch.empty(n, 64, dtype=torch.bfloat16, device=device) for n in (1, 512))
        with Conversions() as conversions:
            logits = dense.product(x, head.T)
    dense._sums_in_float32.cache_clear()
    assert logits.dtype is torch.float32 and conversions.count == 0


def test_sums_may_exceed_half_precision():
    a = torch.full((1, 4), 300.0, dtype=torch.float16)
    assert dense.product(a, a.T).item() == 360_000
