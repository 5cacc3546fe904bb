"""Checks an installed wheel: its files, that every module imports, and that layers compute.

With the name of an instruction set, it checks only the layers, and that they ran on that set.
"""

import importlib
import importlib.metadata
import pkgutil
import platform
import re
import runpy
import sys
import warnings
from pathlib import Path

import torch

import anybit

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = (
    "gguf",
    "triton",
    "lm_eval",
    "prometheus_client",
    "pydantic",
    "starlette",
    "uvicorn",
)


def check_files() -> None:
    """A second OpenMP runtime beside torch's aborts on macOS, and wastes cores elsewhere."""
    assert not Path(anybit.__file__).is_relative_to(ROOT / "src"), "this is the checkout"
    files = importlib.metadata.files("anybit") or []
    page = {each.name for each in (ROOT / "src/anybit/serve/page").iterdir()}
    assert page == {each.name for each in files if each.parent.name == "page"}
    binaries = [each for each in files if {".so", ".pyd", ".dll", ".dylib"} & set(each.suffixes)]
    [extension] = [each for each in binaries if not each.name.startswith(("msvcp", "vcruntime"))]
    linked = re.findall(rb"lib[gi]?omp|vcomp\d|libtorch|torch_cpu", extension.read_binary())
    assert not linked, linked


def check_imports() -> None:
    def walk(package: str) -> list[str]:
        try:
            module = importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            print(f"{package} needs {error.name}, which is not installed")
            return []
        inside = pkgutil.iter_modules(getattr(module, "__path__", []), f"{package}.")
        return [package, *(name for each in inside for name in walk(each.name))]

    names = walk("anybit")
    assert "anybit.backends.cpu._native" in names
    print(f"{len(names)} modules import")


def check_layers(expected_set: str | None) -> None:
    from anybit.backends.cpu.isa import instruction_set

    # Falling back to the reference, or to one thread, is a warning.
    warnings.simplefilter("error", UserWarning)
    oracle = runpy.run_path(str(ROOT / "tests/oracle.py"))
    torch.manual_seed(0)
    for format in oracle["FORMATS"]:
        layer = anybit.nn.Linear(200, 72, format=format)
        weight = oracle["decode"](layer.state_dict())
        for tokens, activations, tolerance in (
            (1, "int8", 2e-2),
            (20, "int8", 2e-2),
            (3, "float", 1e-5),
        ):
            x, layer.activations = torch.randn(tokens, 200), activations
            error = oracle["relative_error"](layer(x), x.double() @ weight.T + layer.bias)
            assert error < tolerance, (format, tokens, activations, error)
    used = instruction_set().name
    assert expected_set in (None, used), used
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"Layers match float64 on {used}, with {versions}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        check_files()
        check_imports()
    check_layers(sys.argv[1] if sys.argv[1:] else None)
