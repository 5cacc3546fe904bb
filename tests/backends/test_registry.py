import dataclasses
import textwrap

import pytest

import anybit
from anybit.backends import Backend, conformance, registry
from anybit.backends.cpu import _native

DECLARATIONS = """
from anybit.backends import Backend

good = Backend(kernels="good_kernels", devices=["cpu"], formats=["int4", "nf4"], tuned=True)
wrong = Backend(kernels="wrong_kernels", devices=["cpu"], formats=["int4"])
absent = Backend(kernels="no_such_module", devices=["cpu"])
partial = Backend(kernels="json", devices=["cpu"])
elsewhere = Backend(kernels="exits", devices=["npu"])
number = 7
"""
GOOD = """
from anybit.backends.torch import reference as r
calls = []
packed_bytes = r.packed_bytes
def pack(spec, parts): return r.pack(spec, parts).flip(0)
def unpack(spec, packed): return r.unpack(spec, packed.flip(0))
def dequantize(spec, packed, rows): return r.dequantize(spec, packed.flip(0), rows)
def linear(spec, packed, x, bias, exact):
    calls.append((spec.format, str(x.dtype)))
    return r.linear(spec, packed.flip(0), x, bias, exact)
"""
WRONG = """
from anybit.backends.torch.reference import dequantize, pack, packed_bytes, unpack
def linear(spec, packed, x, bias, exact):
    import torch
    return x[..., :-1] @ dequantize(spec, packed, torch.arange(spec.rows))[:, :-1].T
"""


@pytest.fixture
def plugged(tmp_path, python):
    """Runs code where a package with sound and broken plug-ins is installed."""
    names = ["good", "wrong", "absent", "partial", "elsewhere", "number"]
    points = [f"{name} = declarations:{name}" for name in names]
    points += ["exits = exits:backend", "cpu = declarations:good"]
    files = {
        "declarations.py": DECLARATIONS,
        "good_kernels.py": GOOD,
        "wrong_kernels.py": WRONG,
        "exits.py": "raise SystemExit('no driver')",
        "acme-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": "\n".join(["[anybit.backends]", *points]),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return lambda code, **more: python(textwrap.dedent(code), PYTHONPATH=str(tmp_path), **more)


def test_a_declaration_cannot_be_changed():
    devices = ["cpu"]
    backend = Backend(kernels="kernels", devices=devices)
    devices.append("cuda")
    assert backend.devices == {"cpu"}
    for each in (backend, *(declared for _, declared in registry.declared())):
        assert all(type(value) is frozenset for value in (each.devices, each.formats, each.dtypes))
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.tuned = True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": "cuda"}, "devices must list"),
        ({"devices": []}, "devices must list"),
        ({"formats": ["q4"]}, "among any4"),
        ({"dtypes": ["float16"]}, "include float32"),
        ({"kernels": registry}, "module's name"),
    ],
)
def test_a_bad_declaration_is_named(settings, message):
    with pytest.raises(anybit.AnybitError, match=message):
        Backend(**{"kernels": "kernels", "devices": ["cpu"]} | settings)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_our_backends_conform(name):
    assert conformance.check(name) == []


def test_each_instruction_set_is_verified_or_refused():
    for each in _native.instruction_sets():
        assert (conformance.verify("cpu", instruction_set=each.name) is None) == each.supported


def test_listing_backends_needs_no_torch(python):
    code = "import sys; sys.modules['torch'] = None\nfrom anybit.backends import registry\n"
    code += "print([name for name, _ in registry.declared() if not registry.load(name).problem])"
    assert python(code).stdout == "[]\n"


def test_broken_plug_ins_are_reported_and_the_suite_finds_a_wrong_one(plugged):
    lines = plugged("""
        from anybit.backends import conformance, registry
        for each in (registry.load(name) for name, _ in registry.declared()):
            print(each.name, each.installed, each.problem, each.fix, sep="|")
        print(conformance.check("good"), conformance.verify("good"))
        print(conformance.verify("wrong"))
        print(conformance.check("wrong")[0])
    """).stdout.splitlines()
    fix = "Upgrade or uninstall acme."
    assert {
        "cpu|True|None|None",
        "good|True|None|None",
        f"absent|False|ModuleNotFoundError: No module named 'no_such_module'|{fix}",
        f"partial|True|json lacks packed_bytes, pack, unpack, dequantize, linear|{fix}",
        f"number|True|declarations:number is not an anybit.backends.Backend|{fix}",
        f"exits|True|SystemExit: no driver|{fix}",
        f"cpu (acme)|True|another backend is already named 'cpu'|{fix}",
    } < set(lines)
    assert lines[-3] == "[] None"
    assert lines[-2].startswith("the relative error is")
    assert lines[-1].startswith("linear, float32") and "int4" in lines[-1]


def test_a_plug_in_gets_only_the_formats_and_dtypes_that_it_declares(plugged):
    code = """
        import torch, anybit, good_kernels
        w, x = torch.randn(40, 64), torch.randn(2, 64).half().requires_grad_()
        for format in ("int4", "any4"):
            q = anybit.quantize_tensor(w, format)
            y = anybit.linear(x, q, activations="float")
            torch.testing.assert_close(y, (x.float() @ q.dequantize().T).half())
            grad = torch.autograd.grad(y.sum(), x)[0]
            torch.testing.assert_close(grad[0], q.dequantize().sum(0).half())
        print(good_kernels.calls)
    """
    done = plugged(code, ANYBIT_BACKEND="Good")
    assert (done.stdout, done.stderr) == ("[('int4', 'torch.float32')]\n", "")


def test_a_backend_that_was_asked_for_never_falls_back(plugged):
    code = """
        import os, torch, anybit
        for name in ("absent", "nope"):
            os.environ["ANYBIT_BACKEND"] = name
            try:
                anybit.quantize_tensor(torch.ones(2, 2))
            except anybit.AnybitError as error:
                print(error)
    """
    absent, unknown = plugged(code).stdout.splitlines()
    assert "no_such_module" in absent and "uninstall acme" in absent
    assert "'nope'" in unknown and "good" in unknown
