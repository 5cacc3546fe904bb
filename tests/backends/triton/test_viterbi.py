import pytest
import torch
from oracle import TRELLISES, relative_error, trellis_levels

import anybit
from anybit.backends.triton import launch, viterbi
from anybit.backends.viterbi import search_for
from anybit.formats import FORMATS
from anybit.formats.viterbi import MEMORY, Feedback, search_path

pytestmark = pytest.mark.gpu


def costs(codes, aims, before, bits, feedback):
    errors = aims.double() - trellis_levels(torch.cat([before, codes], 1).long(), bits)[:, MEMORY:]
    if feedback is None:
        return errors.square().sum(1)
    misses = torch.linalg.solve(torch.eye(aims.shape[1]) - feedback.shares, errors.T)
    return feedback.importance @ misses.square()


@pytest.mark.parametrize("with_feedback", [False, True])
@pytest.mark.parametrize(
    ("bits", "cols"), [(2, 5), (3, 256), (4, 40), (5, 16), (6, 23)], ids=TRELLISES
)
def test_paths_cost_what_those_of_plain_torch_do(bits, cols, with_feedback, device, monkeypatch):
    if launch.INTERPRETED:
        monkeypatch.setattr(viterbi, "_ROWS", 64)
    # Views into wider matrices, as the quantizer gives them.
    aims = (torch.randn(37, cols + 3) * 70)[:, 3:]
    before = torch.randint(2**bits, (37, 9), dtype=torch.uint8)[:, :MEMORY]
    levels = torch.tensor(FORMATS[f"trellis{bits}"].entries, dtype=torch.float32)
    terms = torch.randn(cols, cols).tril(-1) / 20, torch.rand(cols) + 0.5
    ours, wide = (
        Feedback(*(each.to(kind) for each in terms)) if with_feedback else None
        for kind in (device, torch.float64)
    )
    found = viterbi.search_path(aims.to(device), levels.to(device), before.to(device), ours).cpu()
    wanted = search_path(aims.double(), levels.double(), before, wide)
    assert (found == wanted).all(1).float().mean() > 0.9  # two paths can all but tie
    assert (
        relative_error(*(costs(each, aims, before, bits, wide) for each in (found, wanted))) < 1e-3
    )


def test_rows_are_searched_a_part_at_a_time(device, monkeypatch):
    monkeypatch.setattr(viterbi, "_MOST_ROWS", 3)
    aims, before = torch.randn(7, 6) * 60, torch.randint(4, (7, MEMORY), dtype=torch.uint8)
    given = aims, aims.new_tensor(FORMATS["trellis2"].entries), before
    assert (
        viterbi.search_path(*(each.to(device) for each in given)).cpu().equal(search_path(*given))
    )


def test_tensors_of_another_size_or_dtype_never_reach_the_kernel(device):
    aims, levels = torch.zeros(2, 4, device=device), torch.arange(8.0, device=device)
    before = torch.zeros(2, MEMORY, dtype=torch.uint8, device=device)
    for given in (
        (aims.double(), levels, before),
        (aims, levels, before[:1]),
        (aims, levels, before, Feedback(aims, aims[0])),
        (aims.repeat(1, 65), levels, before),
    ):
        with pytest.raises(anybit.AnybitError, match="The search"):
            viterbi.search_path(*given)


def test_a_gpu_quantizes_with_it(hardware):
    assert search_for(hardware) is viterbi.search_path
