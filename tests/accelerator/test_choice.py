"""Each machine is a new process, in which stand-ins take the place of the vendors' modules."""

import json
import multiprocessing
import os
import sys
import time
from dataclasses import asdict

import pytest
import torch
import vendors

import anybit

MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def describe(accelerator):
    calls = vendors.calls
    result = {"name": accelerator.name, "reason": accelerator.reason, "probed": list(calls)}
    result |= {"device": str(accelerator.device), "backend": accelerator.distributed_backend}
    result["dtypes"] = [str(dtype).removeprefix("torch.") for dtype in accelerator.dtypes]
    calls.clear()
    result["seconds"] = accelerator.time(lambda: calls.append("work"))
    accelerator.manual_seed(7)
    result |= {"calls": list(calls), "memory": asdict(accelerator.memory())}
    accelerator.reset_peak_memory()
    return result | {"peak after reset": accelerator.memory().peak}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes a behaviour or a package's source for each device, and variables."""
    if sys.platform != "linux":
        pytest.skip("forks after importing torch")
    for name in (*MASKS, "ANYBIT_ACCELERATOR"):
        monkeypatch.delenv(name, raising=False)

    def child(devices, count, variables):
        from anybit.accelerator import choice, probe

        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
        choice._choose.cache_clear()
        probe.probe.cache_clear()
        os.environ.update(variables)
        sys.path.insert(0, str(tmp_path))
        vendors.remove_real_devices()
        for name, behaviour in devices.items():
            if name not in vendors.PACKAGES:
                vendors.install(name, behaviour, count)
            elif behaviour.startswith(("import", "raise")):
                vendors.write_package(tmp_path, name, behaviour)
            else:
                source = f"import vendors; vendors.install({name!r}, {behaviour!r})"
                vendors.write_package(tmp_path, name, source)
        try:
            result = describe(anybit.get_accelerator())
        except anybit.AnybitError as error:
            result = {"error": str(error)}
        (tmp_path / "result").write_text(json.dumps(result))

    def run(devices, count=1, **variables):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=child, args=(devices, count, variables))
        process.start()
        process.join()
        assert process.exitcode == 0
        return json.loads((tmp_path / "result").read_text())

    return run


@pytest.mark.parametrize(
    ("name", "device", "backend", "has_bfloat16"),
    [
        ("cuda", "cuda:0", "nccl", False),
        ("rocm", "cuda:0", "nccl", False),
        ("xpu", "xpu:0", "xccl", False),
        ("mps", "mps:0", "gloo", False),
        ("npu", "npu:0", "hccl", True),
        ("hpu", "hpu:0", "hccl", True),
        ("mlu", "mlu:0", "cncl", True),
    ],
)
def test_one_device_is_enough_and_has_the_whole_interface(
    machine, name, device, backend, has_bfloat16
):
    found = machine({name: "works"})
    assert (found["name"], found["device"], found["backend"]) == (name, device, backend)
    assert "1 device" in found["reason"]
    assert found["dtypes"] == ["float32", "float16", *["bfloat16"] * has_bfloat16]
    assert found["calls"][:5] == ["synchronize", "record", "work", "record", "synchronize"]
    assert found["seconds"] == 0.5
    assert "seed 7" in found["calls"]
    peaks = (None, None) if name == "mps" else (350, 300)
    assert found["memory"] == {"total": 1000, "free": 600, "used": 300, "peak": peaks[0]}
    assert found["peak after reset"] == peaks[1]


@pytest.mark.parametrize(
    ("devices", "winner", "recorded"),
    [
        ({}, "cpu", "supports no other"),
        ({"npu": "empty"}, "cpu", "npu: its driver is missing"),
        ({"npu": "empty", "hpu": "works"}, "hpu", "npu: its driver is missing"),
        ({"xpu": "empty", "cuda": "works"}, "cuda", "Stand-in cuda"),
        ({"cuda": "empty", "xpu": "works"}, "xpu", "cuda: its driver is missing"),
        ({"rocm": "throws", "mlu": "works"}, "mlu", "rocm: OSError: libdriver.so.1"),
        ({"cuda": "warns"}, "cpu", "driver on your system is too old"),
        ({"cuda": "no kernels"}, "cpu", "no kernel image"),
        ({"mps": "wrong"}, "cpu", "mps: it computed 0.0"),
        ({"npu": "import libhccl", "mlu": "works"}, "mlu", "No module named 'libhccl'"),
        ({"hpu": "raise SystemExit('no driver')"}, "cpu", "hpu: SystemExit: no driver"),
        ({"npu": "import sys"}, "cpu", "npu: AttributeError"),
    ],
)
def test_the_first_device_that_computes_wins(machine, devices, winner, recorded):
    found = machine(devices)
    assert found["name"] == winner
    assert recorded in found["reason"]


