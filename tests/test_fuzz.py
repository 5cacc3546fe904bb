"""Every damaged input ends in a result or an AnybitError. The importers have their own test."""

import contextlib
import copy
import json
import random
import shutil

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.checkpoint.summary import summarize
from anybit.finetune.data import read_samples
from anybit.finetune.merge import merge
from anybit.integrations.transformers.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore")

ODD = [None, True, -1, 0, 3, 2**23, 10**12, 1e308, float("nan"), "", "x", [], [[1]], {}, {"a": 1}]
JSON = st.recursive(
    st.sampled_from([*ODD, "user", "assistant", "some words", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "text",
                    "messages",
                    "prompt",
                    "completion",
                    "role",
                    "content",
                    "tools",
                    "tool_calls",
                ]
            ),
            inner,
            max_size=3,
        )
    ),
)


def mutations(document, count):
    """Copies with one value at any depth replaced or removed. It is a different value each time."""

    def places(node, path=()):
        for key, each in node.items() if isinstance(node, dict) else ():
            yield (*path, key)
            yield from places(each, (*path, key))

    cases = [(path, value) for path in places(document) for value in [*ODD, ...]]
    for path, value in random.Random(0).sample(cases, min(count, len(cases))):
        node = changed = copy.deepcopy(document)
        for key in path[:-1]:
            node = node[key]
        node.pop(path[-1]) if value is ... else node.update({path[-1]: value})
        yield f"{path} = {value}", changed


def run_engine(folder, **settings):
    engine = Engine(folder, EngineConfig(**settings))
    adapter = next(iter(settings.get("adapters", [None])))
    engine.generate([[1, 2]], SamplingParams(max_tokens=2, adapter=adapter))


def survives(cases, write, *readers):
    """Some must be refused, or the mutations did nothing."""
    failures, refused = [], 0
    for name, case in cases:
        write(case)
        for read in readers:
            try:
                read()
            except AnybitError:
                refused += 1
            except Exception as error:
                failures.append(f"{name}: {error!r}"[:250])
    assert not failures, "\n".join(failures)
    assert refused


@pytest.mark.parametrize(("name", "count"), [("config", 250), ("generation_config", 40)])
def test_a_models_settings(quantized_llama, name, count):
    path = quantized_llama / f"{name}.json"
    survives(
        mutations(json.loads(path.read_text()), count),
        lambda case: path.write_text(json.dumps(case)),
        lambda: run_engine(quantized_llama),
        lambda: summarize(quantized_llama),
        lambda: load_model(quantized_llama),
    )


def test_a_matrix_spec(quantized_llama):
    tensors = load_file(path := quantized_llama / "model.safetensors")
    tensors, key = copy.deepcopy(tensors), "model.layers.1.mlp.up_proj.weight_spec"
    spec = json.loads(bytes(tensors[key].tolist())) | {"permuted": False, "float16_scales": False}

    def write(case):
        text = torch.tensor(list(json.dumps(case).encode()), dtype=torch.uint8)
        save_file(tensors | {key: text}, path)

    survives(
        mutations(spec, 112),
        write,
        lambda: run_engine(quantized_llama),
        lambda: summarize(quantized_llama),
    )


def test_the_bytes_of_a_weights_file(quantized_llama):
    data, shuffler = (path := quantized_llama / "model.safetensors").read_bytes(), random.Random(0)

    def cases():
        for number in range(60):
            changed, end = bytearray(data), len(data) if number % 2 else 9000
            for _ in range(1 + 200 * (number % 2)):
                changed[shuffler.randrange(end)] = shuffler.choice(b"0129\xff\x7f")
            yield number, changed

    survives(
        cases(),
        path.write_bytes,
        lambda: run_engine(quantized_llama),
        lambda: summarize(quantized_llama),
    )


def test_an_adapters_settings(quantized_llama, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    path, output = tmp_path / "lora/adapter_config.json", tmp_path / "merged"
    (data := tmp_path / "data.txt").write_text("Few words.")

    def merged():
        shutil.rmtree(output, ignore_errors=True)
        merge(lambda: (quantized_llama, None), path.parent, output, False, False, data)

    survives(
        mutations(json.loads(path.read_text()), 50),
        lambda case: path.write_text(json.dumps(case)),
        lambda: run_engine(quantized_llama, adapters={"one": str(path.parent)}),
        merged,
    )


def test_an_engines_settings(quantized_llama):
    given, document = {}, json.loads(json.dumps(vars(EngineConfig()), default=dict))
    survives(
        mutations(document, 300),
        lambda case: given.update(text=json.dumps(case)),
        lambda: Engine(quantized_llama, EngineConfig.from_json(given["text"])),
    )


@pytest.fixture(scope="module")
def read_data(tiny_llama, tmp_path_factory):
    tokenizer, folder = (
        tf.AutoTokenizer.from_pretrained(tiny_llama),
        tmp_path_factory.mktemp("data"),
    )

    def read(data, name):
        (folder / name).write_bytes(data)
        return read_samples(folder / name, tokenizer, 32)

    return read


@given(
    data=st.binary(max_size=60)
    | st.lists(JSON, max_size=3).map(lambda each: "\n".join(map(json.dumps, each)).encode()),
    name=st.sampled_from(["a.txt", "a.jsonl", "a.json"]),
)
def test_a_data_file(read_data, data, name):
    with contextlib.suppress(AnybitError):
        assert all(0 < each.learned < len(each.ids) <= 32 for each in read_data(data, name))
