import gzip
import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import launching
import pyarrow
import pytest
import torch
import transformers as tf
from architectures import BASE
from peft import PeftModel
from pyarrow import parquet
from safetensors.torch import load_file

from anybit import QuantizedTensor
from anybit.finetune import job
from anybit.finetune.trainer import Trainer

SHORT = "--steps", 12, "--batch-size", 5, "--learning-rate", 5e-3, "--check-every", 4
PROMPT = "Is 77 very odd?"
CHATS = [
    [{"role": "user", "content": f"Is {n} odd?"}, {"role": "assistant", "content": "Maybe so."}]
    for n in range(6)
]


def lines(records):
    return "\n".join(map(json.dumps, records))


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def loss_of(model, folder):
    ids = tf.AutoTokenizer.from_pretrained(folder)(PROMPT + " Maybe so.", return_tensors="pt")
    labels = ids.input_ids.clone()
    labels[:, : len(PROMPT)] = -100
    return model(ids.input_ids, labels=labels).loss.item()


@pytest.mark.parametrize("dora", [(), ("--dora",)])
def test_finetune_then_run_and_merge(anybit, tiny_llama, quantized_llama, sums, tmp_path, dora):
    adapter = tmp_path / "adapter"
    options = "--data", sums, "-o", adapter, "--epochs", 5, "--learning-rate", 1e-2, *dora
    report = json.loads(anybit("finetune", tiny_llama, *options, "--json"))
    assert (report["steps"], report["sequences"], report["held_out_sequences"]) == (25, 39, 2)
    first, last = report["checks"]
    assert last["held_out_loss"] < 0.6 * first["held_out_loss"]
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tiny_llama)
    answers = (
        anybit("run", tiny_llama, "Hi", "--temperature", 0, "--max-tokens", 9, *each)
        for each in ((), ("--adapter", adapter))
    )
    assert len(set(answers)) == 2

    base = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    start = loss_of(base, tiny_llama)
    gain = start - loss_of(PeftModel.from_pretrained(base, adapter), tiny_llama)
    for name, flags, share in (("packed", (), 0.9), ("float", ("--float",), 0.99)):
        command = "merge", tiny_llama, adapter, "-o", tmp_path / name, "--data", sums, *flags
        report = json.loads(anybit(*command, "--json"))
        assert report["kl_divergence"] < (
            1e-6 if flags else 0.1 * report["kl_divergence_without_adapter"]
        )
        merged = tf.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert isinstance(merged.lm_head.weight, QuantizedTensor) != bool(flags)
        assert start - loss_of(merged, tmp_path / name) > share * gain


