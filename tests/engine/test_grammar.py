import json

import pytest

import anybit
from anybit import Engine, EngineConfig, SamplingParams

jsonschema = pytest.importorskip("jsonschema")

WORD = {"type": "string", "maxLength": 4}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
        {"type": "string", "pattern": "^[a-c]{2}-é$"},
        {"type": "integer", "minimum": 1, "maximum": 999},  # which only an end token can finish
    ],
)
def test_samples_follow_the_schema_with_or_without_speculation(quantized_llama, schema):
    params = SamplingParams(
        json_schema=schema, temperature=1, seed=0, n=8, max_tokens=200, logit_bias={0: 3}
    )
    plain, guessing = (
        Engine.from_pretrained(quantized_llama, EngineConfig(speculation=each)).generate(
            '["a", "a"]', params
        )
        for each in (None, "ngram")
    )
    assert plain == guessing and len({each.text for each in plain}) > 1
    for each in plain:
        assert each.finish_reason == "stop"
        jsonschema.validate(json.loads(each.text), schema)


def test_a_schema_that_contains_itself_is_refused():
    schema = {}
    schema["items"] = schema["not"] = schema
    with pytest.raises(anybit.AnybitError, match="nested"):
        SamplingParams(json_schema=schema)
