"""Whether a model is the one that an adapter was trained on."""

import copy
import json
import shutil
import warnings

import pytest
import torch
from architectures import random_model
from safetensors.torch import save_file

import anybit
from anybit.checkpoint.adapter import Adapter
from anybit.checkpoint.adapter_base import check_base
from anybit.checkpoint.card import write_card

COMMIT = "0123456789" * 4


def snapshot(name):
    return f"hub/models--{name.replace('/', '--')}/snapshots/{COMMIT}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("bases"), random_model("llama", 1)
    for name in ("base", "Tiny-1B", snapshot("acme/Tiny-1B"), snapshot("acme/Tiny-1B-Chat")):
        model.save_pretrained(root / name)
    shutil.copytree(root / "base", root / "renamed")
    (refs := root / "hub/models--acme--Tiny-1B/refs").mkdir()
    (refs / "main").write_text(COMMIT)
    copy.deepcopy(model).bfloat16().save_pretrained(root / "halved")
    anybit.quantize(copy.deepcopy(model), anybit.QuantConfig("int2")).save_pretrained(
        root / "small"
    )
    shutil.copytree(root / "small", root / "acme--Tiny-1B-any4-0123456789abcdef")
    write_card(shutil.copytree(root / "small", root / "carded"), root / snapshot("acme/Other"))
    model.model.norm.weight.data += 0.05
    model.save_pretrained(root / "tuned")
    random_model("llama", 1).save_pretrained(root / "elsewhere/base")
    gpt2 = random_model("gpt2", 1)
    gpt2.save_pretrained(root / "gpt2")
    anybit.quantize(gpt2).save_pretrained(root / "packed")
    return root


@pytest.fixture
def doubt(root, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
    save_file({"lm_head.lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")

    def doubt(trained_on, model):
        name = trained_on and trained_on.replace("ROOT", str(root))
        settings = {"peft_type": "LORA", "base_model_name_or_path": name}
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        with warnings.catch_warnings(record=True, action="always") as said:
            check_base(Adapter(tmp_path), root / model)
        return str(said[0].message) if said else None

    return doubt


@pytest.mark.parametrize(
    ("trained_on", "model"),
    [
        ("ROOT/base", "base"),
        ("ROOT/base", "renamed"),
        ("ROOT/base", "halved"),
        ("ROOT/base", "small"),
        ("ROOT/small", "base"),
        ("ROOT/gpt2", "packed"),
        ("acme/Tiny-1B", snapshot("acme/Tiny-1B")),
        ("acme/Tiny-1B", "Tiny-1B"),
        ("acme/Tiny-1B", "renamed"),  # by the weights in the Hub's cache
        ("acme/Other", "carded"),
        ("mirror/tiny-1b", "acme--Tiny-1B-any4-0123456789abcdef"),
        ("unsloth/Meta-Tiny-1B-bnb-4bit", snapshot("acme/Tiny-1B")),
        ("/content/drive/tiny_1b/", snapshot("acme/Tiny-1B")),
        (r"C:\models\Tiny-1B", "Tiny-1B"),
        (f"/home/them/{snapshot('acme/Other')}", "carded"),
    ],
)
def test_a_copy_of_the_base_passes_unsaid(trained_on, model, doubt):
    assert doubt(trained_on, model) is None


@pytest.mark.parametrize(
    ("trained_on", "model", "message"),
    [
        (None, "base", "does not name its base"),
        ("/on/another/machine", "base", "cannot tell"),
        ("others/Tiny-2B", snapshot("acme/Tiny-1B"), "cannot tell"),
        ("acme/Tiny-1B-FP8-dynamic", snapshot("acme/Tiny-1B"), "cannot tell"),
        ("x" * 5000 + "\0", "base", "cannot tell"),
        ("ROOT/base", "tuned", "whose weights differ"),
        ("ROOT/small", "tuned", "whose weights differ"),
    ],
    ids=range(7),
)
def test_what_cannot_be_known_is_said(trained_on, model, message, doubt):
    assert message in doubt(trained_on, model)


@pytest.mark.parametrize(
    ("trained_on", "model"),
    [
        ("ROOT/base", "elsewhere/base"),
        ("ROOT/elsewhere/base", "small"),
        ("acme/Tiny-1B", "elsewhere/base"),
        ("acme/Tiny-1B-Base", snapshot("acme/Tiny-1B-Chat")),
        ("acme/Other-Chat", "carded"),
    ],
)
def test_another_model_is_refused(trained_on, model, doubt):
    with pytest.raises(anybit.AnybitError, match=r"trained on .* is another model"):
        doubt(trained_on, model)
