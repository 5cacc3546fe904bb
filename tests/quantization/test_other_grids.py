"""The quantizer on a grid and a writer that it has never met."""

import copy
import math
from dataclasses import dataclass, replace

import pytest
import torch
from oracle import relative_error
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.quantization.budget.choices import Choice
from anybit.quantization.efforts import quantize_targets
from anybit.quantization.plan import plan
from anybit.quantization.rounding.feedback import GroupGrid, Rounding
from anybit.quantization.workspace import Workspace
from anybit.quantization.writer import Writer

HEADER = 10


def rotation(cols):
    return torch.linalg.qr(torch.randn(cols, cols, generator=torch.Generator().manual_seed(0))).Q


@dataclass(frozen=True)
class Toy(GroupGrid):
    """Rotated, in groups of 16 whose 4-bit scales have a scale for each row."""

    width: int
    multiple: int = 16  # of the columns that it takes

    @property
    def bits(self):
        return self.width

    def stored_bytes(self, shape):
        rows, cols = shape
        return None if cols % self.multiple else rows * (cols * self.width // 8 + cols // 16 + 4)

    def group_cols(self, cols):
        return 16

    def objective(self, weight, hessian, tokens=0):
        turn = rotation(len(hessian))
        return super().objective(weight, turn.T @ hessian @ turn, tokens)

    def fit_scales(self, weights, importance, order):
        return ToyRounding(self, weights, order)

    def fit(self, weight, importance):
        rounding = ToyRounding(self, weight.float(), torch.arange(weight.shape[1]))
        rounding.codes = rounding.nearest(rounding.values, slice(None))
        return rounding.parts()

    def decode(self, shape, parts):
        steps = (parts["units"] * parts["scales"]).repeat_interleave(16, 1)
        return (parts["codes"] + 0.5) * steps @ rotation(shape[1]).T


class ToyRounding(Rounding):
    def __init__(self, grid, weights, order):
        rotated, self.half = weights @ rotation(weights.shape[1]), 2 ** (grid.width - 1)
        exact = rotated.unflatten(1, (-1, 16)).abs().amax(-1) / self.half
        self.units = exact.amax(1, keepdim=True) / 15
        self.scales = (exact / self.units).ceil().clamp(1, 15)
        self.order, self.values = order, rotated[:, order]
        self.steps = (self.units * self.scales).repeat_interleave(16, 1)[:, order]
        self.codes = torch.zeros_like(self.values)

    def nearest(self, values, places):
        return (values / self.steps[:, places]).floor().clamp(-self.half, self.half - 1)

    def round_columns(self, run, aim, feedback, importance):
        codes, errors = torch.zeros_like(aim), torch.zeros_like(aim)
        for col, place in enumerate(range(run.places.start, run.places.stop)):
            codes[:, col] = self.nearest(aim[:, col] + errors[:, :col] @ feedback[col, :col], place)
            errors[:, col] = aim[:, col] - (codes[:, col] + 0.5) * self.steps[:, place]

        def keep(rows):
            self.codes[:, run.places] = torch.where(rows, codes, self.codes[:, run.places])

        return aim - errors, keep

    def parts(self):
        codes = self.codes[:, self.order.argsort()].to(torch.int8)
        return {"codes": codes, "scales": self.scales.to(torch.uint8), "units": self.units}


class ToyWriter(Writer):
    """Keeps a float copy of the model with the decoded values, and counts its bytes."""

    def __init__(self, model):
        self.result, self.grids, self.bytes = copy.deepcopy(model), [], 0

    def choices(self, config):
        wide = Toy(8, multiple=128)  # which holds none of the layers, so it tells no cost either
        return (*(Choice(Toy(width), wide, 1.0) for width in (2, 3, 4, 6)), Choice(wide))

    def other_bytes(self, targets, limit):
        return 0

    def header_bytes(self, target, grid, limit):
        return HEADER

    def write(self, targets, fitted, config):
        for target, parts in zip(targets, fitted, strict=True):
            self.result.get_parameter(target.key).copy_(target.grid.decode(target.shape, parts))
            self.grids.append(target.grid)
            self.bytes += HEADER + math.ceil(parts["codes"].numel() * target.grid.width / 8)
            self.bytes += parts["scales"].nbytes + parts["units"].nbytes


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(96, 32, bias=False) for _ in range(3))
        self.register_buffer("mixing", torch.randn(32, 3) @ torch.randn(3, 32) + torch.eye(32))

    def forward(self, x):
        gains = zip((1, 8, 0.125), self.layers, strict=True)
        return sum(gain * layer(x) for gain, layer in gains) @ self.mixing


def run(model, grid, batches, **settings):
    config, writer = QuantConfig(**settings), ToyWriter(model)
    targets = [replace(each, grid=grid) for each in plan(model, config)]
    with Workspace() as workspace:
        quantize_targets(model, targets, config, None, batches, workspace, writer)
    return writer


@pytest.fixture
def batches():
    mixing = torch.randn(12, 96)
    return [torch.randn(200, 12) @ mixing + 0.1 * torch.randn(200, 96) for _ in range(7)]


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_error_feedback_works_on_it(batches, effort):
    model, x = Uneven(), batches.pop()
    fast, calibrated = (
        relative_error(run(model, Toy(3), batches, effort=each).result(x), model(x))
        for each in ("fast", effort)
    )
    assert calibrated < 0.7 * fast < 0.25
    assert not any(isinstance(each, anybit.QuantizedTensor) for each in model.parameters())


@pytest.mark.filterwarnings("ignore:The file will be")
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_budget_chooses_among_those_that_fit_the_shape(batches, effort):
    writer = run(Uneven(), Toy(4), batches, effort=effort, size=6000)
    assert writer.grids == [Toy(4), Toy(6), Toy(3)] and 5900 < writer.bytes <= 6000


def test_a_shape_that_it_cannot_hold_is_refused(batches):
    with pytest.raises(anybit.AnybitError, match=r"layers\.0\.weight cannot hold its shape"):
        run(Uneven(), Toy(8, multiple=128), batches)
