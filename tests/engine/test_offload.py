"""A divided model, with the torch program as its device. tests/devices has one of another type."""

import warnings

import pytest
import torch
from architectures import IDS, error_of, random_model
from encoder_models import embedder
from safetensors.torch import load_file, save_file

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.backends.cpu.program import NativeProgram
from anybit.backends.placement import Placement
from anybit.backends.torch.program import TorchProgram
from anybit.engine import offload as planning
from anybit.engine.scheduling.capacity import measure


@pytest.fixture
def device(monkeypatch):
    """Its memory is the list's one number."""
    spare, usual = [2**40], Placement.spare_memory
    program = property(lambda own: NativeProgram if own.is_cpu else TorchProgram)
    monkeypatch.setattr(Placement, "program", program)
    monkeypatch.setattr(Placement, "has_own_memory", True)
    monkeypatch.setattr(
        Placement, "spare_memory", lambda own, size: usual(own, size) if own.is_cpu else spare[0]
    )
    placement = Placement(torch.device("cpu", 0), "It works.", lambda: ["any4"])
    monkeypatch.setattr("anybit.engine.model.place", lambda *_: placement)
    return spare


@pytest.mark.parametrize(
    ("name", "offload"), [("gemma3", "layers:2"), ("qwen3-moe", "experts,layers:1")]
)
def test_logits_match_transformers(device, name, offload, tmp_path):
    (model := random_model(name)).save_pretrained(tmp_path)
    assert error_of(tmp_path, model, IDS[:50], (45, 1), offload=offload, max_seq_len=64) < 0.005


