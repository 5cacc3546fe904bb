"""A PEFT that has changed breaks only what anybit adds to it."""

import importlib
import inspect
import sys
from importlib.metadata import version

import pytest
import torch
from architectures import random_model
from peft import LoraConfig, get_peft_model, peft_model
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import transformers_weight_conversion as conversion
from peft.utils.other import ModulesToSaveWrapper

import anybit
from anybit.import_hook import import_after
from anybit.integrations.peft import patches, wrapping

pytestmark = pytest.mark.filterwarnings("ignore:The fit is unweighted")

PATCHED = [
    (BaseTuner, "inject_adapter"),
    (BaseTuner, "merge_and_unload"),
    (ModulesToSaveWrapper, "update"),
    (peft_model, "get_peft_model_state_dict"),
    (conversion, "convert_peft_config_for_transformers"),
    (conversion, "convert_peft_adapter_state_dict_for_transformers"),
]


@pytest.fixture
def patch_without(monkeypatch):
    """Patches PEFT afresh while one function is away, or has another in its place."""

    def patch(owner, name, other=None):
        monkeypatch.setattr(wrapping, "_misfits", {})
        for each in PATCHED:
            monkeypatch.setattr(*each, inspect.unwrap(getattr(*each)))
        with monkeypatch.context() as renamed:
            renamed.setattr(owner, name, other)
            if not other and owner is not ModulesToSaveWrapper:  # which would inherit one
                renamed.delattr(owner, name)
            importlib.reload(patches)

    return patch


def adapted(model):
    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    return get_peft_model(model, settings).merge_and_unload()(torch.tensor([[1, 2]]))


@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_a_renamed_function_fails_only_anybits_feature(patch_without, owner, name):
    patch_without(owner, name)
    adapted(random_model("llama", layers=1))
    if owner is conversion:
        adapted(anybit.quantize(random_model("llama", layers=1)))
    wanted = f"anybit {anybit.__version__} cannot adapt .* PEFT {version('peft')}: .*{name}"
    with pytest.raises(anybit.AnybitError, match=wanted):
        adapted(anybit.quantize(random_model("mixtral", layers=1)))


def test_a_renamed_argument_is_noticed_too(patch_without):
    patch_without(BaseTuner, "inject_adapter", lambda self, network, adapter_name: None)
    with pytest.raises(anybit.AnybitError, match="inject_adapter takes no model"):
        adapted(anybit.quantize(random_model("llama", layers=1)))


def test_a_renamed_class_is_named_with_the_versions(monkeypatch):
    from anybit.integrations import peft

    monkeypatch.delattr("peft.tuners.lora.layer.ParamWrapper")
    for name in ("experts", "layers"):
        monkeypatch.delitem(sys.modules, f"{peft.__name__}.{name}", raising=False)
        monkeypatch.delattr(peft, name, raising=False)
    adapted(random_model("llama", layers=1))
    with pytest.raises(anybit.AnybitError, match=f"PEFT {version('peft')}: .*ParamWrapper"):
        adapted(anybit.quantize(random_model("llama", layers=1)))


def test_an_integration_that_raises_does_not_break_its_librarys_import(tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text("__version__ = '9.1'")
    (tmp_path / "its_integration.py").write_text("import some_library; some_library.gone")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    import_after("some_library", "its_integration")
    with pytest.warns(UserWarning, match=f"some_library 9.1 and anybit {anybit.__version__}"):
        assert importlib.import_module("some_library").__version__ == "9.1"
