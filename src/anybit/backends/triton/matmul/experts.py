"""A few tokens through their experts, with no word to the host about which were chosen."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from anybit.backends.triton import launch, tilings
from anybit.backends.triton.layout import layout_of
from anybit.backends.triton.matmul import one_token, rotation
from anybit.ir.values import Matrix


class Bank:
    """The same projection of every expert, as a table of addresses on the GPU."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self._matrices = matrices  # own the memory
        addresses = [each.data.data_ptr() for each in matrices]
        unsigned = torch.tensor(addresses, dtype=torch.uint64, device="cpu")  # XPU's use 64 bits
        self._addresses = unsigned.view(torch.int64).to(matrices[0].data.device)
        biases = [each.bias for each in matrices if each.bias is not None]
        self._biases = torch.stack(biases) if biases else None

    @staticmethod
    def holds(matrices: Sequence[Matrix]) -> bool:
        """One compiled kernel must be able to read them all."""
        alike = len({(each.spec, each.data.dtype, each.bias is None) for each in matrices}) == 1
        spec = matrices[0].spec
        is_permuted = spec is not None and spec.permuted
        return alike and not is_permuted

    def multiply(self, x: Tensor, choices: Tensor) -> Tensor:
        """A row for each choice. Each row of x serves an equal run of the choices."""
        first, count = self._matrices[0], choices.numel()
        y = x.new_empty(count, first.rows)
        x, choices = x.contiguous(), choices.contiguous()
        layout = layout_of(first.spec, launch.vendor()) if first.spec else None
        if layout and layout.table == "trellis":
            x = rotation.inputs_of_chosen(layout, self._addresses, choices, x, x.dtype)
        arguments = x, self._addresses, choices, y, count // len(x)
        if layout is None:
            dtype = getattr(tl, str(first.data.dtype).removeprefix("torch."))
            grid, shape = (-(-first.rows // 8), count), (first.rows, first.cols)
            launch.launch(one_token.chosen_dense, grid, *arguments, dtype, *shape, 8, 512)
        else:
            t = tilings.one_token(layout)[0]
            grid, sizes = (-(-first.rows // t.rows), count), (layout, t.rows, t.blocks)
            launch.launch(one_token.chosen_quantized, grid, *arguments, *sizes, num_warps=t.warps)
        return y if self._biases is None else y.add_(self._biases[choices.flatten()])
