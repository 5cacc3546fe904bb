"""What goes into an output folder, through the commands."""

import json
import os
import shutil
import stat
import warnings

import pytest
import torch
from architectures import random_adapter
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from anybit import AnybitError
from anybit.integrations.transformers.models import load_model

PRIVATE = "service-account.json", "hf_token.txt", "train.json"


@pytest.fixture
def source(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "source")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_outputs_hold_all_of_the_model_and_nothing_private(anybit, source, tmp_path):
    for name in PRIVATE:
        (source / name).write_text('{"key": "SECRET"}')
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("Tools")
    (source / "LICENSE").write_text("Terms")
    (source / "README.md").write_text("---\nlicense: mit\n---\nIts own card")
    edit_json(source / "generation_config.json", temperature=0.6)  # and no do_sample
    (data := tmp_path / "data.txt").write_text("One and one make two. " * 20)
    quantized, floats, adapter, merged = (tmp_path / name for name in "qfam")
    before = os.umask(0o022)
    try:
        anybit("quantize", source, "-o", quantized, "--effort", "fast")
        anybit("convert", quantized, "-o", floats, "--to", "float")
        anybit("finetune", source, "--data", data, "-o", adapter, "--steps", 1, "--max-length", 64)
        anybit("merge", source, adapter, "-o", merged, "--data", data)
    finally:
        os.umask(before)
    [cached] = (each.parent for each in tmp_path.glob("cache/*/config.json"))
    for folder in (quantized, floats, adapter, merged, cached):
        for path in (each for each in folder.rglob("*") if each.is_file()):
            assert b"SECRET" not in path.read_bytes(), path
            assert stat.S_IMODE(path.stat().st_mode) == 0o644, path
        card = (folder / "README.md").read_text()
        assert "Made with anybit" in card
        if folder != adapter:
            assert "Its own card" in card and (folder / "LICENSE").read_text() == "Terms"
            assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.6
            assert AutoTokenizer.from_pretrained(folder).chat_template["tool_use"] == "Tools"


def test_tensors_that_the_config_does_not_call_for_are_named(source, quantized_llama):
    for folder in (source, quantized_llama):
        edit_json(folder / "config.json", num_hidden_layers=1)
        with pytest.warns(UserWarning, match=r"call for 9 of its tensors.*layers\.1\.input_layer"):
            load_model(folder)


def test_tensors_that_every_reader_computes_are_not(source):
    state = load_file(path := source / "model.safetensors")
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(9)
    state["mtp.layers.0.fc.weight"] = torch.ones(2, 2)
    state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    save_file(state, path, {"format": "pt"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_model(source)
    assert not [each for each in caught if "does not call for" in str(each.message)]


def test_an_adapter_beside_the_weights_is_applied_as_in_transformers(anybit, source, tmp_path):
    random_adapter(AutoModelForCausalLM.from_pretrained(source), source)
    anybit(
        "quantize", source, "-o", out := tmp_path / "out", "--effort", "fast", "--format", "int8"
    )
    ids = torch.arange(16)[None]
    tuned = AutoModelForCausalLM.from_pretrained(source)(ids).logits
    effect = (load_model(source, without_adapter=True)(ids).logits - tuned).norm()
    assert load_model(source)(ids).logits.equal(tuned)
    assert (load_model(out)(ids).logits - tuned).norm() < effect / 4


def test_an_adapter_beside_the_weights_hides_no_lost_tensor(source):
    random_adapter(AutoModelForCausalLM.from_pretrained(source), source)
    state = load_file(path := source / "model.safetensors")
    save_file({key: state[key] for key in state.keys() - {"model.norm.weight"}}, path)
    with pytest.raises(AnybitError, match=r"model\.norm\.weight is missing"):
        load_model(source)
