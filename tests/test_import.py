import pytest

import anybit


def test_import_is_lazy(python):
    code = "import sys, anybit; anybit.QuantConfig()"
    code += "; print({'torch', 'transformers'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_quantizing_a_plain_module_does_not_import_transformers(python):
    code = "import sys, torch, anybit; anybit.quantize(torch.nn.Linear(8, 8))"
    code += "; print('transformers' in sys.modules)"
    assert python(code).stdout == "False\n"


def test_every_public_name_exists():
    assert all(getattr(anybit, name) for name in anybit.__all__)
    with pytest.raises(AttributeError, match="nope"):
        _ = anybit.nope
