import copy
import errno
import os
import tempfile
import weakref
from pathlib import Path

import filelock
import pytest
import torch
import transformers
from oracle import relative_error
from torch import nn

import anybit
from anybit import QuantConfig
from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.measure.accuracy import logits_of, score
from anybit.quantization import efforts
from anybit.quantization.calibration import sampling
from anybit.quantization.plan import Target
from anybit.quantization.statistics import hessians
from anybit.quantization.workspace import Workspace

pytestmark = pytest.mark.usefixtures("little_calibration")


def divergence(model, original):
    """On text that the original writes, from openings that calibration does not use."""
    torch.manual_seed(1)
    starts = torch.randint(1, 200, (12, 2))
    ids = original.generate(starts, do_sample=True, top_k=0, min_new_tokens=60, max_new_tokens=60)
    return score(list(ids), logits_of(model), logits_of(original)).kl_divergence


def unfinished():
    return [each for each in Path(os.environ["ANYBIT_CACHE"]).glob("unfinished/*") if each.is_dir()]


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def test_each_effort_is_more_accurate_than_the_last(tiny_llama):
    original = load_model(tiny_llama)
    fast, balanced, best = (
        divergence(load_model(tiny_llama, quantize=QuantConfig("any2", effort=effort)), original)
        for effort in ("fast", "balanced", "best")
    )
    assert best < balanced < fast
    assert not unfinished()


def test_every_way_in_gives_the_same_weights(tiny_llama, tmp_path):
    config = QuantConfig(bits=5, effort="balanced")
    loaded = load_model(tiny_llama, quantize=config)
    quantize_to_folder(str(tiny_llama), tmp_path / "out", config)
    assert same_weights(loaded, load_model(tmp_path / "out"))
    with torch.inference_mode():
        assert same_weights(loaded, anybit.quantize(load_model(tiny_llama), config))


@pytest.fixture(scope="module")
def cache():
    return {}


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each not in ("hessian-9", "rounded-7")))
        for each in (
            *("proxy", "text-0", "sensitivity", "hessian-9", "costs-5", "rounded-7", "distilled"),
        )
    ],
)
def test_an_interrupted_run_resumes_to_the_same_result(
    tiny_llama, monkeypatch, capsys, step, cache
):
    settings = {"effort": "best", "family": "table"} if step == "distilled" else {}
    config = QuantConfig(bits=4, **{"effort": "balanced"} | settings)
    if config not in cache:
        cache[config] = anybit.quantize(load_model(tiny_llama), config)
    store, stored, model = Workspace.store, [], load_model(tiny_llama)

    def interrupt(self, name, tensors):
        store(self, name, tensors)
        stored.append(name)
        if name.startswith(step) and sum(each.startswith(step) for each in stored) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "store", interrupt)
    with pytest.raises(KeyboardInterrupt):
        anybit.quantize(model, config)
    assert same_weights(model, load_model(tiny_llama))
    before = len(stored)
    anybit.quantize(model, config)
    assert same_weights(model, cache[config]) and "Resuming" in capsys.readouterr().err
    repeats = set(stored[:before]) & set(stored[before:])
    assert all(each.startswith(("sensitivity", "distilled")) for each in repeats)


def test_a_damaged_step_is_done_again_and_other_weights_start_afresh(monkeypatch):
    layer, batches, config = (
        nn.Linear(64, 16),
        [torch.randn(99, 64)],
        QuantConfig(effort="balanced"),
    )
    expected = anybit.quantize(copy.deepcopy(layer), config, calibration=batches)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("anybit.quantization.writer.install", lambda *_: 1 / 0)
        anybit.quantize(layer, config, calibration=batches)
    other = nn.Linear(64, 16)
    weight = other.weight.data
    assert relative_error(anybit.quantize(other, config, calibration=batches).weight, weight) < 0.1
    for path in unfinished()[0].glob("[hrp]*.*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert same_weights(anybit.quantize(layer, config, calibration=batches), expected)


def test_an_unwritable_cache_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYBIT_CACHE", str(tmp_path / "file"))
    with pytest.raises(anybit.AnybitError, match=r"[Ss]et ANYBIT_CACHE"):
        anybit.quantize(
            nn.Linear(8, 8), QuantConfig(effort="balanced"), calibration=[torch.ones(8)]
        )


def test_only_one_blocks_weights_and_hessians_are_in_float_at_once(tiny_llama, monkeypatch):
    weights, sums, most = weakref.WeakSet(), weakref.WeakSet(), {"weights": 0, "sums": 0}
    read, start = Target.read, hessians.OuterSum.__init__

    class Held:
        pass

    def counted_read(self):
        weight = read(self)
        weight.held = Held()
        weights.add(weight.held)
        most["weights"] = max(most["weights"], len(weights))
        return weight

    def counted_start(self, *args):
        start(self, *args)
        sums.add(self)
        most["sums"] = max(most["sums"], len(sums))

    monkeypatch.setattr(Target, "read", counted_read)
    monkeypatch.setattr(hessians.OuterSum, "__init__", counted_start)
    load_model(tiny_llama, quantize=QuantConfig(effort="balanced"))
    assert (
        1 <= most["weights"] <= 2 and 7 <= most["sums"] <= 8
    )  # of 15; the last block has the head


@pytest.mark.parametrize(
    ("kind", "route"), [("gpt2", "native"), ("opt", "traced"), ("falcon", "eager")]
)
def test_other_architectures_write_their_own_calibration(tiny_llama, monkeypatch, kind, route):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 257}
    extra = {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.1} if kind == "opt" else {}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **extra, initializer_range=0.1, bos_token_id=0, eos_token_id=0
    )
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokenizer, used = transformers.AutoTokenizer.from_pretrained(tiny_llama), []
    if route == "eager":
        monkeypatch.setattr(sampling, "_architecture", lambda *_: None)
    eager = sampling._sample_eagerly
    monkeypatch.setattr(sampling, "_sample_eagerly", lambda *a: used.append(1) or eager(*a))
    fast, balanced = (
        anybit.quantize(
            copy.deepcopy(original), QuantConfig("int3", effort=each), tokenizer=tokenizer
        )
        for each in ("fast", "balanced")
    )
    assert bool(used) == (route == "eager")
    assert divergence(balanced, original) < divergence(fast, original)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(96, 96)
        self.experts = nn.ModuleList(nn.Linear(96, 32) for _ in range(3))

    def forward(self, x):
        x = self.first(x).relu_()
        return self.experts[0](x) + self.experts[1](x[:0]).sum()


