"""Memory, disk and open files."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import anybit
from anybit import QuantConfig
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.quantization import resources
from anybit.quantization.calibration import sampling
from anybit.quantization.plan import Target
from anybit.quantization.rounding.table_grid import TableGrid
from anybit.quantization.statistics import scratch

pytestmark = pytest.mark.usefixtures("little_calibration")
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(Target, "read", lambda self: pytest.fail("A weight was read."))


@pytest.mark.parametrize(
    ("effort", "free", "message"),
    [("fast", 10**5, r"0\.1 MB of disk for \S+out,"), ("balanced", 3 * 10**5, "ANYBIT_CACHE")],
)
def test_too_little_disk_is_refused_before_any_weight_is_read(
    tiny_llama, tmp_path, monkeypatch, no_reading, effort, free, message
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    with pytest.raises(anybit.AnybitError, match=message):
        quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(effort=effort))


def test_too_little_memory_is_refused_before_any_weight_is_read(
    tiny_llama, tmp_path, monkeypatch, no_reading
):
    monkeypatch.setattr(resources, "resident", lambda: 10**9)
    monkeypatch.setattr(resources, "memory_limit", lambda: 10**9 + 10**5)
    with pytest.raises(anybit.AnybitError, match=r"1\.0 GB of memory.*lower effort"):
        quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig(effort="balanced"))


def test_an_interrupted_run_needs_only_the_disk_that_it_has_not_used(monkeypatch):
    layer, batches = torch.nn.Linear(256, 256), [torch.randn(99, 256)]
    config = QuantConfig(effort="balanced")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("anybit.quantization.writer.install", lambda *_: 1 / 0)
        anybit.quantize(layer, config, calibration=batches)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(anybit.AnybitError, match="of disk"):
        anybit.quantize(torch.nn.Linear(256, 256), config, calibration=batches)
    assert anybit.quantize(layer, config, calibration=batches).weight.format == "any4"


def test_a_result_is_let_go_once_it_is_written(tiny_llama, tmp_path, monkeypatch):
    fit, results, most = TableGrid.fit, [], []

    def counted(*args):
        parts = fit(*args)
        results.append(weakref.ref(parts["codes"]))
        most.append(sum(each() is not None for each in results))
        return parts

    monkeypatch.setattr(TableGrid, "fit", counted)
    monkeypatch.setattr(TableGrid, "as_weight", lambda *_: pytest.fail("A copy was packed."))
    quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig())
    assert len(most) == 15 and max(most) <= 3


@only_linux
def test_a_deep_model_with_few_descriptors_and_little_memory_gives_the_same(
    tiny_llama, tmp_path, monkeypatch
):
    import resource

    monkeypatch.setattr("anybit.quantization.efforts.statistics_tokens", lambda *_: 1)
    monkeypatch.setattr(sampling, "_BATCH", 4)
    monkeypatch.setattr(sampling, "_sample_eagerly", lambda *_: pytest.fail("It fell back."))
    source, config = shutil.copytree(tiny_llama, tmp_path / "deep"), QuantConfig(effort="balanced")
    settings = transformers.AutoConfig.from_pretrained(source, num_hidden_layers=5)
    transformers.LlamaForCausalLM(settings).save_pretrained(source)
    quantize_to_folder(str(source), tmp_path / "roomy", config)

    dropped, drop = [], sampling.drop_pages
    monkeypatch.setattr(sampling, "drop_pages", lambda *a: dropped.append(a[1]) or drop(*a))
    monkeypatch.setattr(sampling, "_LEAST_MEMORY", 0)
    monkeypatch.setattr(sampling, "working_bytes", lambda *_: 30_000)
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(scratch, "_WORTH_OFFLOADING", 100)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 16, limits[1]))  # for 36 matrices
    try:
        quantize_to_folder(str(source), tmp_path / "tight", config)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(set(dropped)) == 5
    torch.testing.assert_close(
        *map(weights, (tmp_path / "tight", tmp_path / "roomy")), rtol=0, atol=0
    )


@only_linux
@pytest.mark.filterwarnings("ignore:.*padding")
def test_one_file_larger_than_memory(tiny_llama, tmp_path):
    """It is sparse, and most of it is a tensor that the model does not use."""
    source = shutil.copytree(tiny_llama, tmp_path / "large")
    path, extra = source / "model.safetensors", 2 * psutil.virtual_memory().total
    extra += psutil.swap_memory().total
    stored = path.read_bytes()
    length = int.from_bytes(stored[:8], "little")
    header, data = json.loads(stored[8 : 8 + length]), stored[8 + length :]
    place = [len(data), len(data) + extra]
    header["padding"] = {"dtype": "U8", "shape": [extra], "data_offsets": place}
    text = json.dumps(header).encode().ljust(2 * length)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    os.truncate(path, path.stat().st_size + extra)
    settings = json.loads((source / "config.json").read_text())
    del settings["dtype"]  # so that Transformers also looks into the file for it
    (source / "config.json").write_text(json.dumps(settings))
    try:
        quantize_to_folder(str(source), tmp_path / "out", QuantConfig())
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=QuantConfig()
        )
    finally:
        path.unlink()
    quantize_to_folder(str(tiny_llama), tmp_path / "small", QuantConfig())
    expected = weights(tmp_path / "small")
    torch.testing.assert_close(weights(tmp_path / "out"), expected, rtol=0, atol=0)
    assert all(model.state_dict()[key].equal(each) for key, each in expected.items())


@pytest.mark.slow
@only_linux
@pytest.mark.parametrize(
    ("shape", "effort", "depths"),
    [("1.7B", "fast", (1, 6)), ("1B-A400M", "fast", (2, 8)), ("135M", "balanced", (2, 10))],
)
def test_the_peak_does_not_grow_with_depth(shape, effort, depths):
    script = Path(__file__).parents[2] / "benchmarks/quantizing.py"
    options = ["--effort", effort, "--batches", "2", "--json", "--depths", *map(str, depths)]
    done = subprocess.run(
        [sys.executable, script, shape, *options], stdout=subprocess.PIPE, check=True
    )
    shallow, deep = map(json.loads, done.stdout.splitlines())
    assert deep["peak_bytes"] < 1.05 * shallow["peak_bytes"]
    assert effort != "fast" or deep["peak_bytes"] < 1.5e9 + 3 * deep["largest_matrix_bytes"]
