import subprocess
import sys

import pytest
import torch
from torch import nn

from anybit.formats import Scheme
from anybit.quantization.plan import Target, grid_for
from anybit.quantization.rounding.row_feedback import (
    block_size,
    output_covariance,
    plan_row_feedback,
    round_with_row_feedback,
)

COLS = 96


def gradients(rows, directions, seed=0):
    """Three batches. Each run of 32 rows has only a few strong directions, as a head has."""
    torch.manual_seed(seed)
    bases = torch.block_diag(*(torch.randn(directions, 32) for _ in range(-(-rows // 32))))
    strong = torch.randn(3, 2000, len(bases)) @ bases[:, :rows]
    return strong + 0.3 * torch.randn(3, 2000, rows)


def plan(batches, weight):
    size = min(128, -(-len(weight) // 16) * 16)
    return plan_row_feedback(
        torch.stack([output_covariance(each, size) for each in batches]), weight
    )


@pytest.mark.parametrize("format", ["any4", "any2", "int5", "nf4", "mx4", "trellis4"])
@pytest.mark.parametrize("rows", [37, 128, 200])
def test_it_lowers_the_cost_on_unseen_gradients_as_much_as_it_says(format, rows):
    *seen, unseen = gradients(rows, 3)
    weight = torch.randn(rows, COLS) * torch.rand(rows, 1).add(0.5)
    grid = grid_for(Scheme(format, 32, False))
    objective = grid.objective(weight, torch.eye(COLS))
    feedback, counts = plan(seen, weight), []

    def cost(feedback):
        parts = round_with_row_feedback(grid, weight, objective, feedback, False, counts.append)
        return (
            (unseen.double() @ (weight - grid.decode(weight.shape, parts)).double()).square().sum()
        )

    assert feedback.cost < 0.6
    assert cost(feedback) / cost(None) == pytest.approx(feedback.cost, abs=0.15)
    assert sum(counts) == 2 * weight.numel()


@pytest.mark.parametrize(
    ("name", "cols", "sizes"),
    [
        ("q_proj", 4096, [128, 128, 128]),
        ("o_proj", 4096, [128, 256, 2048]),
        ("down_proj", 14336, [1024, 1024, 2048]),
    ],
)
def test_blocks_of_the_residual_stream_grow_with_the_tokens(name, cols, sizes):
    target = Target({f"layers.0.{name}": nn.Linear(cols, 4096, device="meta")}, None)
    assert [block_size(target, tokens) for tokens in (0, 4096, 65536)] == sizes


def test_gradients_that_do_not_correlate_get_no_feedback():
    assert plan(gradients(128, 0)[:2], torch.randn(128, COLS)) is None


def test_a_correlation_that_the_other_batches_lack_gets_no_feedback():
    batches = gradients(128, 3)[0], gradients(128, 3, seed=1)[0]
    assert plan(batches, torch.randn(128, COLS)) is None


def test_a_block_that_gains_nothing_is_rounded_as_if_alone():
    batches = torch.cat([gradients(128, 3), gradients(128, 0)], -1)[:2]
    spread = plan(batches, torch.randn(256, COLS)).spread
    assert spread[1].equal(torch.eye(128)) and not spread[0].equal(torch.eye(128))


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_useless_gradients_and_weights_get_no_feedback(value):
    batches = gradients(128, 3)[:2]
    assert plan(torch.full_like(batches, value), torch.randn(128, COLS)) is None
    assert plan(batches, torch.zeros(128, COLS)) is None


def test_one_batch_has_no_other_to_test_it():
    batches = gradients(128, 3)[:2] * torch.tensor([1.0, 0.0])[:, None, None]
    assert plan(batches, torch.randn(128, COLS)) is None


@pytest.mark.parametrize("format", ["any4", "trellis3"])
def test_a_pruned_row_stays_zero(format):
    weight = torch.randn(128, COLS) * (torch.arange(128) % 5 > 0)[:, None]
    grid, feedback = grid_for(Scheme(format, 32, False)), plan(gradients(128, 3)[:2], weight)
    parts = round_with_row_feedback(grid, weight, grid.objective(weight, torch.eye(COLS)), feedback)
    assert feedback and not grid.decode(weight.shape, parts)[::5].any()


def test_an_indefinite_covariance_gets_no_feedback():
    covariance = torch.ones(32, 32) - 0.9 * torch.eye(32)
    assert plan_row_feedback(covariance.expand(2, 1, 32, 32), torch.randn(32, COLS)) is None


def test_wide_blocks_are_planned_once_torchs_threads_have_been_set():
    """In a process of its own, since the setting stays. It breaks MKL's LU of a batch."""
    code = (
        "import torch; torch.set_num_threads(2); torch.manual_seed(0)\n"
        "from anybit.quantization.rounding.row_feedback import plan_row_feedback\n"
        "basis = torch.randn(1, 1, 192, 3)\n"
        "halves = (basis @ basis.mT + 0.1 * torch.eye(192)).repeat(2, 1, 1, 1)\n"
        "assert plan_row_feedback(halves, torch.randn(192, 384)).cost < 0.6"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
