"""Models that are split between real processes, against one process."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from architectures import random_adapter, random_model, with_quantized_experts
from foreign import gptq_model
from launching import rank_variables, ranks

import anybit
from anybit import AnybitError, Engine, EngineConfig

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

WORKER = Path(__file__).with_name("split_worker.py")
TENSOR, PIPELINE = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
MODELS = ("llama-biases", "gemma3", "phi3", "gpt2", "mixtral", "float", "text", "gptq")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llama, _quantized_llama):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("split")
    formats = {"*.0.mlp.*": "trellis3", "*.0.*": "nf4", "*.1.mlp.*": "int5"}
    for name in MODELS[:4]:
        model = random_model(name, layers=2)
        targets = ["c_attn", "c_proj", "lm_head"] if name == "gpt2" else "all-linear"
        random_adapter(model, folder / name / "lora", use_dora=True, target_modules=targets)
        config = anybit.QuantConfig("trellis4" if name == "phi3" else "any4", overrides=formats)
        anybit.quantize(model, config).save_pretrained(folder / name)
    shutil.move(
        with_quantized_experts("mixtral", folder / "experts", layers=2)[0], folder / "mixtral"
    )
    model = random_model("gpt2")
    random_adapter(model, folder / "float/lora", use_dora=True)
    model.save_pretrained(folder / "float")
    shutil.copytree(_quantized_llama, folder / "text")
    _, model = gptq_model(tiny_llama, folder / "gptq")  # whose columns are permuted
    random_adapter(model, folder / "gptq/lora", use_dora=True)
    return folder


def case(folder, name, split, backend="cpu"):
    adapters = {"it": str(folder / name / "lora")} if (folder / name / "lora").exists() else {}
    device = None if backend == "triton" else "cpu"
    return str(folder / name), {"adapters": adapters, "device": device} | split, backend


def launch(count, cases, folder):
    """For each case, each rank's result."""
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, WORKER, folder / "cases.json", json.dumps(rank_variables(count))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    found = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(count)]
    return {name: [each[name] for each in found] for name in cases}


@pytest.fixture(scope="module")
def results(folder):
    cases = {
        f"{name} {key} {backend}": case(folder, name, {key: 2}, backend)
        for name in MODELS
        for key in (*TENSOR, *PIPELINE)
        for backend in ("cpu", "reference")
    }
    for rank in (0, 1):
        shutil.copytree(folder / "text", folder / f"lacking{rank}")
        shutil.copytree(folder / ("text", "phi3")[rank], folder / f"unlike{rank}")
    (folder / "lacking1/model.safetensors").unlink()
    odd = {
        "lacking": case(folder, "lackingRANK", TENSOR),
        "unlike": case(folder, "unlikeRANK", TENSOR),
        "draft": case(folder, "text", PIPELINE | {"draft_model": str(folder / "text")}),
    }
    return launch(2, odd | cases, folder)


@pytest.fixture
def compare(folder, use_backend):
    def compare(found, name, backend="cpu", tolerance=0, **settings):
        use_backend(backend)
        alone = runpy.run_path(WORKER)["run"](*case(folder, name, settings, backend))
        for each in found:
            assert "error" not in each, each["error"]
            assert (each["tokens"], each["streamed"]) == (alone["tokens"], alone["streamed"])
            ours, theirs = torch.tensor(each["chances"]), torch.tensor(alone["chances"])
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
        assert found[0]["image"] == pytest.approx(alone["image"], abs=tolerance, rel=0)
        return [each["bytes"] / alone["bytes"] for each in found]

    return compare


@pytest.mark.parametrize("key", [*TENSOR, *PIPELINE])
@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_hold_a_part_each_and_give_one_processs_logits(name, key, results, compare):
    shares = compare(results[f"{name} {key} cpu"], name)
    assert max(shares) < 0.8 or name in ("gpt2", "float")  # which are mostly positions
    assert key in TENSOR or sum(shares) == pytest.approx(1)
    compare(results[f"{name} {key} reference"], name, "reference", tolerance=0.003)


def test_a_draft_model_runs_on_the_first_rank(results, compare):
    compare(results["draft"], "text")
    (first, second), (plain, _) = results["draft"], results["text pipeline_parallel cpu"]
    assert first["drafted"] > 0 == second["drafted"] and first["steps"] < plain["steps"]