def test_an_unused_vendor_package_is_not_imported(machine):
    found = machine({"cuda": "works", "npu": "import os; os._exit(1)"})
    assert found["name"] == "cuda"


def test_the_device_is_torchs_current_one(machine):
    found = machine({"cuda": "works"}, count=4)
    assert found["device"] == "cuda:3"
    assert "4 devices" in found["reason"]


@pytest.mark.parametrize(
    ("name", "masks", "visible"),
    [
        ("cuda", {"CUDA": ""}, False),
        ("cuda", {"CUDA": " -1"}, False),
        ("cuda", {"CUDA": "0"}, True),
        ("cuda", {"CUDA": "GPU-8932f937"}, True),
        ("cuda", {"HIP": "", "ROCR": ""}, True),
        ("rocm", {"CUDA": ""}, False),
        ("rocm", {"HIP": "-1", "CUDA": "0"}, False),
        ("rocm", {"ROCR": "", "HIP": "0"}, False),
        ("rocm", {"HIP": "0", "CUDA": ""}, True),
        ("rocm", {"ROCR": "3"}, True),
    ],
)
def test_masks_are_honoured(machine, name, masks, visible):
    variables = {f"{prefix}_VISIBLE_DEVICES": value for prefix, value in masks.items()}
    found = machine({name: "works"}, **variables)
    assert found["name"] == (name if visible else "cpu")
    if not visible:
        assert f"hidden by {next(iter(variables))}" in found["reason"]
        assert found["probed"] == []


@pytest.mark.parametrize(("asked", "name"), [(" CPU ", "cpu"), ("Xpu", "xpu")])
def test_the_variable_overrides_and_starts_no_other_device(machine, asked, name):
    found = machine({"cuda": "works", "xpu": "works"}, ANYBIT_ACCELERATOR=asked)
    assert found["name"] == name
    assert "ANYBIT_ACCELERATOR" in found["reason"]
    assert "probe cuda" not in found["probed"]


@pytest.mark.parametrize("asked", ["", " ", "Auto"])
def test_an_empty_variable_asks_for_nothing(machine, asked):
    assert machine({"rocm": "works"}, ANYBIT_ACCELERATOR=asked)["name"] == "rocm"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("rocn", "Did you mean 'rocm'?"),
        ("rocm:1", "takes no index"),
        ("cuda", "is not built for it"),
        ("npu", "torch_npu is not installed"),
        ("xpu", "libdriver.so.1"),
    ],
)
def test_an_unknown_or_absent_override_lists_what_was_found(machine, asked, cause):
    error = machine({"rocm": "works", "xpu": "throws"}, ANYBIT_ACCELERATOR=asked)["error"]
    assert cause in error
    assert "Found: rocm, cpu." in error


def test_importing_starts_no_device_and_no_compiler(python):
    code = """
import sys, torch, vendors
vendors.install("cuda")
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
import anybit
for name in anybit.__all__:
    getattr(anybit, name)
print(vendors.calls, started)
"""
    folder = os.path.dirname(vendors.__file__)
    assert python(code, PYTHONPATH=folder).stdout == "[] []\n"


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setenv("ANYBIT_ACCELERATOR", "cpu")
    return anybit.get_accelerator()


def test_the_cpu_times_and_seeds(cpu, monkeypatch):
    assert (cpu.device, cpu.distributed_backend) == (torch.device("cpu"), "gloo")
    assert cpu.dtypes == (torch.float32, torch.float16, torch.bfloat16)
    cpu.synchronize()
    cpu.manual_seed(5)
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(5)))
    with pytest.raises(anybit.AnybitError, match="whole number"):
        cpu.manual_seed("5")
    clock = [10.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    assert cpu.time(lambda: clock.append(12.5)) == 2.5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak")
def test_the_cpus_peak_outlives_a_tensor_until_it_is_reset(cpu):
    size = 2**28
    cpu.reset_peak_memory()
    before = cpu.memory()
    tensor = torch.ones(size, dtype=torch.uint8)
    assert cpu.memory().used > before.used + 0.9 * size
    del tensor
    assert cpu.memory().peak > before.used + 0.9 * size
    cpu.reset_peak_memory()
    assert cpu.memory().peak < before.used + 0.5 * size
    assert 0 < before.free < before.total


@pytest.mark.gpu
def test_a_real_device_has_the_whole_interface():
    accelerator = anybit.get_accelerator()
    if accelerator.name == "cpu":
        pytest.skip("needs a GPU")
    before = accelerator.memory()
    accelerator.manual_seed(3)
    x = torch.rand(1024, 1024, device=accelerator.device)
    accelerator.manual_seed(3)
    assert torch.equal(x, torch.rand_like(x))
    assert accelerator.memory().used >= before.used + x.nbytes
    assert accelerator.time(lambda: x @ x) > 0
    assert torch.float16 in accelerator.dtypes
