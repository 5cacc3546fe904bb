"""The formats of a table and a scale for each group, as grids."""

from dataclasses import dataclass

from torch import Tensor

from anybit.quantization.rounding.feedback import GroupGrid
from anybit.quantization.rounding.format_grid import FormatGrid
from anybit.quantization.rounding.table_rounding import TableRounding


@dataclass(frozen=True)
class TableGrid(FormatGrid, GroupGrid):
    def group_cols(self, cols: int) -> int:
        return self.spec((1, cols)).group_cols

    def fit_scales(self, weights: Tensor, importance: Tensor, order: Tensor) -> TableRounding:
        spec = self.spec((len(weights), weights.shape[1]))
        return TableRounding(spec, weights, importance, order)
