import json
import random

import pytest
from replies import inputs_of
from templates import CHATML

from anybit.engine.decoding.schema import MAX_SCHEMA_BYTES, Output, read_output
from anybit.errors import InputError

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "schema": {"const": 1}}}
WRAPPED = {"name": "a", "strict": False, "schema": SCHEMA}
BIG = 2**53 + 1


@pytest.fixture(scope="module")
def allows():
    inputs = inputs_of(CHATML)

    def allowed(output, *texts):
        output = output if isinstance(output, Output) else Output(json_schema=output)
        grammar, end = inputs.grammars.compile(output), inputs.tokenizer.eos_id
        passed = [
            grammar.after(each if isinstance(each, str) else json.dumps(each)) for each in texts
        ]
        return [bool(each and each.allowed(inputs.vocabulary, [end])[end]) for each in passed]

    return allowed


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_schema", "json_schema": WRAPPED}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": WRAPPED}}},
        {"response_format": {"type": "json_schema", **WRAPPED}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": WRAPPED}},
        {"response_format": {"type": "json_object"}, "guided_json": json.dumps(SCHEMA)},
        {"response_format": {"type": "text"}, "json_schema": WRAPPED, "grammar": ""},
        {"structured_outputs": {"json": {"type": "json_schema", "json_schema": WRAPPED}}},
    ],
)
def test_a_schema_is_found_wherever_it_is_put(body):
    assert read_output(body).json_schema == SCHEMA


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"description": "a"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"parameters": SCHEMA}}},
        {"response_format": {"type": "json_object", "properties": {}}},
        {"response_format": {"type": "text", "schema": SCHEMA}},
        {"response_format": SCHEMA},
        {"guided_json": {"city": "string"}},
        {"guided_json": SCHEMA | {"schema": SCHEMA}},
        {"guided_json": SCHEMA, "guided_regex": "a"},
        {"guided_choice": []},
        {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " *"}},
    ],
)
def test_a_format_that_would_not_be_enforced_is_refused(body):
    with pytest.raises(InputError):
        read_output(body)


@pytest.mark.parametrize(
    "body",
    [
        {"guided_choice": ["a\x7f\n", "ab"]},
        {"structured_outputs": {"regex": "a(b|/c)", "json": None}},
        {"grammar": 'root ::= "a" letter\nletter ::= [b-c]'},
        {"guided_grammar": 'start: "a" /[b-c]/'},
    ],
)
def test_choices_patterns_and_grammars_are_enforced(allows, body):
    assert allows(read_output(body), "ab", "a", "abb") == [True, False, False]


@pytest.mark.parametrize("output", [Output(regex="(?=a)"), Output(grammar="root ::= other")])
def test_a_bad_pattern_or_grammar_is_refused(allows, output):
    with pytest.raises(InputError, match=r"The (regex|grammar) cannot be enforced"):
        allows(output)


def test_large_integers_are_exact_wherever_they_are(allows):
    assert allows({"const": BIG}, BIG, BIG - 1) == [True, False]
    listed = {"type": "array", "items": {"$ref": "#/$defs/id"}, "minItems": 1}
    schema = {
        "type": "object",
        "properties": {"a": {"format": "uuid"}, "ids": {"anyOf": [listed, {"type": "null"}]}},
        "$defs": {"id": {"enum": [BIG, "x", [-BIG]]}},
    }
    good = [{}, {"ids": None}, {"a": 1, "ids": [BIG, "x", [-BIG]]}]
    bad = [{"ids": [BIG - 1]}, {"ids": []}, {"a": "no uuid"}]
    assert allows(schema, *good, *bad) == [True] * 3 + [False] * 3
    with pytest.raises(InputError, match=r"past 2\^53"):
        allows({"patternProperties": {"a": {"const": BIG}}})


def test_bounds_of_any_size_are_exact(allows):
    chance = random.Random(0)
    pairs = [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (BIG, BIG), (-(10**20), -BIG)]
    pairs += [
        sorted(chance.randint(-(10**20), 10**20) // 10**each for each in (0, 9)) for _ in "ab" * 4
    ]
    for low, high in pairs:
        values = [each + step for each in (low, high, 0, 10**17) for step in (-1, 0, 1)]
        values += [chance.randint(low - 10**18, high + 10**18) for _ in range(20)]
        for bounds in (
            {"minimum": low, "maximum": high},
            {"exclusiveMinimum": low - 1, "exclusiveMaximum": high + 1},
        ):
            found = allows({"type": "integer", **bounds}, *values)
            assert found == [low <= each <= high for each in values]
    assert allows({"type": "number", "minimum": -3.4e38, "maximum": 1.8e307}, -2.5) == [True]


def test_references_by_name_are_followed(allows):
    schema = {"items": {"$ref": "#word"}, "$defs": {"a": {"$anchor": "word", "type": "string"}}}
    assert allows(schema, ["a"], [1]) == [True, False]


def test_objects_nest_50_deep(allows):
    schema, value = {"const": 1}, 1
    for _ in range(50):
        schema, value = {"properties": {"a": schema}, "type": "object"}, {"a": value}
    assert allows(schema, value, json.dumps(value).replace("1", "2")) == [True, False]


def test_the_limit_counts_bytes_as_they_are_sent():
    Output(json_schema={"type": "string", "description": "é" * (MAX_SCHEMA_BYTES // 2 - 50)})
    with pytest.raises(InputError, match="limit"):
        Output(json_schema={"type": "string", "description": "é" * (MAX_SCHEMA_BYTES // 2)})


def test_a_long_chain_of_references_does_not_overflow_the_stack(allows):
    chain = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(2500)}
    assert allows({"$ref": "#/$defs/0", "$defs": chain | {"2500": {}}}, [[]]) == [True]


def test_too_many_properties_are_refused_before_they_are_compiled():
    with pytest.raises(InputError, match="5,001 properties"):
        Output(json_schema={"items": {"properties": {str(at): {} for at in range(5001)}}})


@pytest.mark.parametrize("draft", ["04", "07"])
def test_older_drafts_are_enforced_or_refused(allows, draft):
    named = {"$schema": f"http://json-schema.org/draft-{draft}/schema#"}
    pair = {"items": [{"type": "null"}, {"$ref": "#/definitions/n"}], "additionalItems": False}
    number = {"type": "integer", "minimum": 1, "exclusiveMinimum": True if draft == "04" else 1}
    schema = named | pair | {"definitions": {"n": number}}
    assert allows(schema, [None, 2], [None, 1], [None, 2, 2]) == [True, False, False]
    for unknown in ({"dependencies": {"a": ["b"]}}, {"$recursiveRef": "#"}, {"not": {}}):
        with pytest.raises(InputError, match="cannot be enforced"):
            allows(named | unknown)
