"""The engine, with a part of its model on the CPU."""

import json
import warnings

import pytest
import torch
from architectures import IDS, error_of, random_adapter, random_model, with_quantized_experts
from every_feature import check_family
from oracle import engine_logits, relative_error

from anybit import AnybitError, Engine, EngineConfig, SamplingParams
from anybit.backends.cpu.program import NativeProgram
from anybit.backends.placement import Placement
from anybit.engine import offload as planning
from anybit.engine import packed
from anybit.engine.scheduling.capacity import measure
from anybit.ir.division import matrices_of
from anybit.ir.step import EMBEDDED, Capacity
from anybit.models import offload as sizing

pytestmark = pytest.mark.gpu

STEPS = {"ids": IDS[:50], "steps": (45, 1)}  # past the sliding window
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


def load(folder, **settings):
    return Engine.from_pretrained(folder, EngineConfig(**{"max_seq_len": 64} | settings))


def check_sides(engine):
    """The weights are where the engine says, and the CPU's run on the C++ kernels."""
    sides = engine.model.sides
    assert [placement.device for placement, _ in sides] == [engine.device, torch.device("cpu")]
    for placement, graph in sides:
        matrices = [each for node in graph.nodes for each in matrices_of(node)]
        assert {each.data.device for each in matrices} == {placement.device}
    assert sides[1][0].program is NativeProgram


@pytest.mark.parametrize(
    ("name", "offload"),
    [
        ("llama-biases", "layers:1"),
        ("gemma3", "layers:2"),
        ("phi3-longrope", "layers"),
        ("gpt2", "layers:1"),
        ("mixtral", "experts:2"),
        ("qwen3-moe", "experts,layers:1"),
    ],
)
def test_logits_match_transformers_and_the_whole_engine(gpu, name, offload, tmp_path):
    (model := random_model(name)).save_pretrained(tmp_path)
    assert error_of(tmp_path, model, **STEPS, offload=offload, max_seq_len=64) < 0.005
    divided, whole = load(tmp_path, offload=offload), load(tmp_path, offload="none")
    check_sides(divided)
    assert relative_error(*(engine_logits(each, **STEPS) for each in (divided, whole))) < 0.002


def test_quantized_experts_are_packed_for_their_own_side(gpu, tmp_path):
    folder, model = with_quantized_experts("qwen3-moe", tmp_path)
    settings = {"offload": "experts:1", "activations": "float", "max_seq_len": 64}
    assert error_of(folder, model, **STEPS, **settings) < 0.005


def test_the_cpu_maps_its_part_if_that_is_most(gpu, quantized_llama, monkeypatch):
    copies, mapped = [], packed.mapped_matrices
    monkeypatch.setattr(packed, "_SMALLEST", 0)
    monkeypatch.setattr(
        packed, "mapped_matrices", lambda *own: copies.append(mapped(*own)) or copies[-1]
    )
    few, most = (
        load(quantized_llama, offload=each, activations="float") for each in ("layers:1", "layers")
    )
    (copy,) = copies
    held = {id(each.data) for node in most.model.sides[1][1].nodes for each in matrices_of(node)}
    assert len(held) == 14 and held < {id(each.data) for each in copy.values()}
    assert relative_error(*(engine_logits(each, IDS[:4], ()) for each in (few, most))) < 0.002


@pytest.mark.parametrize(
    ("kind", "offload"),
    [
        ("lfm2", "layers"),  # a convolution's state
        ("qwen3_5_moe_text", "experts,layers:1"),  # a state on one side, and pages on the other
        ("gpt_oss", "experts"),  # windows, and experts with biases
        ("gemma4", "layers:2"),  # whose last layers read the caches of earlier ones
        ("deepseek_v3", "layers:1"),  # latent attention
    ],
)
def test_traced_models_batch_adapt_and_reuse_prefixes(gpu, kind, offload, tmp_path):
    engine = check_family(kind, tmp_path, offload=offload)
    assert engine.model.is_traced
    check_sides(engine)


