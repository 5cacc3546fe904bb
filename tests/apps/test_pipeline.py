import shutil

import pytest
import transformers

import anybit
from anybit.cli import main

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
        generate._engine._model.weight_bytes
        < 0.3 * (tiny_llama / "model.safetensors").stat().st_size
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_beams": 3}, "num_beams"), ({"max_new_token": 3}, "max_new_tokens")],
)
def test_an_option_that_it_lacks_is_refused(quantized_llama, options, message):
    with pytest.raises(anybit.AnybitError, match=message):
        anybit.pipeline("text-generation", model=quantized_llama)("Hi", **options)


def test_another_architecture_runs_on_transformers_and_says_so_once(tiny_llama, tmp_path, capsys):
    folder = shutil.copytree(tiny_llama, tmp_path / "neox")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(vocab_size=257, **sizes)
    ).save_pretrained(folder)
    with pytest.warns(UserWarning, match="Transformers.*gpt_neox") as said:
        generate = anybit.pipeline("text-generation", model=folder)
        assert generate("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")
    assert sum("Running on" in str(each.message) for each in said) == 1
    assert main(["run", str(folder), "Hi", "--max-tokens", "3"]) == 0
    assert capsys.readouterr().err.count("Running on Transformers") == 1
