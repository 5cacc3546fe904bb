"""Chats without a model: the engine's requests, fed with logits that a test makes up."""

from functools import cache
from pathlib import Path

import numpy as np
from templates import bytewise

from anybit.engine.config import EngineConfig
from anybit.engine.decoding.grammar import Grammars
from anybit.engine.inputs import InputProcessor
from anybit.engine.params import ModelDefaults, SamplingParams
from anybit.engine.replies.chats import Chats
from anybit.engine.replies.syntaxes import SYNTAXES
from anybit.engine.text.files import TokenizerParts
from anybit.engine.text.tokenizer import Tokenizer

QUESTION = [{"role": "user", "content": "Go."}]


def inputs_of(template, special=(), response_template=None):
    """Its generation_config.json lists no end token."""
    backend = bytewise(template)
    backend.add_special_tokens(list(special))
    named, ends = {"bos_token": "<s>", "eos_token": "</s>"}, [backend.token_to_id("</s>")]
    parts = TokenizerParts(
        "", backend, named, {"default": template}, end_ids=ends, response_template=response_template
    )
    return inputs_with(Tokenizer(parts))


def inputs_with(tokenizer):
    size = tokenizer.backend.get_vocab_size()
    config = EngineConfig(max_seq_len=2**20, max_input_len=2**20 - 1)
    defaults = ModelDefaults.of({}, Path())
    return InputProcessor(tokenizer, Grammars(tokenizer, size), defaults, config, size)


@cache
def chats_of(template, tool_format=None):
    """With a token for each of the syntax's markers."""
    syntax = SYNTAXES.get(tool_format)
    special = sorted({*syntax.markers, *syntax.end_tokens} - {"</parameter>"}) if syntax else ()
    special = [each for each in special if each not in ("</function>", "<tool_call>")]
    return Chats(inputs_of(template, special), tool_format)


def prompt_of(turn):
    return turn.inputs.tokenizer.decode(turn.ids, skip_special_tokens=False)


def scripted(turn, text, **settings):
    """The request and reply of a model that wants to write this text and stop. Where it may not, it
    writes the first token that it may."""
    tokenizer = turn.inputs.tokenizer
    script = [*tokenizer.encode(text), tokenizer.eos_id]
    (request,) = turn.requests(SamplingParams(**{"max_tokens": len(script) + 200, **settings}))
    while not request.finish_reason:
        logits = np.zeros(turn.inputs.vocabulary, np.float32)
        logits[tokenizer.eos_id], logits[script[0]] = 1, 2
        if request.extend(logits) == script[0] and len(script) > 1:
            del script[0]
    return request, _reply(turn, request)


def sampled(turn, count, tokens=1500):
    """The replies of a model that writes at random, and likes to close things."""
    tokenizer = turn.inputs.tokenizer
    logits = np.zeros(turn.inputs.vocabulary, np.float32)
    logits[tokenizer.encode('"]},\n<')] = 3
    logits[256:] = 3
    requests = turn.requests(SamplingParams(max_tokens=tokens, n=count, temperature=1, seed=0))
    for request in requests:
        while not request.finish_reason:
            request.extend(logits)
        assert not request.error
    return [_reply(turn, each) for each in requests if each.finish_reason == "stop"]


def _reply(turn, request):
    reader = turn.reader()
    for piece in request.pieces:
        reader.read(piece, is_last=False)
    reader.read("", is_last=True)
    return reader.reply
