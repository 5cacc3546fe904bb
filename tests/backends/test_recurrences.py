import random

import pytest
import torch
from backends.recurrence_cases import CASES, LARGER, DeltaRule, Mamba2, check, chunk, program_of
from oracle import relative_error

from anybit.backends.cpu import _native
from anybit.errors import CheckpointError
from anybit.ir import recurrent
from anybit.ir.graph import Graph
from anybit.ir.step import NO_SLOT
from anybit.ir.values import Value

ALL = CASES | LARGER


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ALL)
def test_recurrences_match_float64_from_every_slot(use_backend, backend, name):
    use_backend(backend)
    check(ALL[name])


@pytest.mark.parametrize("name", ALL)
def test_no_bit_depends_on_chunks_saves_or_neighbours(use_backend, name):
    use_backend("cpu")
    program, choose = program_of(ALL[name], ALL[name].inputs(80)), random.Random(0).choice
    whole = torch.tensor(program.run([chunk(range(60))]))
    done, source = 0, NO_SLOT
    while done < 60:
        count, slot = min(60 - done, choose([1, 1, 2, 3, 7])), choose([0, 1])
        own = chunk(range(done, done + count), source, [(1, 2)] * (count > 1) + [(count, slot)])
        others = [chunk(range(70, 73), saves=[(3, 3)])] * choose([0, 1])
        ours = torch.tensor(program.run([*others, own]))[-count:]
        assert torch.equal(ours, whole[done : done + count])
        done, source = done + count, slot


@pytest.mark.parametrize("kind", [DeltaRule, Mamba2])
def test_each_head_stays_accurate_over_a_long_sequence(use_backend, kind):
    use_backend("cpu")
    case = kind(6, 1, 8, 4)
    inputs = case.inputs(600)
    ours = torch.tensor(program_of(case, inputs).run([chunk(range(600))]))
    theirs = case.expected(*(each.double() for each in inputs))
    for head in zip(ours[-50:].chunk(6, 1), theirs[-50:].chunk(6, 1), strict=True):
        assert relative_error(*head) < 1e-5


def test_the_delta_rule_is_transformers_own(use_backend):
    use_backend("cpu")
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    case = DeltaRule(4, 2, 16, 8)
    inputs = case.inputs(70)
    inputs[0][3], inputs[1][5] = 0, inputs[1][5] * 1e-4  # where the norm's epsilon counts
    arguments = (each[None] for each in (*case.by_head(*inputs[:3]), *inputs[3:]))
    theirs, _ = qwen.torch_recurrent_gated_delta_rule(*arguments, use_qk_l2norm_in_kernel=True)
    ours = torch.tensor(program_of(case, inputs).run([chunk(range(70))]))
    assert relative_error(ours, theirs[0].flatten(1)) < 1e-5


@pytest.mark.parametrize(
    "widths",
    [(32, 16, 8, 2, 2), (24, 24, 8, 2, 2), (32, 32, 9, 3, 3), (16, 16, 9, 2, 2), (16, 16, 8, 2, 1)],
)
def test_widths_that_do_not_fit_are_refused(widths):
    with pytest.raises(CheckpointError, match="a recurrent layer"):
        Graph().delta_rule("own", *map(Value, widths), key_dim=16)


def test_the_graph_and_the_kernels_agree_on_sizes():
    assert recurrent.MAX_TAPS == _native.MAX_TAPS
    assert recurrent.STRIP_COLUMNS == _native.STRIP_COLUMNS
