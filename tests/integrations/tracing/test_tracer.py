"""What a trace holds, what it refuses, and how it is kept."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers
from architectures import IDS, error_of, random_model
from every_model import save_small_model, small_config
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.smollm3.modeling_smollm3 import SmolLM3MLP, SmolLM3RMSNorm

from anybit import AnybitError, Engine, EngineConfig
from anybit.apps.tracing import find_architecture
from anybit.engine.model import Model
from anybit.errors import UnsupportedModelError
from anybit.integrations.tracing.tracer import trace_model
from anybit.ir import ops
from anybit.models import traced


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Of each test's own, since some change Transformers' code."""
    monkeypatch.setenv("ANYBIT_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def steps_of(kind, op, **settings):
    steps = trace_model(small_config(kind, **settings)).steps
    return [step["settings"] for step in steps if step["op"] == op]


@pytest.mark.parametrize("name", ["llama-3", "gemma2", "phi3", "gpt2"])
def test_a_trace_has_the_nodes_of_the_written_graph(name, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path)

    def nodes(architecture):
        return Counter(
            (type(node.op), *((each.width, each.per_output) for each in node.inputs + node.outputs))
            for node in Model(tmp_path, "cpu", architecture=architecture).graph.nodes
        )

    assert nodes(trace_model(model.config)) == nodes(None)


def test_windows_come_from_the_masks_however_long():
    found = steps_of("olmo3", "attention", sliding_window=4096, max_position_embeddings=65_536)
    assert {each["window"] for each in found} == {4096, None}


def test_yarn_extends_the_context():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    config = small_config("smollm3", rope_parameters=rope | {"rope_theta": 1e4})
    assert (config.max_position_embeddings, trace_model(config).context) == (512, 2048)


def test_each_frequency_keeps_its_axis():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    trace = trace_model(
        small_config("qwen3_5_text", rope_parameters=rope | {"partial_rotary_factor": 0.5})
    )
    (angles,) = (step["settings"] for step in trace.steps if step["op"] == "angles")
    assert trace.arrays[angles["axes"]] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("kind", "caches", "latent"), [("glm4_moe_lite", 4, True), ("gemma4_text", 2, False)]
)
def test_caches_are_latent_or_shared(kind, caches, latent, tmp_path):
    shared = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    save_small_model(kind, tmp_path, **({} if latent else shared))
    graph = Model(tmp_path, "cpu", architecture=find_architecture(tmp_path)).graph
    assert [each.is_latent for each in graph.caches] == [latent] * caches
    assert latent == any(isinstance(node.op, ops.HeadLinears) for node in graph.nodes)


def test_the_check_of_latent_attention_takes_no_more_memory_for_more_layers(monkeypatch):
    made, absorb = [], traced._Absorbed.__call__
    monkeypatch.setattr(traced._Absorbed, "__call__", lambda *args: made.append(1) or absorb(*args))
    trace_model(small_config("deepseek_v3", num_hidden_layers=6, first_k_dense_replace=6))
    assert len(made) == 4  # two matrices, for keys and for values


def changed(monkeypatch, kind, change):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: change(forward(self, x)))


def test_arithmetic_that_changes_only_far_into_a_sequence_is_kept(monkeypatch, tmp_path):
    changed(monkeypatch, LlamaMLP, lambda y: y * (1 + torch.arange(y.shape[1]) // 100)[:, None])
    model = random_model("llama")
    model.config.hidden_act = "sigmoid"  # which only a trace has
    model = type(model)(model.config).eval()
    model.save_pretrained(tmp_path)
    assert error_of(tmp_path, model, IDS) < 0.005


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y + y.roll(1, 1), "mlp mixes tokens"),
        (lambda y: y - y.mean(1, keepdim=True), "mlp mixes tokens"),
        (lambda y: y.erf(), "mlp uses erf"),
        (lambda y: y / 2 if y.max() > 1e4 else y, "mlp takes a path that depends on its values"),
        (lambda y: y / y.shape[1] ** 0.02, "logits differ"),
        (lambda y: y * torch.tensor(y.tolist()).sign(), "logits differ"),
    ],
)
def test_what_a_graph_cannot_do_is_the_reason(change, reason, monkeypatch):
    changed(monkeypatch, SmolLM3MLP, change)
    with pytest.raises(UnsupportedModelError, match=reason):
        trace_model(small_config("smollm3", num_hidden_layers=4))


def test_a_trace_that_fails_its_check_falls_back(monkeypatch, tmp_path):
    changed(monkeypatch, SmolLM3MLP, lambda y: y / y.shape[1])
    save_small_model("smollm3", tmp_path)
    with pytest.warns(UserWarning, match="logits differ"):
        assert Engine.from_pretrained(tmp_path).route == "eager"


def test_a_warm_start_does_not_import_transformers(tmp_path):
    save_small_model("smollm3", tmp_path)
    engine = Engine.from_pretrained(tmp_path)
    assert engine.route == "native" and "traced" in engine.route_reason
    code = (
        f"import sys, anybit; engine = anybit.Engine.from_pretrained({str(tmp_path)!r});"
        "engine.generate('Hi', anybit.SamplingParams(max_tokens=2));"
        "assert engine.route == 'native' and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_damaged_trace_is_made_again(cache, tmp_path):
    save_small_model("smollm3", tmp_path)
    trace = find_architecture(tmp_path)
    (file,) = cache.glob("traces/*.json")
    file.write_text(file.read_text().replace('"scale": 0.25', '"scale": 0.35'))
    assert find_architecture(tmp_path) == trace
    assert '"scale": 0.25' in file.read_text()


def test_splitting_is_refused_by_name(tmp_path):
    save_small_model("smollm3", tmp_path)
    with pytest.raises(AnybitError, match="traced model cannot be split"):
        Engine.from_pretrained(tmp_path, EngineConfig(tensor_parallel=2))


def test_a_weight_that_python_reads_is_not_taken_for_a_constant(monkeypatch):
    forward = SmolLM3RMSNorm.forward
    monkeypatch.setattr(
        SmolLM3RMSNorm, "forward", lambda self, x: forward(self, x) * self.weight.tolist()[0]
    )
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        trace_model(small_config("smollm3"))


def test_a_lack_of_memory_is_not_remembered(monkeypatch, tmp_path):
    save_small_model("smollm3", tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UnsupportedModelError, match="allocate"):
        changed(patch, SmolLM3MLP, lambda y: torch.empty(2**60))
        find_architecture(tmp_path)
    assert find_architecture(tmp_path).steps


@pytest.mark.parametrize(
    ("change", "value", "usual"),
    [
        (torch.set_default_device, "meta", None),
        (torch.set_float32_matmul_precision, "medium", "highest"),
    ],
)
def test_the_callers_defaults_do_not_change_a_trace(change, value, usual):
    config = small_config("smollm3", hidden_size=256, intermediate_size=1024)
    expected = trace_model(config)
    change(value)
    try:
        assert trace_model(config) == expected
    finally:
        change(usual)


def test_tracing_leaves_the_callers_random_numbers_alone():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        trace_model(small_config("lfm2"))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_moe_text", "gpt_oss", "nemotron_h"])
def test_rounding_stays_within_the_check_at_real_sizes(kind):
    assert trace_model(transformers.AutoConfig.for_model(kind)).steps


def test_a_buffer_that_was_never_computed_is_not_read(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "_init_weights", lambda self, module: None)
    with pytest.raises(UnsupportedModelError, match="meta"):
        trace_model(small_config("smollm3"))
