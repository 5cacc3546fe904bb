import pytest

BREAK = """
import sys
class Broken:
    def find_spec(self, name, *rest):
        if name == "anybit.backends.cpu._native":
            raise {error}
sys.meta_path.insert(0, Broken())
"""
MISSING = BREAK.format(error="ModuleNotFoundError(f'No module named {name!r}', name=name)")
UNLOADABLE = BREAK.format(error="ImportError('undefined symbol: PyFrame_New')")


def test_one_warning_names_the_cause_and_the_fix_and_layers_still_work(python):
    code = """
import warnings, torch, anybit
warnings.simplefilter("always")
w, x = torch.randn(64, 256), torch.randn(3, 256)
for format in ("any4", "int4", "nf4"):
    y = anybit.linear(x, anybit.quantize_tensor(w, format))
    assert (y - x @ w.T).norm() < 0.12 * y.norm()
"""
    stderr = python(UNLOADABLE + code).stderr
    assert stderr.count("Warning") == 1
    assert "undefined symbol: PyFrame_New" in stderr and "pip install" in stderr


def test_the_command_still_quantizes_and_runs(python, tiny_llama):
    arguments = ["run", str(tiny_llama), "Hi", "--max-tokens", "5"]
    done = python(MISSING + f"from anybit.cli import main; sys.exit(main({arguments!r}))")
    assert done.stderr.count("warning") == 1 and "No module named" in done.stderr
    assert "Quantizing" in done.stderr and "with the reference kernels" in done.stderr
    assert done.stdout.strip()


@pytest.mark.parametrize("variable", [{"ANYBIT_CPU_ISA": "portable"}, {"ANYBIT_BACKEND": "cpu"}])
def test_asking_for_its_kernels_is_an_error(python, variable, _quantized_llama):
    arguments = ["run", str(_quantized_llama), "Hi"]
    code = UNLOADABLE + f"from anybit.cli import main; sys.exit(main({arguments!r}))"
    done = python(code, check=False, **variable)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert next(iter(variable)) in done.stderr and "undefined symbol" in done.stderr
