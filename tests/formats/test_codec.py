"""A new family of formats is one module and one line, and no backend claims it unasked."""

CODEC = """
import torch

def layout(spec):
    codes = (spec.rows, spec.cols, 1), torch.int8
    return {"codes": codes, "scales": ((spec.rows,), torch.float32)}
def shared_parts(spec): return ()
def value_range(spec, name): return -1, 1
def decode(spec, parts): return parts["codes"][..., 0] * parts["scales"][:, None]
def fit(spec, weights, importance, parts):
    parts["codes"].copy_(weights.sign()[..., None])
    parts["scales"].copy_(weights.abs() @ importance / importance.sum())
"""
PROGRAM = """
from anybit import formats
formats.FORMATS = {**formats.FORMATS, "sign": formats.Format("sign", 1, "even", codec="signs")}

import pickle, torch, anybit
from anybit.backends import Backend, registry
from anybit.backends.placement import place

weight, x = torch.randn(8, 40), torch.randn(3, 40)
q = pickle.loads(pickle.dumps(anybit.quantize_tensor(weight, "sign")))
expected = weight.sign() * weight.abs().mean(1, keepdim=True)
torch.testing.assert_close(anybit.linear(x, q), x @ expected.T)
assert q.nbytes == 8 * 40 + 8 * 4

assert [name for name, each in registry.declared() if "sign" in each.formats] == ["reference"]
plug_in = Backend(kernels="acme.kernels", devices={"npu"})
assert plug_in.formats == formats.VERSION_1_FORMATS
assert place("cpu", lambda: {"any4"}).backends == place("cpu").backends == ["cpu"]
assert place("cpu", lambda: {"any4", "sign"}).backends == ["cpu", "reference"]
"""


def test_a_new_format_runs_on_the_reference_backend_alone(python, tmp_path):
    (tmp_path / "signs.py").write_text(CODEC)
    python(PROGRAM, PYTHONPATH=str(tmp_path))
