import numpy as np
import pytest
import torch

from anybit import AnybitError, SamplingParams


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature .* from 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p .* 0 to 1"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": True}, "n must"),
        ({"temperature": False}, "temperature"),
        ({"ignore_eos": "never"}, "true or false"),
        ({"stop_token_ids": "<end>"}, "token id"),
        ({"top_k": 2.5}, "whole"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {-1: 1}}, "token id"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_a_value_out_of_range_names_its_limit(settings, message):
    with pytest.raises(AnybitError, match=message):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            {"max_tokens": 4096.0, "top_k": "40", "seed": 1e3},
            {"max_tokens": 4096, "top_k": 40, "seed": 1000},
        ),
        ({"seed": str(2**64 - 1), "n": None}, {"seed": 2**64 - 1}),
        ({"max_tokens": np.int64(5), "top_p": torch.tensor(0.5)}, {"max_tokens": 5, "top_p": 0.5}),
        ({"ignore_eos": "false", "adapter": False, "logprobs": False, "stop": None}, {}),
        (
            {"logit_bias": {"7": -2}, "stop_token_ids": 0},
            {"logit_bias": {7: -2}, "stop_token_ids": [0]},
        ),
        (
            {"stop_token_ids": np.array([1, 2]), "stop": {"a"}},
            {"stop_token_ids": [1, 2], "stop": "a"},
        ),
    ],
)
def test_values_are_read_as_they_were_meant(written, meant):
    assert repr(SamplingParams(**written)) == repr(SamplingParams(**meant))
