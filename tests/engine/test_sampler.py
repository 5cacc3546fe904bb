from collections import Counter

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from anybit import AnybitError, SamplingParams
from anybit.engine.decoding.sampler import Sampler
from anybit.engine.text.detokenizer import Detokenizer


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
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature .* from 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p .* 0 to 1"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": None}, "n must"),
        ({"top_k": 2.5}, "whole"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {-1: 1}}, "token id"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_a_value_out_of_range_names_its_limit(settings, message):
    with pytest.raises(AnybitError, match=message):
        SamplingParams(**settings)


# SentencePiece's habits: a mark for the space before a word, and bytes for rare characters.
PIECES = ["<s>", "▁a", "▁", "b", "ab", "<0xE2>", "<0x82>", "<0xAC>"]
SPELLINGS = [[0], [1], [2], [3], [4], [5, 6, 7]]
TOKENIZER = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
TOKENIZER.add_special_tokens(["<s>"])
TOKENIZER.decoder = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)


@given(
    st.lists(st.sampled_from(SPELLINGS), min_size=1, max_size=12),
    st.lists(st.text("ab €", min_size=1, max_size=4), max_size=2),
)
def test_pieces_join_to_the_decoded_text_up_to_a_stop(words, stops):
    prompt, tokens = [0, 1], [token for word in words for token in word]
    detokenizer, text = Detokenizer(TOKENIZER.decode, prompt, stops), ""
    for count, token in enumerate(tokens, start=1):
        text += detokenizer.push(token, last=count == len(tokens))
        if detokenizer.stopped:
            break
    whole = TOKENIZER.decode(prompt + tokens[:count])[1:]
    starts = [whole.index(stop) for stop in stops if stop in whole]
    assert text == whole[: min(starts, default=None)] and detokenizer.stopped == bool(starts)