def test_a_model_that_does_not_fit_gives_up_experts_and_says_so(device, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_WORKING_BYTES", 10**5)
    random_model("mixtral").save_pretrained(tmp_path)
    config, params = EngineConfig(max_seq_len=64), SamplingParams(max_tokens=4, temperature=0)
    whole = Engine.from_pretrained(tmp_path, config)
    assert whole.config.offload is None and not whole.model.offloaded_bytes
    device[0] = 2 * 10**5 + whole.model.weight_bytes - 1
    with pytest.warns(UserWarning, match="CPU runs the experts of 1 of 3 layers .* 'experts:1'"):
        divided = Engine.from_pretrained(tmp_path, config)
    assert divided.model.offloaded_bytes and divided.config.offload == "experts:1"
    assert (
        len({tuple(each.generate(IDS[:5], params)[0].token_ids) for each in (whole, divided)}) == 1
    )


def planned(folder, **settings):
    with warnings.catch_warnings(action="ignore"):
        return Engine.from_pretrained(folder, EngineConfig(**settings))


def with_context(folder, tokens):
    """Returns the bytes of its weights, and of a token's cache."""
    model = random_model("llama")
    model.config.max_position_embeddings = tokens
    model.save_pretrained(folder)
    engine = planned(folder, max_seq_len=16)
    return engine.model.weight_bytes, engine.model.page_bytes(engine.config) // 16


@pytest.mark.slow
def test_a_model_stays_whole_while_a_short_context_fits(device, tmp_path):
    weights, token = with_context(tmp_path, 8192)
    for tokens, settings, is_whole in [
        (1100, {}, True),
        (1000, {}, False),
        (2100, {"max_seq_len": 2048}, True),
        (2000, {"max_seq_len": 2048}, False),
        (200, {"max_seq_len": 128}, True),
        (200, {"kv_cache_bytes": 300 * token}, True),
        (200, {"kv_cache_bytes": 400 * token}, False),
    ]:
        device[0] = weights + 2 * tokens * token
        assert (planned(tmp_path, max_num_tokens=4, **settings).config.offload is None) == is_whole


@pytest.mark.parametrize("has_draft", [False, True])
def test_an_offloaded_model_has_room_for_its_cache_and_its_work(
    device, has_draft, tmp_path, monkeypatch
):
    """With one of three layers on the CPU. A draft keeps all of its own on the device."""
    monkeypatch.setattr(planning, "_WORKING_BYTES", 10**5)
    weights, token = with_context(tmp_path, 8192)
    settings = {"max_seq_len": 8192} | ({"draft_model": tmp_path} if has_draft else {})
    kept = weights - planned(tmp_path, offload="layers:1").model.offloaded_bytes
    cache = 8192 * token * (2 + 3 * has_draft) // 3
    for work, offload in [(2 * 10**5, "layers:1"), (10**5 - 1, "layers:2")]:
        device[0] = kept + 2 * cache + work
        assert planned(tmp_path, **settings).config.offload == offload


def test_the_plan_takes_a_float_models_pages_for_float16(device, tmp_path, monkeypatch):
    """The smaller that the CPU's pages are, the more of `kv_cache_bytes` the device holds."""
    monkeypatch.setattr(planning, "_WORKING_BYTES", 10**5)
    monkeypatch.setattr("anybit.models.offload._allocated", int)
    random_model("llama").save_pretrained(tmp_path)
    model = planned(tmp_path, offload="layers:1").model
    own, cpu = (each.page for each in model.cache_sizes(EngineConfig(kv_cache_dtype="float16")))
    for spare, offload in [(1, "layers:1"), (-1, "layers:2")]:
        device[0] = model.weight_bytes - model.offloaded_bytes + 100 * own + 10**5 + spare
        assert planned(tmp_path, kv_cache_bytes=100 * (own + cpu)).config.offload == offload


def test_a_vision_tower_causes_no_offloading_but_keeps_room_in_it(device, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_WORKING_BYTES", 10**5)
    (weights, _), file = with_context(tmp_path, 64), tmp_path / "model.safetensors"
    tower = torch.ones(planned(tmp_path, offload="layers:1").model.offloaded_bytes // 4)
    save_file(load_file(file) | {"vision_tower.weight": tower}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    device[0] = weights + 2 * 10**5 + 5000
    assert planned(tmp_path).config.offload is None
    device[0] -= 5001
    engine = planned(tmp_path)
    assert engine.config.offload == "layers:2"
    sizes = measure(engine.config, engine.model, None, 1)
    cache = sizes.budget // sizes.page * engine.model.cache_sizes(engine.config)[0].page
    assert 0 < cache <= (device[0] - tower.nbytes) // 2


def test_a_step_leaves_the_callers_modes_alone(device, tmp_path, monkeypatch):
    monkeypatch.setattr(Placement, "program", TorchProgram)
    random_model("llama").save_pretrained(tmp_path)
    program = planned(tmp_path, offload="layers:1", max_seq_len=16).core.program
    with torch.inference_mode(False), torch.autocast("cpu"):
        program.run([(IDS[:3], 0, [0], 1)])
        assert torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled()


def test_on_the_cpu_it_has_no_effect(tiny_llama):
    engine = Engine.from_pretrained(tiny_llama, EngineConfig(offload="layers:1"))
    assert type(engine.core.program) is NativeProgram


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload": "expert"}, "'experts:N'"),
        ({"offload": 3}, "'layers:N'"),
        ({"offload": "layers:1,layers:2"}, "one of each"),
        ({"offload": "layers", "pipeline_parallel": 2}, "does not go with"),
        ({"offload": "layers:1", "route": "eager"}, "eager route cannot do offload"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_by_name(tiny_llama, settings, message):
    with pytest.raises(AnybitError, match=message):
        Engine.from_pretrained(tiny_llama, EngineConfig(**settings))


def test_an_embedding_model_refuses_it(tmp_path):
    with pytest.raises(AnybitError, match="cannot do offload"):
        Engine.from_pretrained(embedder(tmp_path / "model"), EngineConfig(offload="layers"))


def test_false_means_none():
    assert EngineConfig.from_json('{"offload": false}') == EngineConfig(offload=" None")
    assert EngineConfig(offload="auto") == EngineConfig()
