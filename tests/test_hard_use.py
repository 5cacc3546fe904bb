"""Commands that write a folder are killed midway, run out of disk, and race each other."""

import itertools
import json
import multiprocessing
import os
import signal
import sys

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

from anybit.checkpoint.staging import recover
from anybit.cli import main

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has used torch"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]

COMMANDS = {
    "quantize": "quantize {float} --effort fast",
    "convert": "convert {quantized} --to float",
    "merge": "merge {quantized} {adapter} --data {data}",
    "finetune": "finetune {quantized} --data {data} --max-length 16 --steps 2 --check-every 1",
}


@pytest.fixture
def command(request, tiny_llama, quantized_llama, tmp_path):
    (data := tmp_path / "data.txt").write_text("So many words, and then some more of them. " * 2)
    model = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    names = {"float": tiny_llama, "quantized": quantized_llama, "adapter": adapter, "data": data}
    return [each.format(**names) for each in COMMANDS[request.param].split()]


def start(words, prepare=lambda: None):
    def run():
        torch.set_num_threads(1)  # a fork loses the pool
        prepare()
        os._exit(main([str(each) for each in words]))

    (child := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    return child


def finish(child):
    child.join(200)
    return child.exitcode


def contents(folder):
    """PEFT writes its sets in any order."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return {
        name: sorted(data) if "adapter_config" in name else data for name, data in files.items()
    }


def kill_at(moment):
    """Dies just before that many files have been flushed for the first time, or renamed."""
    events, flush = itertools.count(), os.fsync

    def die_in_turn():
        if next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def first_flush(file):
        os.fsync = flush
        die_in_turn()

    def on_event(name, arguments):
        if name == "os.rename":
            die_in_turn()

    os.fsync = first_flush
    sys.addaudithook(on_event)


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_a_kill_at_any_moment_leaves_the_old_output_or_the_new(command, tmp_path):
    assert finish(start([*command, "-o", tmp_path / "whole"])) == 0
    notes = {"notes.txt": b"no part of the model"}
    old = notes | {"model.safetensors": b"an earlier result"}
    new = notes | contents(tmp_path / "whole")
    for moment in itertools.count():
        (output := tmp_path / str(moment) / "output").mkdir(parents=True)
        for name, data in old.items():
            (output / name).write_bytes(data)
        code = finish(start([*command, "-o", output, "--force"], lambda at=moment: kill_at(at)))
        if code == 0:
            break
        assert code == -signal.SIGKILL
        recover(output.parent)  # as the next run does
        assert contents(output) in (old, new) and list(output.parent.iterdir()) == [output]
    assert moment >= 3 and contents(output) == new


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_a_full_disk_is_named_and_loses_nothing(command, tmp_path, capfd):
    import resource

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    (output := tmp_path / "place" / "output").mkdir(parents=True)
    (output / "kept").write_text("old")
    capfd.readouterr()
    assert finish(start([*command, "-o", output, "--force"], fill_disk)) == 1
    errors = capfd.readouterr().err
    assert "space" in errors and "Traceback" not in errors
    assert contents(output) == {"kept": b"old"}
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_of_two_runs_for_one_output_one_wins_whole(command, tmp_path, capfd):
    assert finish(start([*command, "-o", tmp_path / "whole"])) == 0
    rivals = [start([*command, "-o", tmp_path / "output"]) for _ in range(2)]
    assert sorted(map(finish, rivals)) == [0, 1]
    assert "Traceback" not in capfd.readouterr().err
    assert contents(tmp_path / "output") == contents(tmp_path / "whole")


def test_two_runs_fill_one_cache_together(tiny_llama, tmp_path, capfd):
    rivals = [start(["run", tiny_llama, "Hi", "--max-tokens", 2]) for _ in range(2)]
    assert list(map(finish, rivals)) == [0, 0]
    (config,) = (tmp_path / "cache").glob("*/config.json")
    assert json.loads(config.read_text())["quantization_config"]
    assert capfd.readouterr().err.count(" to any4, into ") == 1
