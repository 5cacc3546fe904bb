import json
import os
import resource
import sys

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from anybit import AnybitError
from anybit.checkpoint import safetensors_file
from anybit.checkpoint.checksums import METADATA_KEY, checksum, verify
from anybit.checkpoint.safetensors_file import DTYPES
from anybit.checkpoint.tensors import TensorFiles

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps tensors")
DTYPE = st.sampled_from([each for name, each in DTYPES.items() if name not in ("F8_E8M0", "BOOL")])


def write_raw(path, header, data=b"", size=None):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + (size or len(data)) - len(data))
    with path.open("ab") as file:
        file.write(data)
    return path


def slot(shape, first, last, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


@settings(max_examples=40)
@given(
    st.lists(st.tuples(DTYPE, st.lists(st.integers(0, 9), max_size=3)), max_size=5), st.booleans()
)
def test_tensors_are_those_that_safetensors_reads(tmp_path_factory, kinds, is_mapped):
    path, tensors = tmp_path_factory.mktemp("file") / "a.safetensors", {}
    for number, (dtype, shape) in enumerate(kinds):
        tensor = tensors[f"é{number}"] = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).random_()
    save_file(tensors, path, {METADATA_KEY: "".join(checksum(*each) for each in tensors.items())})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_file, "_WORTH_MAPPING", 1 if is_mapped else 2**22)
        patch.setattr(safetensors_file, "_CHUNK_BYTES", 7)
        found = {key: raw(each) for key, each in TensorFiles([path]).items()}
        assert found == {key: raw(each) for key, each in load_file(path).items()} and verify(path)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": None},
        {"a": {}},
        {"a": slot([4], 0, 4, "F3")},
        {"a": slot([4], 0, 4, [])},
        {"a": slot([3], 0, 4)},
        {"a": slot([-2, -2], 0, 4)},
        {"a": slot([4.0], 0, 4)},
        {"a": slot([3], 1, 4)},
        {"a": slot([3], 0, 3)},
        {"a": slot([4], 0, 4), "b": slot([2], 0, 2)},
        {"a": slot([4], 0, 4), "b": slot([0, 2**47, 2**47], 4, 4)},
        {"a": slot([4], 0, 4), "__metadata__": 1},
    ],
)
def test_a_header_that_does_not_describe_its_file_is_refused(tmp_path, header):
    with pytest.raises(AnybitError, match="truncated, damaged"):
        TensorFiles([write_raw(tmp_path / "a", header, b"1234")])


@on_linux
def test_a_file_larger_than_memory_is_read(tmp_path):
    huge, large = 2**38, 2**23
    header = {"huge": slot([huge], 0, huge), "large": slot([large], huge, huge + large)}
    path = write_raw(tmp_path / "sparse", header, b"end", huge + large)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        tensor = TensorFiles([path])["large"]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert bytes(tensor[-4:].tolist()) == b"\0end"


@on_linux
def test_a_mapped_tensor_holds_no_file_open_and_leaves_with_its_last_view(tmp_path):
    path = write_raw(tmp_path / "mapped", {"a": slot([2**23], 0, 2**23)}, size=2**23)
    process = psutil.Process()
    view = TensorFiles([path])["a"][:4].fill_(1)
    assert str(path) not in [each.path for each in process.open_files()]
    assert str(path) in [each.path for each in process.memory_maps()] and view.sum() == 4
    del view
    assert str(path) not in [each.path for each in process.memory_maps()]
    assert not TensorFiles([path])["a"].any()
