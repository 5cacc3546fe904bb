"""`anybit merge --to` refuses before it merges, and only what the merged model cannot do."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import transformers as tf
from every_model import save_small_model
from peft import LoraConfig, get_peft_model

from anybit.checkpoint.adapter import Adapter
from anybit.checkpoint.tensors import TensorFiles, weight_files
from anybit.finetune.merging import base
from anybit.finetune.merging.outline import write_outline


def save_adapter(model, folder, vocabulary=None, **settings):
    plain = tf.AutoModelForCausalLM.from_pretrained(model)
    plain.resize_token_embeddings(vocabulary, mean_resizing=False)
    tuned = get_peft_model(plain, LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    for each in filter(lambda each: each.requires_grad, tuned.parameters()):
        each.data.normal_(std=0.1)
    tuned.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("merging")
    save_small_model("llama", root / "model", num_hidden_layers=1, tie_word_embeddings=True)
    return root / "model", save_adapter(root / "model", root / "adapter")


@pytest.fixture
def refusal(anybit, monkeypatch, tmp_path):
    def run(model, adapter, options):
        monkeypatch.setattr(base, "load_base", lambda *_: pytest.fail("It began to merge."))
        error = anybit(
            "merge", model, adapter, "-o", tmp_path / "out/a", *options.split(), fails=True
        )
        assert not list(tmp_path.glob("out/*"))
        return error

    return run


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--to gguf --skip ffn_dwn", "Did you mean 'ffn_down'"),
        ("--to gguf --embedding-format Q6_K", "rows have 64 weights"),
        ("--to gguf --size 1000", "smallest possible size"),
        ("--to mlx --group-size 128", "not groups of 128"),
        ("--to compressed-tensors --override q_proj=int8", "must have the same format"),
    ],
)
def test_options_are_refused_before_the_merge(refusal, saved, options, message):
    assert re.search(message, refusal(*saved, options))


@pytest.mark.parametrize("options", ["--to gguf", "--to gguf --float"])
def test_so_is_a_tokenizer_that_the_adapter_brings(refusal, saved, options, tmp_path):
    model, adapter = saved[0], shutil.copytree(saved[1], tmp_path / "adapter")
    tokenizer = json.loads((model / "tokenizer.json").read_text("utf-8"))
    tokenizer["normalizer"] = {"type": "Lowercase"}
    (adapter / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "name for this tokenizer" in refusal(model, adapter, options)


@pytest.mark.parametrize(("options", "room"), [("--effort fast", 1.05), ("--float", 1.5)])
def test_so_is_a_disk_too_small_for_floats_and_file(refusal, saved, options, room, monkeypatch):
    free = int((saved[0] / "model.safetensors").stat().st_size * room)  # which would hold the file
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert "of disk" in refusal(*saved, f"--to gguf {options}")


def test_a_quantized_model_is_checked_too(refusal, quantized_llama, tiny_llama, tmp_path):
    adapter = save_adapter(tiny_llama, tmp_path / "adapter")
    assert "Did you mean 'mlp'" in refusal(quantized_llama, adapter, "--to mlx --skip mpl")


@pytest.mark.filterwarnings("ignore")  # PEFT's, of tied layers
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"vocabulary": 330}),
        ("llama", {"target_modules": ["lm_head"]}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
                ("llama", {"trainable_token_indices": [9]}),
                ("mixtral", {}),
                ("gemma4_text", {}),
            ]
        ),
    ],
)
def test_the_outline_has_the_merged_models_tensors(anybit, kind, settings, tmp_path):
    save_small_model(kind, model := tmp_path / "model", tie_word_embeddings=True)
    adapter = save_adapter(model, tmp_path / "adapter", **settings)
    anybit("merge", model, adapter, "-o", tmp_path / "merged", "--float")
    write_outline(tmp_path / "outline", model, Adapter(adapter))
    ours, merged = (TensorFiles(weight_files(tmp_path / each)) for each in ("outline", "merged"))
    assert {key: ours.shape(key) for key in ours} == {key: merged.shape(key) for key in merged}
