import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as tf

from anybit import SamplingParams
from anybit.engine.decoding.sampler import Sampler, top_logprobs


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({}, []),
        ({"top_k": 5}, [tf.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [tf.TopPLogitsWarper(0.7)]),
        ({"top_p": 0}, [tf.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [tf.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 9, "top_p": 0.8, "min_p": 0.1},
            [tf.TopKLogitsWarper(9), tf.TopPLogitsWarper(0.8), tf.MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_first_tokens_follow_transformers_distribution(settings, filters):
    logits, prompt, draws = torch.randn(1, 20), [1, 2, 3, 15], 4000
    chain = [
        tf.SequenceBiasLogitsProcessor({(3,): 1.5}),
        tf.RepetitionPenaltyLogitsProcessor(1.7),
        tf.TemperatureLogitsWarper(1.3),
        *filters,
    ]
    expected = tf.LogitsProcessorList(chain)(torch.tensor([prompt]), logits.clone()).softmax(-1)[0]
    params = SamplingParams(
        temperature=1.3, repetition_penalty=1.7, logit_bias={3: 1.5}, seed=0, **settings
    )
    counts = Counter(
        Sampler(params, prompt, index).choose(logits[0].numpy()) for index in range(draws)
    )
    shares = torch.tensor([counts[token] / draws for token in range(20)])
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1, 0]),
    ],
)
def test_penalties_count_the_output_and_not_the_prompt(settings, expected):
    sampler = Sampler(SamplingParams(temperature=0, repetition_penalty=1, **settings), [0, 0, 0], 0)
    assert [sampler.choose(np.array([3, 2, 0], np.float32)) for _ in range(6)] == expected


@pytest.mark.parametrize(
    ("settings", "filters"),
    [
        ({}, []),
        ({"top_k": 20, "top_p": 0.8}, [tf.TopKLogitsWarper(20), tf.TopPLogitsWarper(0.8)]),
        ({"top_k": 2000}, [tf.TopKLogitsWarper(2000)]),
        ({"top_p": 0.95}, [tf.TopPLogitsWarper(0.95)]),
        ({"min_p": 0.001}, [tf.MinPLogitsWarper(0.001)]),
    ],
)
def test_a_large_vocabulary_draws_as_one_running_sum_in_float64_would(settings, filters):
    logits = torch.randn(1, 5000) * 2
    logits[0, 1000:2100], logits[0, -1] = -torch.inf, 7  # a banned block, and a short last one
    scores = tf.LogitsProcessorList(filters)(None, logits.double() / 0.9)
    totals = scores.softmax(-1)[0].cumsum(0).numpy()
    sampler = Sampler(
        SamplingParams(temperature=0.9, repetition_penalty=1, seed=3, **settings), [], 0
    )
    numbers = random.Random("3 0")
    expected = np.searchsorted(totals, [numbers.random() for _ in range(200)], side="right")
    assert [sampler.choose(logits[0].numpy()) for _ in range(200)] == expected.tolist()


def test_top_logprobs_are_the_likeliest_of_a_large_vocabulary():
    logits = torch.randn(5000)
    values, tokens = logits.double().log_softmax(0).topk(5)
    found = top_logprobs(logits.numpy(), int(tokens[2]), 5)
    assert list(found) == tokens.tolist() and list(found.values()) == pytest.approx(values.tolist())
