import sys
import time

import pytest
import torch
import transformers
from torch import nn

import anybit
from anybit import measure

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.mark.parametrize(
    ("kind", "blocks", "attention", "mlp"),
    [
        ("llama", "model.layers", "self_attn", "mlp"),
        ("qwen2", "model.layers", "self_attn", "mlp"),
        ("mixtral", "model.layers", "self_attn", "mlp"),
        ("opt", "model.decoder.layers", "self_attn", None),
        ("bloom", "transformer.h", "self_attention", "mlp"),
        ("mpt", "transformer.blocks", "attn", "ffn"),
        ("falcon", "transformer.h", "self_attention", "mlp"),
        ("gpt2", "transformer.h", "attn", "mlp"),
        ("gpt_bigcode", "transformer.h", "attn", "mlp"),
        ("gpt_neox", "gpt_neox.layers", "attention", "mlp"),
        ("llava", "model.language_model.layers", "self_attn", "mlp"),
        ("t5", "decoder.block", "layer.0", "layer.2"),
    ],
)
def test_a_decoders_parts_are_found(kind, blocks, attention, mlp):
    settings, auto = SMALL, transformers.AutoModelForCausalLM
    if kind == "llava":
        vision = SMALL | {
            "model_type": "clip_vision_model",
            "hidden_size": 64,
            "num_hidden_layers": 5,
        }
        settings = {"text_config": SMALL | {"model_type": "llama"}, "vision_config": vision}
        auto = transformers.AutoModelForImageTextToText
    elif kind == "t5":
        settings, auto = {"num_layers": 2}, transformers.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    found = measure.decoder_blocks(model)
    assert [each.name for each in found] == [f"{blocks}.0", f"{blocks}.1"]
    for each in found:
        block = model.get_submodule(each.name)
        assert each.module is block and each.attention is block.get_submodule(attention)
        if mlp:
            assert each.mlp is block.get_submodule(mlp)
        else:
            assert list(each.mlp) == [block.fc1, block.activation_fn, block.fc2]


def test_a_model_without_blocks_is_refused():
    with pytest.raises(anybit.AnybitError, match="no list of blocks"):
        measure.decoder_blocks(nn.ModuleList([nn.Linear(2, 2)]))


@pytest.mark.parametrize(
    ("misses", "outliers", "passes"),
    [
        ([0.9] * 100, 0, True),
        ([1.1], 0, False),
        ([9.9, 2, -2], 0.03, True),
        ([2, 2, 2, 2], 0.03, False),
        ([10.1], 1, False),
        ([torch.nan], 1, False),
        ([torch.inf], 1, False),
    ],
)
def test_assert_close_allows_the_stated_outliers(misses, outliers, passes):
    expected = torch.full((100,), 2.0)
    actual = expected + 0.3 * torch.tensor(misses + [0] * (100 - len(misses)))
    if passes:
        return measure.assert_close(actual, expected, rtol=0.1, atol=0.1, outliers=outliers)
    with pytest.raises(AssertionError, match=r"The worst, at \[0\]"):
        measure.assert_close(actual, expected, rtol=0.1, atol=0.1, outliers=outliers)


def test_assert_close_does_not_broadcast_or_pass_over_infinities():
    infinite = torch.tensor([torch.inf, 0])
    measure.assert_close(infinite, infinite, rtol=0, atol=0)
    for actual in (infinite[None], torch.zeros(2), -infinite):
        with pytest.raises(AssertionError):
            measure.assert_close(actual, infinite, outliers=1)


def test_time_call_gives_the_median_of_the_timed_calls(monkeypatch):
    now, durations = [0.0], iter([100, 1, 9, 2])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    timing = measure.time_call(lambda: now.insert(0, now[0] + next(durations)), repeats=3, warmup=1)
    assert timing == measure.Timing(wall_seconds=2, device_seconds=2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak that can be reset")
def test_peak_memory_sees_what_was_freed_again():
    assert 190e6 < measure.peak_memory(lambda: torch.ones(50_000_000).sum()) < 230e6
    assert measure.peak_memory(lambda: None) < 10e6


def test_model_size_counts_stored_bytes_and_ties_once():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[1].weight = model[0].weight
    assert measure.model_size(model) == 64 * 64 * 4
    anybit.quantize(model, anybit.QuantConfig("int4"))
    assert measure.model_size(model) == 64 * (32 + 2 + 4)