def test_adapters_on_experts_and_with_new_tokens_share_a_step(gpu, tmp_path):
    model, folders = random_model("mixtral", 2), {name: tmp_path / name for name in "ab"}
    model.save_pretrained(tmp_path)
    new = {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"], "vocabulary": 104}
    models = [
        model,
        random_adapter(model, folders["a"]),
        random_adapter(model, folders["b"], **new),
    ]
    program = load(tmp_path, offload="experts,layers:1", adapters=folders).core.program
    for position, numbers in enumerate([[0, 1, 2], [2, 0]]):
        chunks = [([IDS[position]], position, [each], 1) for each in numbers]
        for number, ours in zip(numbers, torch.tensor(program.run(chunks, numbers)), strict=True):
            theirs = models[number](torch.tensor([IDS[: position + 1]])).logits[0, -1]
            assert relative_error(ours[: len(theirs)], theirs) < 0.005


def test_embeddings_go_in_and_hidden_states_come_out(gpu, tmp_path):
    model, given = random_model("llama", 2), torch.randn(2, 72)
    model.save_pretrained(tmp_path)
    engine = load(tmp_path, offload="layers:1")
    program = engine.model.capture(engine.config, Capacity(8, 8, 16, 1))
    theirs = model(inputs_embeds=given[None], output_hidden_states=True)
    for hidden, wanted in enumerate([theirs.logits, theirs.hidden_states[-1]]):
        ours = program.run([([EMBEDDED] * 2, 0, [0], 2)], (), given, bool(hidden))
        assert relative_error(torch.tensor(ours), wanted[0]) < 0.005


def test_guesses_change_no_token(gpu, tmp_path):
    random_model("llama", 2).save_pretrained(tmp_path)
    prompt = [7, 8, 9] * 5
    wanted = load(tmp_path, device="cpu").generate(prompt, GREEDY)[0].token_ids
    for guessing in ({"speculation": "ngram"}, {"draft_model": tmp_path}):
        engine = load(tmp_path, offload="layers:1", **guessing)
        assert engine.generate(prompt, GREEDY)[0].token_ids == wanted


@pytest.mark.parametrize("side", [0, 1])
def test_a_step_that_fails_on_either_side_leaves_the_next_right(gpu, side, tmp_path, monkeypatch):
    random_model("mixtral", 2).save_pretrained(tmp_path)
    program, chunks = load(tmp_path, offload="experts").core.program, [(IDS[:3], 0, [0], 1)]
    wanted, copies, copy = program.run(chunks).copy(), [], torch.Tensor.copy_

    def interrupted(*arguments):
        if len(copies) == 2:  # with the CPU's step under way
            raise KeyboardInterrupt
        copies.append(1)
        return copy(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if side:
            patch.setattr(torch.Tensor, "copy_", interrupted)
        else:
            patch.setattr(program.programs[0], "_add", lambda a, b: interrupted(a.clone(), a + b))
        program.run(chunks)
    assert (program.run(chunks) == wanted).all()


@pytest.mark.parametrize(("name", "kind"), [("llama", "layers"), ("mixtral", "experts")])
def test_as_little_as_must_goes_to_the_cpu(free_memory, name, kind, tmp_path, monkeypatch):
    (model := random_model(name)).save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "_WORKING_BYTES", 100_000)  # above twice the cache of 64 tokens
    monkeypatch.setattr(planning.Planner, "_step_bytes", lambda *_: 100_000)
    monkeypatch.setattr(sizing, "_allocated", int)  # as the simulated device allocates
    layer = model.model.layers[0]
    whole, part = (
        sum(each.nbytes for each in module.parameters() if each.dim() > 1)
        for module in (model, layer if kind == "layers" else layer.mlp.experts)
    )
    prompt, limits = IDS[:4], {"max_num_tokens": 4, "max_batch_size": 1}
    wanted = load(tmp_path, device="cpu").generate(prompt, GREEDY)[0].token_ids
    cases = [(0, None), (1, f"{kind}:1"), (part + 1, f"{kind}:2")]
    cases += [(3 * part + 1, "experts:3,layers:1")] * (kind == "experts")
    for missing, offload in cases:
        free_memory(whole + 200_000 - missing)
        with warnings.catch_warnings(record=True, action="always") as said:
            engine = load(tmp_path, **limits)
        assert engine.config.offload == offload
        assert ["does not fit sim:0" in str(each.message) for each in said] == [True] * bool(
            offload
        )
        assert ("The CPU runs the " in engine.device_reason) == bool(offload)
        assert engine.generate(prompt, GREEDY)[0].token_ids == wanted
        engine.close()
    free_memory(whole - 1)
    with pytest.raises(AnybitError, match="keep more on the CPU with offload"):
        load(tmp_path, offload="none")


def test_the_plan_counts_the_packed_weights(gpu, quantized_llama, tmp_path, monkeypatch):
    planners, plan = [], planning.Planner.plan
    monkeypatch.setattr(sizing, "_allocated", int)
    monkeypatch.setattr(planning.Planner, "plan", lambda own: planners.append(own) or plan(own))
    for folder in (quantized_llama, with_quantized_experts("qwen3-moe", tmp_path)[0]):
        model = load(folder, offload="layers:1").model
        planned = planners.pop().needed_bytes(model.plan.offload) - 2 * planning._WORKING_BYTES
        assert planned == model.weight_bytes - model.offloaded_bytes


@pytest.mark.parametrize(("spare", "pages"), [((20, 1000), 5), ((1000, 14), 7)])
def test_the_side_that_fills_first_limits_the_cache(gpu, spare, pages, tmp_path, monkeypatch):
    """The device has two layers and the CPU one, and the cache takes half of what is spare."""
    random_model("qwen3").save_pretrained(tmp_path)
    engine = load(tmp_path, offload="layers:1")
    device, cpu = (each.page for each in engine.model.cache_sizes(engine.config))
    room = spare[0] * device // 2 + 8, spare[1] * cpu + 8
    monkeypatch.setattr(Placement, "spare_memory", lambda own, _: room[own.is_cpu])
    found = measure(engine.config, engine.model, None, 1)
    assert found.page == device + cpu and found.budget // found.page == pages
    assert load(tmp_path, offload="layers:1", max_seq_len=None).config.max_seq_len == 16 * pages


@pytest.mark.parametrize(("offload", "is_bounded"), [("experts", False), ("layers:1", True)])
def test_idle_prefixes_are_bounded_if_the_cpu_holds_some(
    gpu, offload, is_bounded, tmp_path, monkeypatch
):
    monkeypatch.setattr("anybit.engine.scheduling.capacity._IDLE_BYTES", 0)
    random_model("qwen3-moe").save_pretrained(tmp_path)
    blocks = load(tmp_path, offload=offload).core.scheduler.allocator
    assert blocks.idle_limit == (0 if is_bounded else blocks.count)


def test_the_commands_take_it(gpu, quantized_llama, anybit, capsys, monkeypatch):
    monkeypatch.setattr("anybit.measure.engine.read_bandwidth", lambda _: 1e9)
    monkeypatch.setattr("anybit.measure.engine.bench_model.__defaults__", (None, 2, 1))
    (config := quantized_llama / "engine.json").write_text('{"max_seq_len": 64}')
    options = quantized_llama, "--engine-config", config, "--offload"
    report = json.loads(anybit("bench", *options, "layers:1", "--tokens", 4, "--json"))
    assert "+" in report["instruction_set"] and min(report["decode_split"].values()) > 0
    assert "has no experts" in anybit("run", *options, "experts", "Hi", fails=True)
