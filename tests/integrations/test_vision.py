import base64
import copy
import functools
import io
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vision_models import FAMILIES, ID, asked, build, picture

import anybit
from anybit import Engine, EngineConfig, SamplingParams
from anybit.engine.inputs import PromptTooLongError
from anybit.errors import InputError, UnsupportedModelError
from anybit.integrations.transformers.vision import tower
from anybit.quantization.plan import plan

GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=5, ignore_eos=True)
QUICK = ("idefics3", "gemma3", "qwen3_vl")
EAGER = ("qwen3_vl", "mllama", "paligemma")
EVERY = [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
CAT, DOG = picture(0), picture(1, (30, 44))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def built(name):
        model, processor = build(name, folder := tmp_path_factory.mktemp(name))
        return SimpleNamespace(folder=folder, model=model, processor=processor)

    return built


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("traces"))


@pytest.fixture(autouse=True)
def traces_once(isolated, cache, monkeypatch):
    monkeypatch.setenv("ANYBIT_CACHE", cache)


@pytest.fixture
def engine(family):
    return Engine.from_pretrained(family("idefics3").folder)


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one each time that a tower runs."""
    calls, encode = [], tower.Tower._encode
    monkeypatch.setattr(tower.Tower, "_encode", lambda *args: calls.append(1) or encode(*args))
    return calls


def their_inputs(processor, chat):
    if processor.chat_template:
        return processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    parts = chat[0]["content"]
    images = [each["image"] for each in parts if "image" in each]
    text = "".join(each.get("text", "") for each in parts)
    return processor(text=[text], images=[images], return_tensors="pt")


def assert_agrees(engine, built, chat):
    """Returns the answer as a message."""
    (ours,) = engine.generate(chat, GREEDY)
    inputs = dict(their_inputs(built.processor, chat))
    inputs.pop("labels", None)
    prompt = engine.encode(chat)
    assert getattr(prompt, "ids", prompt) == inputs["input_ids"][0].tolist()
    theirs = built.model.generate(
        **inputs,
        max_new_tokens=len(ours.token_ids),
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda _, ids: [ours.token_ids[len(ids) - len(prompt)]],
    )
    for found, logits in zip(ours.logprobs, theirs.logits, strict=True):
        wanted = logits[0].log_softmax(-1)[list(found)]
        torch.testing.assert_close(torch.tensor(list(found.values())), wanted, atol=5e-3, rtol=0)
    return {"role": "assistant", "content": [{"type": "text", "text": "Hm."}]}


def converse(engine, built, encodings):
    question = "What is this, if I may ask, and where is it from?"
    assert_agrees(engine, built, [asked(DOG, question)])
    encodings.clear()
    answer = assert_agrees(engine, built, chat := [asked(CAT, question)])
    if not built.processor.chat_template:
        return
    before = engine.core.computed_tokens
    answer = assert_agrees(engine, built, chat := [*chat, answer, asked("Why?")])
    computed = engine.core.computed_tokens - before
    assert_agrees(engine, built, [*chat, answer, asked("And", picture(2), "or", DOG, "?")])
    assert_agrees(engine, built, [asked("No picture.")])
    if built.model.config.model_type != "mllama":  # whose tower runs only inside its forward
        assert len(encodings) == 2 and computed < 60


@pytest.mark.parametrize("name", EVERY)
def test_a_chat_with_images_agrees_with_transformers(name, family, encodings):
    engine = Engine.from_pretrained(family(name).folder)
    converse(engine, family(name), encodings)
    assert engine.route == ("eager" if name in EAGER else "native"), engine.route_reason


def test_every_shape_of_an_image_part_gives_one_answer(engine, tmp_path):
    CAT.save(file := io.BytesIO(), "PNG")
    (path := tmp_path / "cat.png").write_bytes(data := file.getvalue())
    encoded = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{encoded}"
    parts = [
        *({"type": "image", "image": each} for each in (CAT, data, path, url)),
        {"type": "image", "path": str(path)},
        {"type": "image", "url": url},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
    ]
    chats = [[{"role": "user", "content": [part, "What?"]}] for part in parts]
    *same, other = engine.generate([*chats, [asked(picture(5), "What?")]], GREEDY)
    assert all(each == same[0] for each in same) and other.logprobs != same[0].logprobs
    assert "".join(engine.stream(chats[0], GREEDY)) == same[0].text


def test_a_tools_image_keeps_its_place(engine):
    """Its result becomes a message before the one that held it."""
    result = {"type": "tool_result", "tool_use_id": "1", "content": asked(DOG)["content"]}
    nested = [{"role": "user", "content": [*asked(CAT)["content"], result]}]
    flat = [asked(DOG) | {"role": "tool"}, asked(CAT)]
    moved, wanted, other = engine.generate([nested, flat, flat[::-1]], GREEDY)
    assert moved.logprobs[0] == pytest.approx(wanted.logprobs[0], abs=1e-4) != other.logprobs[0]


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_typed_control_tokens_stay_text(name, family):
    engine = Engine.from_pretrained(family(name).folder)
    typed = "<image><open><soft><end>"
    plain, tricky = (engine.encode([asked(each, CAT, each)]) for each in ("?" * len(typed), typed))
    controls = [[each if each in ID.values() else -1 for each in p.ids] for p in (plain, tricky)]
    assert controls[0] == controls[1] and engine.tokenizer.decode(tricky.ids).count(typed) == 2
    for ours, other in zip(tricky.spans, plain.spans, strict=True):
        assert (ours.start, ours.bidirectional) == (other.start, name == "gemma3")
        assert torch.equal(ours.embeddings, other.embeddings)


def test_only_the_callers_own_chats_may_name_files(engine, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    assert engine.generate([asked(path)], GREEDY)[0].token_ids
    with pytest.raises(InputError, match="No path is opened"):  # as the server makes requests
        engine.inputs().requests([asked(path)], GREEDY)


def test_mistakes_are_refused_before_the_tower_runs(engine, family, tiny_llama, encodings):
    with pytest.raises(PromptTooLongError):
        engine.generate([asked(*map(picture, range(10, 30)))])
    with pytest.raises(InputError, match=r"Message 1: .* holds no image"):
        engine.generate([{"role": "user", "content": [{"type": "image"}]}])
    with pytest.raises(InputError, match="only text and images"):
        engine.generate([asked(CAT), {"role": "user", "content": [{"type": "audio"}]}])
    with pytest.raises(InputError, match="cannot take this chat's images"):
        engine.encode([asked(CAT, "?")], chat_template="{{ messages[0].content[1].text }}")
    with pytest.raises(InputError, match="cannot see images"):
        Engine.from_pretrained(tiny_llama).generate([asked(CAT, "What?")])
    assert not encodings


def test_only_the_latest_outputs_of_the_tower_are_kept(family, encodings, monkeypatch):
    monkeypatch.setattr(tower, "_REMEMBERED_BYTES", 2 * 16 * 64 * 4)  # two images
    engine = Engine.from_pretrained(family("gemma3").folder)
    for number, (seed, total) in enumerate([(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]):
        engine.generate([asked(str(number), picture(seed))], GREEDY)
        assert len(encodings) == total


def test_the_pipeline_takes_images_as_transformers_does(engine, family):
    chat = [asked(CAT, "What?")]
    wanted = engine.generate(chat, replace(GREEDY, ignore_eos=False))[0].text
    options = {"max_new_tokens": 4, "do_sample": False}
    pipe = anybit.pipeline("image-text-to-text", family("idefics3").folder, **options)
    whole = [*chat, {"role": "assistant", "content": wanted}]
    assert pipe(text=chat) == pipe(chat) == [{"input_text": chat, "generated_text": whole}]
    assert pipe(text=[chat, chat], return_full_text=False)[1][0]["generated_text"] == wanted
    assert pipe(CAT, "What?") == [{"input_text": "What?", "generated_text": "What?" + wanted}]
    pipe = anybit.pipeline("text-generation", family("idefics3").folder, **options)
    assert pipe(chat) == [{"generated_text": whole}]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_so_does_the_eager_route_in_short_chunks(name, family, encodings):
    config = EngineConfig(route="eager", max_num_tokens=32, max_batch_size=4)
    converse(Engine.from_pretrained(family(name).folder, config), family(name), encodings)


def test_the_engine_leaves_a_graph_that_cannot_honour_the_images(family):
    folder, chat = family("qwen3_vl").folder, [asked(CAT, "What?")]
    engine, text = Engine.from_pretrained(folder), [asked("Hello")]
    wanted = engine.generate(text, GREEDY)[0].text
    under_way = engine.stream(text, GREEDY)
    assert engine.route == "native"
    with pytest.warns(UserWarning, match="Running on Transformers"):
        answers = engine.generate([text, chat, text], GREEDY)
    assert engine.route == "eager" and "the decoder's" in engine.route_reason
    assert "".join(under_way) == answers[0].text == answers[2].text == wanted
    with pytest.raises(UnsupportedModelError, match="the graph lacks"):
        Engine.from_pretrained(folder, EngineConfig(route="native")).generate(chat)


@pytest.mark.slow
def test_an_adapter_on_the_tower_sees_through_it(family, tmp_path):
    from peft import LoraConfig, get_peft_model

    built = family("idefics3")
    settings = LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(built.model), settings)
    tuned.save_pretrained(tmp_path)
    engine = Engine.from_pretrained(built.folder, EngineConfig(adapters={"it": tmp_path}))
    chat = [asked(CAT, "What?")]
    for adapter, model in ((None, built.model), ("it", tuned)):
        (found,) = engine.generate(chat, replace(GREEDY, adapter=adapter))
        wanted = model(**their_inputs(built.processor, chat)).logits[0, -1].log_softmax(-1)
        first = found.logprobs[0]
        assert list(first.values()) == pytest.approx(wanted[list(first)].tolist(), abs=5e-3)


@pytest.mark.slow
def test_an_adapter_beside_the_weights_tunes_the_native_decoder(family, tmp_path):
    from peft import LoraConfig, get_peft_model

    built = family("idefics3")
    settings = LoraConfig(target_modules=r".*text_model.*(q|down)_proj", init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(built.model), settings)
    tuned.save_pretrained(folder := shutil.copytree(built.folder, tmp_path / "tuned"))
    engine = Engine.from_pretrained(folder)
    assert_agrees(engine, SimpleNamespace(model=tuned, processor=built.processor), [asked(CAT)])
    assert engine.route == "native"


@pytest.mark.slow
def test_a_config_without_a_section_for_its_decoder_sees_too(family, tmp_path):
    folder = shutil.copytree(family("qwen2_vl").folder, tmp_path / "flat")
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config.pop("text_config") | config))
    assert_agrees(Engine.from_pretrained(folder), family("qwen2_vl"), [asked(CAT, "What?")])


@pytest.mark.parametrize("route", ["native", "eager"])
def test_images_that_are_encoded_together_hide_no_text_between_them(route, family, monkeypatch):
    monkeypatch.setattr(tower.Tower, "_count", lambda *_: 0)
    engine = Engine.from_pretrained(family("idefics3").folder, EngineConfig(route=route))
    for between in ("is a cat, and this a dog", "is a dog, and this a cat"):
        assert_agrees(engine, family("idefics3"), [asked(CAT, between, DOG, " Which is which?")])


@pytest.mark.parametrize("config", [{}, {"format": "int4", "embedding_format": "int4"}])
def test_a_tower_keeps_six_bits_unless_it_is_named(config, family):
    overrides = {"connector": "int4"}
    targets = plan(family("idefics3").model, anybit.QuantConfig(**config, overrides=overrides))
    for target in targets:
        if "vision_model" in target.key:
            assert target.grid.bits == 6 and target.is_pinned
        elif "proj" in target.key:
            assert target.grid.bits == 4
    assert any("vision_model" in target.key for target in targets)