def test_an_interrupted_run_resumes_to_the_same_adapter(
    anybit, quantized_llama, sums, tmp_path, monkeypatch
):
    command = "finetune", quantized_llama, "--data", sums, *SHORT, "-o"
    whole, step, taken = anybit(*command, tmp_path / "whole"), Trainer.step, []

    def interrupted(self, number, batch):
        taken.append(number)
        if taken == list(range(10)):
            raise InterruptedError
        return step(self, number, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(InterruptedError):
        anybit(*command, tmp_path / "again")
    assert not (tmp_path / "again").exists()
    assert anybit(*command, tmp_path / "again") == whole.replace("whole", "again")
    assert taken[10:] == [8, 9, 10, 11]
    torch.testing.assert_close(
        adapter_of(tmp_path / "again"), adapter_of(tmp_path / "whole"), rtol=0, atol=0
    )


def test_a_run_that_the_release_began_resumes(anybit, chat_llama, tmp_path, monkeypatch):
    """Release 0.1.0 wrote this checkpoint at step 2, for a model whose files' names were hidden."""
    shutil.copytree(Path(__file__).parent / "release_checkpoint", tmp_path / "cache/unfinished")
    (stored,) = map(load_file, tmp_path.glob("cache/unfinished/*/training.safetensors"))
    monkeypatch.setattr(job, "weight_files", lambda folder: [])
    (data := tmp_path / "data.jsonl").write_text(lines({"messages": each} for each in CHATS))
    options = "--data", data, "--steps", 4, "--check-every", 2, "--rank", 1, "--learning-rate", 0.01
    report = json.loads(anybit("finetune", chat_llama, *options, "-o", tmp_path / "a", "--json"))
    losses = [each["held_out_loss"] for each in report["checks"]]
    assert losses[:2] == stored["losses"][:2].tolist() and losses[2] < losses[1]
    assert not list(tmp_path.glob("cache/unfinished/*/training.safetensors"))


def test_the_same_examples_train_the_same_adapter_in_every_form(anybit, chat_llama, tmp_path):
    pairs = [(asked["content"], answer["content"]) for asked, answer in CHATS]
    alpaca = [{"instruction": q, "input": "", "output": a} for q, a in pairs]
    sharegpt = [
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in pairs
    ]
    (tmp_path / "chats.txt").write_text(lines(CHATS))
    (tmp_path / "alpaca.json.gz").write_bytes(gzip.compress(json.dumps(alpaca).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(sharegpt), tmp_path / "sharegpt.parquet")
    (tmp_path / "own.csv").write_text("Ask;Tell\r\n" + "\r\n".join(map(";".join, pairs)))
    flags = "--instruction-column", "ask", "--completion-column", "tell"
    adapters = []
    for name in ("chats.txt", "alpaca.json.gz", "sharegpt.parquet", "own.csv"):
        options = "--data", tmp_path / name, "--steps", 1, *flags * name.endswith(".csv")
        anybit("finetune", chat_llama, *options, "-o", output := tmp_path / f"{name}-adapter")
        adapters.append(adapter_of(output))
    assert any(each.any() for key, each in adapters[0].items() if "lora_B" in key)
    for each in adapters[1:]:
        torch.testing.assert_close(each, adapters[0], rtol=0, atol=0)


def test_a_run_that_makes_the_model_worse_fails_and_keeps_its_adapter(
    anybit, quantized_llama, sums, tmp_path
):
    (other := tmp_path / "other.txt").write_text("QWERTZUIOP" * 5)
    options = "--data", sums, "--held-out", other, "--steps", 6, "--learning-rate", 0.02
    said = anybit("finetune", quantized_llama, *options, "-o", tmp_path / "a", fails=True)
    assert "odd?[[ Maybe so.<end>]]" in said and "held-out loss got worse" in said
    assert adapter_of(tmp_path / "a")


@pytest.mark.parametrize(
    ("losses", "warning"),
    [([2, 2.01], "got worse"), ([2, 1, 1.5], "rose again.*lowest at step 1"), ([2, 1, 1.01], None)],
)
def test_a_lesser_rise_of_the_loss_is_a_warning(losses, warning, tmp_path):
    with pytest.warns(match=warning) if warning else warnings.catch_warnings(action="error"):
        job._judge([job.Check(*each) for each in enumerate(losses)], tmp_path)


def test_an_adapter_can_be_read_by_others_and_run_from_elsewhere(
    anybit, quantized_llama, sums, tmp_path, monkeypatch
):
    monkeypatch.chdir(quantized_llama.parent)
    before = os.umask(0o022)
    try:
        anybit("finetune", quantized_llama.name, "--data", sums, "--steps", 1, "-o", "adapter")
    finally:
        os.umask(before)
    assert all(each.stat().st_mode & 0o044 == 0o044 for each in Path("adapter").iterdir())
    monkeypatch.chdir("adapter")
    options = "Hi", "--temperature", 0, "--max-tokens", 4
    assert anybit("run", ".", *options) == anybit(
        "run", quantized_llama, *options, "--adapter", "."
    )
    shutil.copytree(".", quantized_llama, dirs_exist_ok=True)
    command = "finetune", quantized_llama, "--data", sums, "-o", tmp_path / "second"
    assert "holds an adapter" in anybit(*command, fails=True)


def test_a_mixture_is_tuned_around_its_experts(anybit, tiny_llama, sums, tmp_path):
    config = tf.AutoConfig.for_model(
        "mixtral", **BASE | {"vocab_size": 257, "num_local_experts": 4}
    )
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(model := tmp_path / "mixtral")
    tf.AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(model)
    anybit("finetune", model, "--data", sums, *SHORT, "-o", tmp_path / "adapter")
    assert all(".self_attn." in key for key in adapter_of(tmp_path / "adapter"))
    command = "merge", model, tmp_path / "adapter", "-o", tmp_path / "merged", "--float", "--json"
    assert json.loads(anybit(*command))["kl_divergence"] < 1e-6


def test_mistakes_are_named_before_any_work(anybit, tiny_llama, sums, tmp_path):
    def refusal(*options):
        return anybit("finetune", tiny_llama, "--data", sums, *options, fails=True)

    assert "past the model's context" in refusal("-o", tmp_path / "a", "--max-length", 9999)
    assert "would replace" in refusal("-o", tmp_path, "--force")
    assert "torchrun" in refusal("-o", tmp_path / "a", "--fsdp")
    sums.write_text(sums.read_text() + '\n\n{"prompt": 3')
    assert "line 43 is not valid JSON" in refusal("-o", tmp_path / "a")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("mode", [(), ("--fsdp",)], ids=["ddp", "fsdp"])
def test_two_ranks_match_one(anybit, tiny_llama, sums, tmp_path, mode):
    """The last batch of an epoch has one sequence, so one rank has nothing to do."""
    options = "--steps", 5, "--batch-size", 19, "--learning-rate", 5e-3, "--activations", "float"
    options += ("--embedding-format", "trellis6")
    command = "finetune", tiny_llama, "--data", sums, *options, "--json", "-o"
    alone = json.loads(anybit(*command, tmp_path / "one"))
    words = [*launching.torchrun(2), sys.executable, "-m", "anybit", *command, tmp_path / "two"]
    done = subprocess.run(
        [*map(str, words), *mode],
        capture_output=True, text=True, timeout=400, env=os.environ | launching.LOOPBACK,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(json.loads(done.stdout)["checks"], alone["checks"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    torch.testing.assert_close(
        adapter_of(tmp_path / "two"), adapter_of(tmp_path / "one"), rtol=1e-3, atol=1e-4
    )


@pytest.mark.slow
def test_a_lost_rank_is_an_error(quantized_llama, sums, tmp_path):
    options = "--data", sums, "--steps", 10**6, "--check-every", 2, "-o", tmp_path / "adapter"
    with launching.ranks(
        launching.rank_variables(2), "-m", "anybit", "finetune", quantized_llama, *options
    ) as ranks:
        while not list(tmp_path.glob("cache/unfinished/*/training.safetensors")):
            assert ranks[0].poll() is None, ranks[0].stderr.read()
            time.sleep(0.1)
        ranks[1].kill()
        _, errors = ranks[0].communicate(timeout=60)
    assert ranks[0].returncode == 1
    assert "Another rank was lost" in errors and "Traceback" not in errors
    assert list(tmp_path.glob("cache/unfinished/*/training.safetensors"))
