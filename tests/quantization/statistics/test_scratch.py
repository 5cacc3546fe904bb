import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anybit
from anybit.quantization.statistics import scratch


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 9)), max_size=20))
def test_sums_equal_plain_sums_and_joins_before_and_after_moving_to_disk(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "_MOST_IN_MEMORY", 150)
        found, expected = scratch.Sums(), {}
        for name, rows in steps:
            if name in "ab":
                found.add(name, amount := torch.randn(3, 2, dtype=torch.float64).T)
                expected[name] = amount + expected.get(name, 0)
            else:
                found.append(name, values := torch.randn(rows, 3))
                expected[name] = torch.cat([expected.get(name, values[:0]), values])
        torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)


def test_only_large_sums_need_the_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYBIT_CACHE", str(tmp_path / "file"))
    found = scratch.Sums()
    found.add("small", torch.ones(1000))
    with pytest.raises(anybit.AnybitError, match="set ANYBIT_CACHE"):
        found.add("large", torch.ones(2**22))


def test_offloaded_activations_are_let_go_and_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY", 1000)
    x, offloading = torch.randn(300, 400, requires_grad=True), scratch.OffloadedActivations()

    def forward():
        hidden = (2 * x).T[5:, ::2]
        kept = weakref.ref(hidden.untyped_storage())
        return (hidden.sin() * hidden[:1].expand_as(hidden)).sum(), kept

    loss, kept = forward()
    assert kept() is not None
    expected = torch.autograd.grad(loss, x)[0]
    for _ in range(2):
        with offloading:
            loss, kept = forward()
        assert kept() is None and torch.autograd.grad(loss, x)[0].equal(expected)