@pytest.mark.parametrize(
    "settings", [{"format": "int3"}, {"format": "any3", "effort": "best"}, {"bits": 5}]
)
def test_batches_serve_any_module_and_an_unreached_expert_gets_a_sound_fit(settings):
    original, mixing = Routed(), torch.randn(12, 96)
    *batches, x = (torch.randn(200, 12) @ mixing + 0.1 * torch.randn(200, 96) for _ in range(9))
    fast, calibrated = (
        anybit.quantize(copy.deepcopy(original), QuantConfig(**each), calibration=iter(batches))
        for each in (settings | {"effort": "fast"}, {"effort": "balanced"} | settings)
    )
    assert relative_error(calibrated(x), original(x)) < 0.7 * relative_error(fast(x), original(x))
    for index in (1, 2):
        assert (
            relative_error(calibrated.experts[index].weight, original.experts[index].weight) < 0.2
        )


@pytest.mark.parametrize(
    ("format", "distils"), [("int3", True), ("trellis3", False), ("mx4", False)]
)
def test_best_distils_only_what_it_can_train(monkeypatch, format, distils):
    runs = []
    monkeypatch.setattr(
        "anybit.quantization.efforts.distil", lambda *given: runs.append(1) or given[2]
    )
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    config = QuantConfig(format, effort="best", overrides={"1": "any4"})
    anybit.quantize(model, config, calibration=list(torch.randn(4, 99, 64)))
    assert bool(runs) == distils


@pytest.mark.slow
def test_best_distils_on_other_text_than_the_rounding_saw(tiny_llama, monkeypatch):
    texts, collect = [], efforts.collect_hessians

    def note(batches):
        texts.append({tuple(each["input_ids"][0].tolist()) for each in batches})

    monkeypatch.setattr(efforts, "collect_hessians", lambda *a: note(a[2]) or collect(*a))
    monkeypatch.setattr(efforts, "distil", lambda *a: note(a[4]) or a[2])
    load_model(tiny_llama, quantize=QuantConfig("int4", effort="best"))
    rounded_on, distilled_on = texts
    assert len(distilled_on) >= 16 and not rounded_on & distilled_on


def test_without_any_calibration_balanced_warns_and_best_refuses():
    with pytest.warns(UserWarning, match="is unweighted"):
        anybit.quantize(nn.Linear(8, 8), QuantConfig(effort="balanced"))
    with pytest.raises(anybit.AnybitError, match="'best' needs `calibration`"):
        anybit.quantize(nn.Linear(8, 8), QuantConfig(effort="best"))


def test_a_nan_in_a_batch_is_reported():
    batches = [torch.ones(4, 8), torch.full((4, 8), torch.nan)]
    with pytest.warns(UserWarning, match="NaN or infinite values in weight"):
        layer = anybit.quantize(
            nn.Linear(8, 8), QuantConfig(effort="balanced"), calibration=batches
        )
    assert layer.weight.isfinite().all()


def test_a_model_that_cannot_run_the_builtin_text_is_fitted_unweighted(tiny_llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    with pytest.warns(UserWarning) as caught:
        layer = anybit.quantize(
            nn.Linear(8, 8), QuantConfig(effort="balanced"), tokenizer=tokenizer
        )
    assert "unweighted" in str(caught[-1].message) and layer.weight.format == "any4"


def test_running_out_of_memory_is_an_error_and_never_an_unweighted_fit(tiny_llama):
    model = load_model(tiny_llama)
    model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(anybit.AnybitError, match="ran out of memory"):
        anybit.quantize(model)


def test_a_full_temporary_folder_is_an_error_and_leaves_no_model(tiny_llama, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryDirectory", full)
    with pytest.raises(anybit.AnybitError, match="No space left"):
        quantize_to_folder(str(tiny_llama), tmp_path / "out", QuantConfig())
    assert not (tmp_path / "out").exists()


def test_a_workspace_from_another_version_is_not_taken_for_ours(monkeypatch, capsys):
    layer, batches = nn.Linear(64, 16), [torch.randn(99, 64)]
    config = QuantConfig(effort="balanced")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("anybit.quantization.efforts._WORKSPACE_VERSION", 1)
        patch.setattr("anybit.quantization.writer.install", lambda *_: 1 / 0)
        anybit.quantize(layer, config, calibration=batches)
    anybit.quantize(layer, config, calibration=batches)
    assert "Resuming" not in capsys.readouterr().err and len(unfinished()) == 1


def test_a_lock_that_fails_stops_the_run(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with pytest.raises(anybit.AnybitError, match="cannot be locked"):
        anybit.quantize(
            nn.Linear(8, 8), QuantConfig(effort="balanced"), calibration=[torch.ones(8)]
        )