def test_a_closed_engine_leaves_no_threads_of_its_groups(results):
    """Those of the default group stay."""
    assert len({each["threads"] for ranks in results.values() for each in ranks}) == 1


def test_a_failure_to_load_reaches_every_rank(results):
    first, second = (each["error"] for each in results["lacking"])
    assert first == f"Rank 1 cannot load the model. {second}" and "no model.safetensors" in second
    assert all("different models or configs" in each["error"] for each in results["unlike"])


@pytest.mark.slow
def test_four_ranks_split_both_ways(folder, compare):
    found = launch(4, {"both": case(folder, "gemma3", TENSOR | PIPELINE)}, folder)
    assert max(compare(found["both"], "gemma3")) < 0.45


@pytest.mark.gpu
def test_two_ranks_on_gpus_which_may_be_one_card(folder, compare):
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    names = [(name, key) for name in ("gemma3", "gpt2", "mixtral") for key in (*TENSOR, *PIPELINE)]
    small = {"kv_cache_bytes": 2**22, "activations": "float"}
    cases = {f"{n} {key}": case(folder, n, {key: 2} | small, "triton") for n, key in names}
    for label, found in launch(2, cases, folder).items():
        compare(found, label.split()[0], "triton", tolerance=0.05, **small)


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        (
            "llama",
            {"tensor_parallel": 4},
            "4 attention heads and 2 key-value heads. Use one of: 1, 2.",
        ),
        ("gpt2", {"tensor_parallel": 3}, "Use one of: 1, 2, 4."),
        ("qwen3-moe", TENSOR, "5 experts. Use one of: 1."),
        ("llama", PIPELINE, "pipeline_parallel is 2, .* 3 layers. Use one of: 1, 3."),
        ("llama", TENSOR, "torchrun --nproc-per-node 2"),
    ],
)
def test_a_split_that_cannot_run_is_refused_with_those_that_can(name, split, message, tmp_path):
    random_model(name).config.save_pretrained(tmp_path)
    with pytest.raises(AnybitError, match=message):
        Engine.from_pretrained(tmp_path, EngineConfig(**split))


SCRIPT = """
import os, sys, anybit
config = anybit.EngineConfig(tensor_parallel=2, rank_timeout_seconds=4)
engine, rank = anybit.Engine.from_pretrained(sys.argv[1], config), os.environ["RANK"]
def attempt(prompt):
    try:
        print(len(engine.generate(prompt, anybit.SamplingParams(max_tokens=3))), flush=True)
    except anybit.AnybitError as error:
        print(error, flush=True)
attempt("")
attempt("rank " + rank)
input()
attempt("a")
attempt("a")
"""


OWN_GROUP = """
import sys, anybit, torch.distributed as dist
dist.init_process_group("gloo")
engine = anybit.Engine.from_pretrained(sys.argv[1], anybit.EngineConfig(pipeline_parallel=2))
if dist.get_rank() == 0:
    print(engine.generate("a", anybit.SamplingParams(max_tokens=8))[0].token_ids)
dist.barrier()
dist.destroy_process_group()
"""


def test_a_script_may_own_the_process_group_and_call_from_one_rank(_quantized_llama):
    engine = Engine.from_pretrained(_quantized_llama)
    (alone,) = engine.generate("a", anybit.SamplingParams(max_tokens=8))
    with ranks(rank_variables(2), "-c", OWN_GROUP, _quantized_llama) as started:
        outputs = [each.communicate(timeout=120) for each in started]
    assert [out for out, _ in outputs] == [f"{alone.token_ids}\n", ""]
    assert not any(each.returncode for each in started), outputs
    assert "lost another rank" not in str(outputs)


@pytest.mark.parametrize(("lost", "how"), [(1, "SIGSTOP"), (0, "SIGKILL")])
def test_a_lost_rank_is_an_error_and_no_hang(lost, how, _quantized_llama):
    with ranks(rank_variables(2), "-c", SCRIPT, _quantized_llama) as started:
        assert all("prompt is empty" in each.stdout.readline() for each in started)
        assert started[0].stdout.readline() == "1\n"
        assert "Rank 0 was given other prompts" in started[1].stdout.readline()
        started[lost].send_signal(getattr(signal, how))
        out, err = started[1 - lost].communicate("\n", timeout=120)
        assert out.count("has lost another rank") == 2 and not started[1 - lost].returncode, err
