import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from oracle import decode

from anybit.backends.cpu import feedback as native
from anybit.formats import FORMATS, Scheme
from anybit.formats.spec import Spec
from anybit.formats.state import from_state, to_state
from anybit.formats.trellis import DISTORTIONS
from anybit.quantization.plan import grid_for
from anybit.quantization.rounding.feedback import GroupObjective
from anybit.quantization.rounding.grid import round_matrix
from anybit.quantization.rounding.scale_search import search_in_torch
from anybit.quantization.rounding.table_grid import TableGrid
from anybit.tensor.fit import fit

ANY4 = TableGrid(Scheme("any4", 32, False))


def correlated_hessian(cols, tokens=2000):
    mixing = torch.randn(cols, cols) * torch.arange(1, cols + 1)[:, None] ** -0.7
    x = torch.randn(tokens, cols) @ mixing * (0.5 * torch.randn(cols)).exp()
    return x.T @ x


def stored_values(spec, parts):
    state = to_state("weight", spec, parts)
    from_state("weight", state)  # checks every range
    return decode(state)


def rounded(spec, weight, hessian, **options):
    grid = grid_for(Scheme(spec.format, spec.group_size, spec.offsets))
    parts = round_matrix(grid, weight, grid.objective(weight, hessian), **options)
    return stored_values(spec, parts)


def loss(weight, values, hessian):
    errors = weight.double() - values
    return (errors @ hessian.double() * errors).sum().item()


@pytest.mark.parametrize(
    ("format", "group_size", "offsets"),
    [(name, 32, False) for name in FORMATS]
    + [("any4", 128, True), ("int4", 32, True), ("int3", 64, True), ("any3", None, False)]
    + [("int4", None, True), ("nf4", None, False)],
)
def test_feedback_lowers_the_output_error_of_every_format(format, group_size, offsets):
    weight, hessian = torch.randn(48, 200), correlated_hessian(200)
    spec = Spec(format, group_size, offsets, 48, 200)
    plain = stored_values(spec, fit(spec, weight, hessian.diagonal()))
    assert loss(weight, rounded(spec, weight, hessian), hessian) < 0.7 * loss(
        weight, plain, hessian
    )


@pytest.mark.parametrize("format", ["any2", "any4", "int4"])
def test_refitting_never_raises_a_rows_loss(format):
    weight, hessian = torch.randn(32, 96), correlated_hessian(96)
    spec, objective = Spec(format, 32, False, 32, 96), GroupObjective(ANY4, hessian)
    losses = []
    for refit in (False, True):
        errors = (weight - rounded(spec, weight, hessian, refit=refit))[:, objective.order]
        losses.append((errors @ objective.hessian.double() * errors).sum(1))
    assert (losses[1] <= losses[0] * 1.0001).all() and losses[1].sum() < losses[0].sum()


def test_damping_rises_until_the_factorisation_succeeds():
    indefinite = torch.eye(600) + correlated_hessian(600, 100) / 1e4
    indefinite[0, 1] = indefinite[1, 0] = 9 * indefinite.max()
    objective = GroupObjective(ANY4, indefinite)
    feedback, importance = objective.feedback, objective.importance
    assert (importance > 0).all()
    torch.testing.assert_close(feedback.T * importance @ feedback, objective.hessian)


def test_a_channel_that_was_never_reached_keeps_its_weights():
    weight, hessian = torch.randn(64, 64), correlated_hessian(64)
    hessian[20:] = hessian[:, 20:] = 0
    errors = weight - rounded(Spec("int6", 32, False, 64, 64), weight, hessian)
    assert errors[:, 20:].norm() < 0.08 * weight[:, 20:].norm()


@hypothesis_settings(max_examples=60)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([32, 64, None]),
    st.booleans(),
    st.integers(1, 140),
    st.sampled_from([1e-25, 1e-3, 1, 1e20]),
)
def test_any_shape_and_magnitude_gives_a_valid_close_matrix(format, group, offsets, cols, size):
    torch.manual_seed(cols)
    spec = Spec(format, group, offsets and FORMATS[format].takes_offsets, 5, cols)
    weight = torch.randn(5, cols) * size
    weight[0], weight[1] = 0, size
    values = rounded(spec, weight, torch.eye(cols))
    assert values[0].abs().max() <= 1e-6 * size
    assert (
        (weight - values)[1:].norm(dim=1)
        <= 4 / 2 ** min(spec.kind.bits, 7) * weight[1:].double().norm(dim=1)
    ).all()


@pytest.mark.parametrize(
    ("bits", "has_table", "cols"), [(4, True, 32), (2, True, 7), (6, False, 128)]
)
def test_the_kernel_chooses_as_plain_torch_does_in_float64(bits, has_table, cols):
    values, importance = torch.randn(200, cols), torch.rand(cols) + 0.1
    feedback = torch.randn(cols, cols).tril(-1) / cols
    tables = (torch.randn(200, 2**bits) * 2**bits / 4).sort().values if has_table else None
    scales, offsets = torch.randn(200, 40) * 4 / 2**bits, torch.randn(200, 40) / 10
    choices, codes = native.search_group(
        values, feedback, importance, bits, tables, scales, offsets
    )
    expected_choices, expected_codes = search_in_torch(
        *(each.double() for each in (values, feedback, importance)),
        bits,
        tables.double() if has_table else None,
        scales.double(),
        offsets.double(),
    )
    same = (choices == expected_choices) & (codes == expected_codes).all(1)
    assert same.float().mean() > 0.98  # a value can fall on a boundary


@pytest.mark.parametrize("cols", [128, 704])
def test_a_trellis_loses_as_little_as_its_factored_hessian_allows(cols):
    """Errors that are independent, in the basis of the factors, lose its determinant's root."""
    weight, directions = torch.randn(256, cols), torch.randn(12, cols)
    hessian = torch.eye(cols) + directions.T @ directions / 12 * 0.5
    values = rounded(Spec("trellis4", None, False, 256, cols), weight, hessian)
    bound = DISTORTIONS[4] * weight.numel() * (hessian.logdet() / cols).exp()
    assert 0.97 * bound < loss(weight, values, hessian) < 1.2 * bound


def test_autocast_does_not_reach_a_trellis_feedback():
    weight, hessian = torch.randn(16, 320), correlated_hessian(320)
    spec = Spec("trellis4", None, False, 16, 320)
    with torch.autocast("cpu"):
        found = rounded(spec, weight, hessian)
    assert found.equal(rounded(spec, weight, hessian))


def test_a_column_with_huge_inputs_does_not_spoil_a_trellis():
    weight, hessian = torch.randn(64, 256), torch.eye(256)
    hessian[9, 9] = 1e6
    errors = weight - rounded(Spec("trellis4", None, False, 64, 256), weight, hessian)
    assert errors.norm() < 0.1 * weight.norm() and errors[:, 9].norm() < 0.005 * weight[:, 9].norm()


@pytest.mark.parametrize("format", ["trellis2", "trellis4"])
def test_pruned_columns_do_not_make_a_trellis_feedback_run_away(format):
    weight, hessian = torch.randn(32, 512) * (torch.rand(512) < 0.5), correlated_hessian(512, 700)
    spec = Spec(format, None, False, 32, 512)
    plain = stored_values(spec, fit(spec, weight, hessian.diagonal()))
    found = rounded(spec, weight, hessian)
    assert loss(weight, found, hessian) < 0.3 * loss(weight, plain, hessian)
