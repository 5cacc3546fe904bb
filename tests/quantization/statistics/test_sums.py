import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anybit
from anybit.quantization.statistics import sums


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 9)), max_size=20))
def test_they_equal_plain_sums_and_joins_before_and_after_moving_to_disk(steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "_MOST_IN_MEMORY", 150)
        found, expected = sums.Sums(), {}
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
    found = sums.Sums()
    found.add("small", torch.ones(1000))
    with pytest.raises(anybit.AnybitError, match="set ANYBIT_CACHE"):
        found.add("large", torch.ones(2**22))
