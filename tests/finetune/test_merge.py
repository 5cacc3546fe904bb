import json
import shutil

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

SHORT = "--steps", 12, "--batch-size", 5, "--learning-rate", 5e-3, "--check-every", 4
PROMPT = "Is 77 very odd?"


def test_merging_into_a_tied_head_leaves_the_embedding(anybit, quantized_llama, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    with pytest.warns(UserWarning, match="tie"):
        tuned = get_peft_model(
            base, LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        )
        tuned.save_pretrained(tmp_path / "adapter")
    command = "merge", quantized_llama, tmp_path / "adapter", "-o", tmp_path / "merged", "--json"
    report = json.loads(anybit(*command))
    assert report["kl_divergence"] < 0.02 * report["kl_divergence_without_adapter"]
    merged = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.get_input_embeddings().weight.equal(base.get_input_embeddings().weight)


def test_an_adapter_that_does_not_fit_is_refused(anybit, quantized_llama, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "good")
    tensors = load_file(tmp_path / "good/adapter_model.safetensors")
    key = next(iter(tensors))

    def refusal(tensors=tensors, **changes):
        folder = shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return anybit("merge", quantized_llama, folder, "-o", tmp_path / "merged", fails=True)

    assert "lacks" in refusal({name: each for name, each in tensors.items() if name != key})
    assert "no place" in refusal(tensors | {key.replace("q_proj", "k_proj"): torch.ones(8, 72)})
    assert "NaN" in refusal(tensors | {key: tensors[key] / 0})
    assert "does not fit" in refusal(r=4)
    assert "IA3" in refusal(peft_type="IA3")
    assert "pissa" in refusal(init_lora_weights="pissa")
    assert not (tmp_path / "merged").exists()
