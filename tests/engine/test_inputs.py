"""Prompts that are too long, and the settings that limit what may be written."""

from dataclasses import replace

import pytest

from anybit import AnybitError, Engine, SamplingParams
from anybit.engine.inputs import PromptTooLongError
from anybit.engine.text import special_tokens, tokenizer

GREEDY = SamplingParams(max_tokens=12, temperature=0)
HUGE = "word " * 800_000


@pytest.fixture(scope="module")
def engine(_quantized_llama):
    return Engine.from_pretrained(_quantized_llama)


def with_limit(engine, tokens):
    config = replace(engine.config, max_seq_len=tokens + 1, max_input_len=tokens)
    return replace(engine.inputs(), config=config)


@pytest.mark.parametrize(
    "prompt",
    [
        HUGE,
        [{"role": "user", "content": [{"type": "text", "text": HUGE}]}],
        [{"role": "system", "content": HUGE}, {"role": "user", "content": "Hi"}],
        [{"role": "user", "content": HUGE[:10_000]}] * 100,
        [{"role": "user", "content": ""}] * 250_000,
    ],
    ids=["text", "part", "system", "many", "empty"],
)
def test_a_huge_prompt_is_refused_after_tokenizing_about_what_would_fit(
    engine, prompt, monkeypatch
):
    encode, sizes = special_tokens.encode, []

    def counted(backend, text, *options):
        sizes.append(len(text))
        return encode(backend, text, *options)

    for module in (tokenizer, special_tokens):
        monkeypatch.setattr(module, "encode", counted)
    with pytest.raises(PromptTooLongError, match="too many"):
        with_limit(engine, 50_000).encode(prompt)
    assert sum(sizes) < 70_000


def test_a_prompt_that_just_fits_is_never_refused(engine):
    assert with_limit(engine, 20_000).encode("<end>" * 20_000) == [0] * 20_000
    chat = [{"role": "assistant", "content": HUGE[:99_000]}, {"role": "user", "content": "Hi"}]
    only_last = "{{ messages[-1].content }}"
    assert len(with_limit(engine, 2).encode(chat, chat_template=only_last)) == 2


def write(engine, **settings):
    return engine.generate("One", replace(GREEDY, **settings))[0]


def test_a_chat_ends_at_the_tokenizers_end_token(quantized_llama):
    (quantized_llama / "generation_config.json").write_text("{}")
    prompts, params = (
        [[{"role": "user", "content": "Hi"}], "Hi"],
        replace(GREEDY, logit_bias={0: 99}),
    )
    chat, text = Engine.from_pretrained(quantized_llama).generate(prompts, params)
    assert (chat.token_ids, text.token_ids) == ([0], [0] * 12)


def test_min_tokens_holds_off_end_tokens_and_stop_strings(engine):
    ending = write(engine, logit_bias={0: 100}, min_tokens=5)
    assert (len(ending.token_ids), ending.token_ids.index(0)) == (6, 5)
    only_a = engine.tokenizer.encode("a")
    assert write(engine, allowed_token_ids=only_a, stop="a", min_tokens=3).text == "aaa"
    longer = SamplingParams(min_tokens=300, logit_bias={0: 100})
    assert len(engine.generate("One", longer)[0].token_ids) == 300


def test_what_stopped_it_can_stay_in_the_text(engine):
    only_a = {"allowed_token_ids": engine.tokenizer.encode("a"), "include_stop_str_in_output": True}
    assert write(engine, stop="aaa", **only_a).text == "aaa"
    assert write(engine, stop_token_ids=only_a["allowed_token_ids"], **only_a).text == "a"
    (request,) = engine.inputs().requests("One", replace(GREEDY, stop=["b", "aa"], **only_a))
    engine.core.run([request])
    assert request.stop_string == "aa"


@pytest.mark.parametrize(("skips", "text"), [(True, ""), (False, "<end>" * 12)])
def test_special_tokens_can_be_shown(engine, skips, text):
    settings = {"allowed_token_ids": [0], "ignore_eos": True, "skip_special_tokens": skips}
    assert write(engine, **settings).text == text


def test_bad_words_are_never_completed(engine):
    a, b, c = engine.tokenizer.encode("abc")
    bias = {a: 300, b: 200, c: 100}
    assert write(engine, logit_bias=bias, bad_words=["aaa", "b"]).text == "aac" * 4
    with pytest.raises(AnybitError, match="allowed_token_ids with bad_words bans every token"):
        list(engine.stream("One", replace(GREEDY, allowed_token_ids=[a], bad_words="a")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_tokens": 13}, "must not exceed"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [257]}, "allowed_token_ids must be"),
        ({"bad_words": [""]}, "bad_words must be"),
    ],
)
def test_a_bad_setting_is_named(engine, settings, message):
    with pytest.raises(AnybitError, match=message):
        write(engine, **settings)
