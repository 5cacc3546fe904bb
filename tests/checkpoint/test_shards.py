"""Against the format's own library."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import anybit
from anybit.checkpoint import shards
from anybit.checkpoint.checksums import verify
from anybit.checkpoint.shards import FileWriter, StreamWriter, layout_of

DTYPES = torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64
tensors = st.builds(
    lambda shape, dtype: (9 * torch.rand(shape)).to(dtype).permute(tuple(range(len(shape)))[::-1]),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)


@settings(max_examples=60)
@given(state=st.dictionaries(st.text('ab.é"', min_size=1, max_size=3), tensors, max_size=5))
def test_any_tensors_in_any_order_read_back(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    shards.write_tensors(path, state, with_checksums=True)
    torch.testing.assert_close(load_file(path), state, rtol=0, atol=0)
    assert verify(path)


def test_a_file_with_a_tensor_missing_is_never_valid(tmp_path):
    state = {"a": torch.ones(3), "b": torch.ones(2)}
    file = FileWriter(tmp_path / "file", layout_of(state))
    file.write("b", state["b"])
    with pytest.raises(anybit.AnybitError, match="never got its tensor 'a'"):
        file.finish()
    with pytest.raises(anybit.AnybitError, match="none of its shape"):
        file.write("a", torch.ones(4))
    with pytest.raises(anybit.AnybitError, match="damaged"):
        verify(tmp_path / "file")


def test_past_the_largest_file_groups_go_into_shards_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LARGEST_FILE_BYTES", 100)
    groups = [{f"{at}.a": torch.randn(5), f"{at}.b": torch.randn(5)} for at in range(3)]
    writer = StreamWriter(tmp_path, list(map(layout_of, groups)))
    for group in reversed(groups):
        writer.add(group)
    writer.finish()
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(places.values()) == {f"model-0000{at}-of-00002.safetensors" for at in (1, 2)}
    for group in groups:
        (name,) = {places[key] for key in group}
        assert all(load_file(tmp_path / name)[key].equal(each) for key, each in group.items())


def test_a_stack_is_written_an_item_at_a_time_in_any_order(tmp_path):
    stack = torch.randn(3, 5, 7).bfloat16()
    files = shards.StreamWriter(tmp_path, [shards.layout_of({"a": stack})], with_checksums=False)
    for index in (2, 0, 0):
        files.add({"a": stack[index]}, index)
    with pytest.raises(anybit.AnybitError, match="never got"):
        files.finish()
    for index, item in ((3, stack[0]), (1, stack[1].T)):
        with pytest.raises(anybit.AnybitError, match="no place"):
            files.add({"a": item}, index)
    files.add({"a": stack[1]}, 1)
    files.finish()
    assert load_file(tmp_path / "model.safetensors")["a"].equal(stack)
