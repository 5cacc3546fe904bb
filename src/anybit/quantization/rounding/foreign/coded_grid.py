"""What the grids of other runtimes share."""

from abc import abstractmethod

import torch
from torch import Tensor

from anybit.formats.spec import Parts
from anybit.quantization.rounding.feedback import GroupGrid, Run
from anybit.quantization.rounding.foreign.coded_rounding import CodedRounding
from anybit.quantization.rounding.foreign.coding import Coding
from anybit.quantization.rounding.grid import Shape, put_rows
from anybit.tensor.fit import column_weights

# A plain fit takes a step for each group, so it goes in tall and narrow pieces.
_PIECE_ROWS, _PIECE_ROWS_ON_GPU, _PIECE_COLS = 2**11, 2**15, 1024
_DECODED_AT_ONCE = 2**20  # weights


class CodedGrid(GroupGrid):
    """`Coding` describes its parts."""

    @property
    @abstractmethod
    def coding(self) -> Coding: ...

    @property
    def bits(self) -> int:
        return self.coding.bits

    def group_cols(self, cols: int) -> int:
        return self.coding.group_cols

    def stored_bytes(self, shape: Shape) -> int | None:
        blocks, spare = divmod(shape[1], self.coding.block_cols)
        return None if spare else shape[0] * blocks * self.coding.block_bytes

    def fit_scales(self, weights: Tensor, importance: Tensor, order: Tensor) -> CodedRounding:
        return CodedRounding(self.coding, weights, order)

    def fit(self, weight: Tensor, importance: Tensor | None) -> dict[str, Tensor]:
        columns = column_weights(importance, weight.shape[1]).to(weight.device)
        parts: dict[str, Tensor] = {}
        step = _PIECE_ROWS if weight.is_cpu else _PIECE_ROWS_ON_GPU
        for some in (slice(row, row + step) for row in range(0, len(weight), step)):
            pieces = weight.detach()[some].split(_PIECE_COLS, 1)
            found = list(map(self._fit_piece, pieces, columns.split(_PIECE_COLS)))
            joined = {name: torch.cat([each[name] for each in found], 1) for name in found[0]}
            put_rows(self, parts, len(weight), some, joined)
        return parts

    def decode(self, shape: Shape, parts: Parts) -> Tensor:
        values = parts["codes"].new_empty(shape, dtype=torch.float32)
        step = max(1, _DECODED_AT_ONCE // shape[1])
        for some in (slice(row, row + step) for row in range(0, shape[0], step)):
            values[some] = self.coding.decode({name: each[some] for name, each in parts.items()})
        return values

    def scale_rows(self, parts: Parts, rows: Tensor, factors: Tensor) -> Parts:
        scaled = {name: each.clone() for name, each in parts.items() if each.is_floating_point()}
        for part in scaled.values():
            own = rows.to(part.device)
            part[own] = self.coding.as_float(part[own] * factors.to(part.device)[:, None]).to(part)
        return {**parts, **scaled}

    def _fit_piece(self, weights: Tensor, importance: Tensor) -> dict[str, Tensor]:
        size, order = self.coding.group_cols, torch.arange(len(importance), device=weights.device)
        rounding = CodedRounding(self.coding, weights.float().contiguous(), order)
        feedback = torch.eye(size, dtype=torch.float32, device=weights.device)
        every_row = weights.new_ones(len(weights), 1, dtype=torch.bool)
        for group in range(len(order) // size):
            here = slice(group * size, (group + 1) * size)
            aim = rounding.values[:, here]
            rounding.round_columns(Run(group, here), aim, feedback, importance[here])[1](every_row)
        return rounding.parts()
