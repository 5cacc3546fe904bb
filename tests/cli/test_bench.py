import json

import pytest


def test_bench_reports_figures_that_agree(anybit):
    report = json.loads(
        anybit("bench", "--shape", "512x1024", "--tokens", 3, "--format", "int8", "--json")
    )
    (layer,) = report["layers"]
    assert layer["gigaops_per_second"] == pytest.approx(
        2 * 3 * 512 * 1024 / layer["microseconds"] / 1e3
    )
    assert layer["gigabytes_per_second"] == pytest.approx(
        512 * (1024 + 32 + 4) / layer["microseconds"] / 1e3
    )
    assert list(layer["speedups"]) == ["float32"]


def test_bench_reports_a_model(anybit, quantized_llama):
    report = json.loads(anybit("bench", quantized_llama, "--tokens", 100, "--json"))
    assert report["first_token_seconds"] == pytest.approx(100 / report["prefill_tokens_per_second"])
    assert list(report["decode_split"]) == ["attention", "mlp", "head"]
    assert sum(report["decode_split"].values()) == pytest.approx(1)
    assert "peak memory" in anybit("bench", quantized_llama)
