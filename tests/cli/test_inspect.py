"""`anybit inspect` tells the route that the engine then takes."""

import json
import re

import pytest
import transformers as tf

from anybit import Engine


def test_it_ends_with_the_route(anybit, quantized_llama):
    engine = Engine.from_pretrained(quantized_llama)
    assert f"Route: native. {engine.route_reason}" in anybit("inspect", quantized_llama)
    found = json.loads(anybit("inspect", quantized_llama, "--json"))
    assert (found["route"], found["route_reason"]) == (engine.route, engine.route_reason)


@pytest.mark.parametrize(
    ("config", "route", "reason"),
    [
        (tf.LlamaConfig(), "native", "graph"),
        (tf.T5Config(architectures=["T5ForConditionalGeneration"]), "eager", "(?i)t5"),
        (tf.ViTConfig(), None, "does not write text"),
    ],
    ids=["native", "eager", "none"],
)
def test_the_route_needs_no_weights(anybit, tmp_path, config, route, reason):
    config.save_pretrained(tmp_path)
    found = json.loads(anybit("inspect", tmp_path, "--route", "--json"))
    assert found["route"] == route and re.search(reason, found["route_reason"])
