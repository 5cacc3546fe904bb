import json
from functools import partial

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import anybit

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def pipelines(hub):
    name = str(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    return [
        each.pipeline("text-generation", model=name, dtype="float32", do_sample=False)
        for each in (anybit, transformers)
    ]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("The capital of France is", {}),
        (["One, two,", "Red, green,"], {"return_full_text": False}),
        ("One, two,", {"return_tensors": True, "repetition_penalty": 1.4}),
        (CHAT, {}),
        ([CHAT, CHAT[1:]], {}),
        ([*CHAT, {"role": "assistant", "content": "My choice is"}], {}),
        ([*CHAT, {"role": "assistant", "content": "end"}], {"truncation": True}),
    ],
)
def test_outputs_equal_transformers(pipelines, inputs, options):
    ours, theirs = (each(inputs, max_new_tokens=6, **options) for each in pipelines)
    assert ours == theirs
    assert pipelines[0].tokenizer.eos_token_id == pipelines[1].tokenizer.eos_token_id


def test_sampling_follows_the_global_seed_and_quantizes_on_request(tiny_llama):
    generate, results = (
        anybit.pipeline(model=tiny_llama, quantization_config=anybit.QuantConfig()),
        [],
    )
    for seed in (1, 1, 2):
        transformers.set_seed(seed)
        results.append(generate("Hi", max_new_tokens=8, num_return_sequences=2))
    assert results[0] == results[1] != results[2] and len(results[0]) == 2
    assert (
        generate._engine.model.weight_bytes
        < 0.3 * (tiny_llama / "model.safetensors").stat().st_size
    )


@pytest.fixture(scope="module")
def tiny_pipelines(tiny_llama):
    return [
        each.pipeline("text-generation", model=str(tiny_llama), do_sample=False)
        for each in (anybit, transformers)
    ]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("A text that is too long", {"truncation": True, "max_length": 6}),
        (CHAT, {"truncation": True, "max_length": 9}),
        ("Hi", {"prefix": "Well. "}),
        (
            "Hi",
            {
                "generation_config": transformers.GenerationConfig(repetition_penalty=9.0),
                "do_sample": False,
            },
        ),
        (["a", "bb", "ccc"], {"num_workers": 0}),
    ],
)
def test_options_change_the_ids_as_in_transformers(tiny_pipelines, inputs, options):
    ours, theirs = (
        each(inputs, max_new_tokens=3, return_tensors=True, **options) for each in tiny_pipelines
    )
    assert ours == theirs


def test_options_about_batches_and_long_prompts_work(tiny_pipelines, monkeypatch):
    generate, sizes = tiny_pipelines[0], []
    program = generate._engine.core.program
    monkeypatch.setattr(
        program, "run", lambda *step, run=program.run: sizes.append(len(step[0])) or run(*step)
    )
    call = partial(generate, list("abcde"), max_new_tokens=1)
    assert call(batch_size=2, num_workers=2) == call() and sizes == [2, 2, 1, 5]
    ids = partial(generate, return_tensors=True, max_new_tokens=12)
    assert ids("a" * 100 + "b" * 500, handle_long_generation="hole") == ids("b" * 500)
    rows = ids("a", do_sample=True, num_return_sequences=8, eos_token_id=range(60), pad_token_id=0)
    assert len({len(each["generated_token_ids"]) for each in rows}) == 1
    assert any(each["generated_token_ids"][-2:] == [0, 0] for each in rows)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("Hi", {"num_beams": 3}, "num_beams"),
        ("Hi", {"max_new_token": 3}, "max_new_tokens"),
        ("Hi", {"use_cache": False}, "use_cache"),
        ("Hi", {"padding": "max_length"}, "padding"),
        ("Hi", {"return_text": False}, "text or tensors"),
        ("Hi", {"dtype": "float16"}, "dtype"),
        ("Hi", {"tools": [{}]}, "needs a chat"),
        (CHAT, {"prefix": "Well"}, "needs a text"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tiny_pipelines, inputs, options, message):
    with pytest.raises(anybit.AnybitError, match=message):
        tiny_pipelines[0](inputs, **options)


def test_a_dtype_or_remote_code_that_it_cannot_give_is_refused(tiny_llama, quantized_llama):
    for dtype, message in (("bfloat16", "keeps this model's weights"), ("int8", "must be")):
        with pytest.raises(anybit.AnybitError, match=message):
            anybit.pipeline(model=tiny_llama, dtype=dtype)
    anybit.pipeline(model=quantized_llama, dtype="bfloat16", trust_remote_code=True)
    config = quantized_llama / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {}}))
    with pytest.raises(anybit.AnybitError, match="own code"):
        anybit.pipeline(model=quantized_llama, trust_remote_code=True)


def test_a_sentencepiece_continuation_keeps_its_space(quantized_llama):
    words = Tokenizer(models.WordLevel({"<end>": 0} | {f"▁w{n}": n for n in range(1, 257)}, "▁w1"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words.save(str(quantized_llama / "tokenizer.json"))
    generate = anybit.pipeline(model=quantized_llama, do_sample=False, max_new_tokens=2)
    ids = generate("w5 w6", return_tensors=True)[0]["generated_token_ids"]
    assert generate("w5 w6")[0]["generated_text"] == " ".join(f"w{n}" for n in ids)
    answer = generate(CHAT)[0]["generated_text"][-1]["content"]
    assert answer.startswith("w")
