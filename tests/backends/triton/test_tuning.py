import pytest
import torch

import anybit
from anybit.backends.triton import tuning
from anybit.backends.triton.tuning import Tiling

OPTIONS = [Tiling(rows, 32) for rows in (4, 8, 2)]


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Each call is like a new process's, on a GPU where the tilings take the given times."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("ANYBIT_AUTOTUNE", raising=False)
    monkeypatch.setattr(tuning.launch, "may_pipeline", lambda device: True)

    def choose(seconds, gpu="one", capturing=False, run=lambda tiling: [torch.ones(2)]):
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "_gpu_name", lambda device: gpu)
        monkeypatch.setattr(tuning, "_capturing", lambda device: capturing)
        times = iter(seconds)
        monkeypatch.setattr(tuning, "_seconds", lambda run, device: next(times))
        return OPTIONS.index(tuning.choose("key", torch.device("cpu"), OPTIONS.copy, run))

    return choose


def test_the_fastest_is_kept_on_disk_for_each_gpu(choose):
    assert choose([3, 1, float("inf")]) == 1
    assert choose([]) == 1
    assert choose([3, 2, 1], gpu="another") == 2


def test_the_default_stays_unless_it_clearly_loses(choose):
    assert choose([1, 0.99, 2]) == 0


@pytest.mark.parametrize("written", [[1, 2.1], [1, float("nan")], [1]])
def test_a_faster_tiling_with_another_result_is_refused(choose, written):
    y = torch.empty(2)

    def run(tiling):
        values = [1, 2] if tiling == OPTIONS[0] else written
        y[: len(values)] = torch.tensor(values)
        return [y]

    with pytest.warns(UserWarning, match="another result"):
        assert choose([3, 1, 2], run=run) == 0


def test_a_result_that_overflows_in_every_tiling_is_no_fault_of_one(choose):
    assert choose([3, 1, 2], run=lambda tiling: [torch.tensor([1, torch.inf, torch.nan])]) == 1


def test_nothing_is_timed_or_kept_during_a_capture(choose):
    assert choose([], capturing=True) == 0 and not tuning._chosen
    assert choose([3, 1, 2]) == 1


@pytest.mark.parametrize("text", ["", "[1, 2]", "{}", "[4, 32, 1, 4, 1, 1, 9]"])
def test_a_damaged_cache_is_tuned_again(text, choose, tmp_path):
    choose([3, 1, 2])
    next(tmp_path.rglob("anybit-tiling.json")).write_text(text)
    assert choose([3, 2, 1]) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(choose, tmp_path):
    (tmp_path / "triton").write_text("a file where the folder should be")
    assert choose([3, 1, 2]) == 1


def test_the_variable_keeps_the_defaults(choose, monkeypatch):
    choose([3, 1, 2])
    monkeypatch.setenv("ANYBIT_AUTOTUNE", "0")
    assert choose([]) == 0
    monkeypatch.setenv("ANYBIT_AUTOTUNE", "never")
    with pytest.raises(anybit.AnybitError, match="ANYBIT_AUTOTUNE must be 0 or 1"):
        choose([])
