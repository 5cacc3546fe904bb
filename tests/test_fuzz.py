"""Every damaged input ends in a result or an AnybitError. Importers and data files have
their own tests."""

import copy
import json
import random
import shutil

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.checkpoint.summary import summarize
from anybit.cli.arguments import parse_arguments
from anybit.cli.commands import COMMANDS
from anybit.integrations.transformers.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore")

ODD = [None, True, -1, 0, 3, 2**23, 10**12, 1e308, float("nan"), "", "x", [], [[1]], {}, {"a": 1}]


def mutations(document, count):
    """The document, then copies with one value at any depth replaced or removed."""
    yield "unchanged", document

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
    """The first case is sound, so it must be read. Some others must be refused."""
    failures, refused = [], 0
    write(next(cases)[1])
    for read in readers:
        read()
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
        yield "unchanged", data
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
        words = "merge", quantized_llama, path.parent, "-o", output, "--data", data
        arguments = parse_arguments([str(each) for each in words])
        COMMANDS["merge"].execute(arguments)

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
