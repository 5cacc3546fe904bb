"""`anybit merge`, against PEFT with the adapter unmerged."""

import json
import shutil

import pytest
import torch
import transformers as tf
from architectures import BASE
from foreign import gptq_model
from oracle import engine_logits
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from anybit import Engine, EngineConfig, QuantConfig, QuantizedTensor
from anybit.apps.open_model import open_folder
from anybit.integrations.transformers.quantize import quantize_to_folder
from anybit.nn.layers import set_activations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = "One and one make two, and two and two make four. "
EXACT = EngineConfig(activations="float")
ALL = {"target_modules": "all-linear"}
Q = {"target_modules": ["q_proj"]}


def load(folder, kind=tf.AutoModelForCausalLM, **options):
    model = kind.from_pretrained(folder, dtype=torch.float32, **options)
    set_activations(model, "float")
    return model


def logits(model, ids):
    with torch.no_grad():
        return model.eval()(ids).logits


def stirred(model, size=0.01, **settings):
    tuned = get_peft_model(model, LoraConfig(r=4, **settings))
    for each in tuned.parameters():
        each.data += torch.randn_like(each) * size if each.requires_grad else 0
    return tuned


@pytest.fixture
def merge(anybit, tmp_path):
    """Saves the adapter, and returns the command's report. The result is in `merged`."""

    def run(model, tuned, *flags):
        if tuned is not None:
            tuned.save_pretrained(tmp_path / "adapter")
        command = "merge", model, tmp_path / "adapter", "-o", tmp_path / "merged", "--force"
        return json.loads(anybit(*command, "--json", *flags))

    return run


def in_bfloat16(folder, target):
    shutil.copytree(folder, target)
    tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(target)
    return target


def trained(folder, ids, steps, rate):
    tuned = get_peft_model(load(folder), LoraConfig(r=4, **ALL))
    optimizer = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], rate)
    for _ in range(steps):
        optimizer.zero_grad()
        tuned(ids, labels=ids).loss.backward()
        optimizer.step()
    return tuned


def encoded(folder, text):
    return tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids


@pytest.mark.parametrize("source", ["float", "balanced", "trellis", "import", "bfloat16 --float"])
def test_a_light_tuning_keeps_its_gain(
    anybit, merge, tiny_llama, quantized_llama, tmp_path, little_calibration, source
):
    named, base = tiny_llama, quantized_llama
    if source == "balanced":
        named = base = tmp_path / "base"
        config = QuantConfig(effort="balanced")
        quantize_to_folder(str(tiny_llama), base, config, calibration=[TEXT * 25])
    elif source == "trellis":
        quantize_to_folder(str(tiny_llama), named := tmp_path / "base", QuantConfig("trellis4"))
        base = named
    elif source == "import":
        gptq_model(tiny_llama, named := tmp_path / "gptq")
        base = open_folder(str(named))
    elif source != "float":
        named = base = in_bfloat16(tiny_llama, tmp_path / "half")
    flags, ids = source.split()[1:], encoded(base, "Two and one make three, and four make four.")

    def loss(values):
        return torch.nn.functional.cross_entropy(values[:-1], ids[0, 1:]).item()

    start = loss(logits(load(base), ids)[0])
    tuned = trained(base, encoded(base, TEXT), 1, 6e-4)
    gain = start - loss(logits(tuned, ids)[0])
    assert 0.002 < gain < 0.05
    report = merge(named, tuned, *flags)
    assert report["update_kept"] == pytest.approx(1, abs=0.03)
    assert start - loss(logits(load(tmp_path / "merged"), ids)[0]) > 0.95 * gain
    if flags:
        assert {each["format"] for each in report["model"]["tensors"]} == {"bfloat16"}
        return
    if source == "import":
        command = "merge", named, tmp_path / "adapter", "-o", named, "--force"
        assert str(named) in anybit(*command, fails=True)
    factors = sum(each.numel() for each in tuned.parameters() if each.requires_grad)
    assert (report["method"], report["added_bytes"]) == ("low-rank term", 2 * factors)
    engines = [Engine.from_pretrained(each, EXACT) for each in (base, tmp_path / "merged")]
    before, after = (loss(engine_logits(each, ids[0].tolist(), ())) for each in engines)
    assert before - after > 0.95 * gain


@pytest.mark.parametrize(
    ("steps", "rate", "method", "names_floats"),
    [(1, 6e-4, "low-rank term", True), (25, 2e-2, "refit", True), (25, 2e-2, "refit", False)],
)
def test_held_out_data_chooses_the_smallest_result_that_keeps_the_gain(
    merge, tiny_llama, tmp_path, monkeypatch, steps, rate, method, names_floats
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    floats = shutil.copytree(tiny_llama, tmp_path / "models--some--llama/snapshots" / ("a" * 40))
    (data := tmp_path / "held-out.txt").write_text(TEXT * 2)
    quantize_to_folder(str(floats), base := tmp_path / "base", QuantConfig("int6"))
    ids = encoded(base, TEXT * 2)
    tuned = trained(base, ids, steps, rate)
    report = merge(floats if names_floats else base, tuned, "--data", data, "--format", "int6")
    assert report["method"] == method
    assert (report["added_bytes"] == 0) == (method == "refit")
    models = load(base), tuned, load(tmp_path / "merged")
    start, best, found = (each.eval()(ids, labels=ids).loss.item() for each in models)
    assert start - found > 0.95 * (start - best)
    assert report["losses"]["gain_kept"] == pytest.approx(
        (start - found) / (start - best), abs=0.01
    )


def test_a_refit_keeps_a_version_1_budget_to_tables(merge, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    floats = shutil.copytree(tiny_llama, tmp_path / "models--some--llama/snapshots" / ("a" * 40))
    (data := tmp_path / "held-out.txt").write_text(TEXT * 2)
    quantize_to_folder(str(floats), base := tmp_path / "base", QuantConfig(bits=7, family="table"))
    config = json.loads((base / "config.json").read_text())
    del config["quantization_config"]["family"]  # which the first release did not have
    (base / "config.json").write_text(json.dumps(config))
    report = merge(base, trained(base, encoded(base, TEXT * 2), 25, 2e-2), "--data", data)
    assert report["method"] == "refit"
    assert not any("trellis" in each["format"] for each in report["model"]["tensors"])


@pytest.mark.parametrize("source", ["bfloat16", "quantized"])
def test_a_float_merge_of_zeros_is_the_model_that_was_named(merge, tiny_llama, tmp_path, source):
    named = in_bfloat16(tiny_llama, tmp_path / "half")
    if source == "quantized":
        quantize_to_folder(str(named), named := tmp_path / "packed", QuantConfig())
    report = merge(named, get_peft_model(load(named), LoraConfig(**ALL)), "--float")
    assert report["kl_divergence"] < 1e-9 and report["update_kept"] is None
    merged = load(tmp_path / "merged")
    for name, weight in load(named).named_parameters():
        assert type(merged.get_parameter(name)) is torch.nn.Parameter
        assert merged.get_parameter(name).equal(weight)


@pytest.mark.parametrize("flags", [(), ("--float",)])
@pytest.mark.parametrize(
    ("is_tied", "added", "settings"),
    [
        (True, 3, Q),
        (False, 3, Q),
        (True, 3, Q | {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, 3, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, 3, Q | {"trainable_token_indices": [5, 257, 259]}),
        (False, 3, Q | {"trainable_token_indices": {"embed_tokens": [259], "lm_head": [5]}}),
        (True, 3, {"target_modules": ["embed_tokens"]}),
        (True, 0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, 0, {"target_modules": ["lm_head"]}),
    ],
)
def test_adapters_on_the_vocabulary_merge(
    merge, tiny_llama, tmp_path, flags, is_tied, added, settings
):
    named = shutil.copytree(tiny_llama, tmp_path / "model")
    if not is_tied:
        config = tf.AutoConfig.from_pretrained(named, tie_word_embeddings=False)
        tf.AutoModelForCausalLM.from_config(config).save_pretrained(named)
    for path in named.glob("tokenizer*"):  # which spares the test the built-in text
        path.unlink()
    if not flags:
        quantize_to_folder(str(named), named := tmp_path / "packed", QuantConfig())
    ids, model = torch.tensor([[5, 256 + added, 9, 255 + added, 5]]), load(named)
    model.resize_token_embeddings(257 + added, mean_resizing=False)
    size = 1e-3 if "modules_to_save" in settings else 0.01  # too light for any rounding
    start, tuned = logits(model, ids), stirred(model, size, **settings)
    wanted, report = logits(tuned, ids), merge(named, tuned, *flags)
    merged = load(tmp_path / "merged")
    assert (logits(merged, ids) - wanted).norm() < 0.03 * (wanted - start).norm()
    if not flags and "modules_to_save" not in settings:
        assert isinstance(merged.lm_head.weight, QuantizedTensor)
    if settings.get("ensure_weight_tying"):
        assert "lm_head.weight" not in {each["name"] for each in report["model"]["tensors"]}


@pytest.mark.parametrize(("size", "format"), [(1e-3, "float32"), (4e-3, "int8"), (0.03, "int6")])
def test_a_trained_head_takes_the_narrowest_format_that_holds_it(
    merge, quantized_llama, tmp_path, size, format
):
    ids, model = torch.tensor([[4, 5, 6]]), load(quantized_llama)
    start, tuned = logits(model, ids), stirred(model, size, modules_to_save=["lm_head"], **Q)
    wanted, tensors = logits(tuned, ids), merge(quantized_llama, tuned)["model"]["tensors"]
    assert {each["name"]: each["format"] for each in tensors}["lm_head.weight"] == format
    miss = logits(load(tmp_path / "merged"), ids) - wanted
    assert miss.square().sum() < 0.05 * (wanted - start).square().sum()


def test_the_adapters_tokenizer_and_template_come_along(merge, quantized_llama, tmp_path):
    tokenizer, model = tf.AutoTokenizer.from_pretrained(quantized_llama), load(quantized_llama)
    tokenizer.add_special_tokens({"eos_token": "<over>"})
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]<over>{% endfor %}"
    tokenizer.save_pretrained(adapter := tmp_path / "adapter")
    # As older trainers saved it, which the model's own template file would hide.
    settings = json.loads((adapter / "tokenizer_config.json").read_text())
    settings["chat_template"] = tokenizer.chat_template
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    (adapter / "chat_template.jinja").unlink()
    (adapter / "hf_token.txt").write_text("private")
    (quantized_llama / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    model.resize_token_embeddings(258)
    merge(quantized_llama, stirred(model, **Q))
    found = tf.AutoTokenizer.from_pretrained(merged := tmp_path / "merged")
    chat = [{"role": "user", "content": "Hi"}]
    assert found.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
    assert found.eos_token_id == 257 in tf.GenerationConfig.from_pretrained(merged).eos_token_id
    assert not [*merged.glob("adapter*"), *merged.glob("hf_token.txt")]


def test_the_adapters_generation_config_and_licence_come_along(merge, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, base := tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 3, "temperature": 0.6}')
    (tmp_path / "adapter").mkdir()
    own = {"do_sample": True, "top_k": 7, "eos_token_id": [5]}
    (tmp_path / "adapter/generation_config.json").write_text(json.dumps(own))
    (base / "LICENSE").write_text("The model's")
    (tmp_path / "adapter/LICENSE").write_text("The adapter's")
    merge(base, stirred(load(base), **Q), "--float")
    licences = {each.name: each.read_text() for each in tmp_path.glob("merged/LICENSE*")}
    assert licences == {"LICENSE": "The model's", "LICENSE.adapter": "The adapter's"}
    found = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert found == own | {"eos_token_id": [3, 5]}


def test_a_template_alone_comes_along(merge, quantized_llama, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/chat_template.jinja").write_text("{{ messages[0].content }}!")
    merge(quantized_llama, stirred(load(quantized_llama), **Q))
    found = tf.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert found.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"


@pytest.mark.filterwarnings("ignore:The fit is unweighted")
@pytest.mark.parametrize("flags", [(), ("--float",)])
@pytest.mark.parametrize(
    ("kind", "saved_as", "trained_as", "task"),
    [
        ("bert", tf.AutoModelForPreTraining, tf.AutoModelForSequenceClassification, "SEQ_CLS"),
        ("bert", tf.AutoModelForMaskedLM, tf.AutoModelForTokenClassification, "TOKEN_CLS"),
        ("llama", tf.AutoModelForCausalLM, tf.AutoModelForSequenceClassification, None),
        ("t5", tf.AutoModelForSeq2SeqLM, tf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
    ],
)
def test_other_kinds_of_model_merge(merge, tmp_path, flags, kind, saved_as, trained_as, task):
    sizes = (
        BASE | {"num_hidden_layers": 1} | ({"d_ff": 64, "num_layers": 1} if kind == "t5" else {})
    )
    saved_as.from_config(tf.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path / "m")
    options = {} if flags else {"quantization_config": QuantConfig()}
    model = load(tmp_path / "m", trained_as, num_labels=3, **options)
    inputs = {"input_ids": torch.tensor([[4, 5, 6]])}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if kind == "t5" else {}
    start = model(**inputs).logits
    tuned = stirred(model, task_type=task, modules_to_save=None if task else ["score"]).eval()
    wanted, report = tuned(**inputs).logits, merge(tmp_path / "m", tuned, *flags)
    assert report["update_kept"] == pytest.approx(1, abs=0.01)
    merged = load(tmp_path / "merged", trained_as)
    assert (merged(**inputs).logits - wanted).norm() < 0.02 * (wanted - start).norm()
    assert any(each["quantized"] for each in report["model"]["tensors"]) != bool(flags)


@pytest.mark.filterwarnings("ignore:The fit is unweighted")
@pytest.mark.parametrize("flags", [(), ("--float",)])
def test_lora_on_fused_experts_merges(merge, tmp_path, flags):
    sizes = BASE | {"num_hidden_layers": 1, "num_local_experts": 4, "initializer_range": 0.1}
    config = tf.AutoConfig.for_model("mixtral", **sizes)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "floats")
    quantize_to_folder(str(tmp_path / "floats"), named := tmp_path / "packed", QuantConfig())
    ids = torch.tensor([[4, 5, 6, 7]])
    stirred(load(tmp_path / "floats"), 0.03, **ALL).save_pretrained(tmp_path / "adapter")
    wanted = logits(PeftModel.from_pretrained(load(named), tmp_path / "adapter"), ids)
    merge(named, None, *flags)
    miss = logits(load(tmp_path / "merged"), ids) - wanted
    assert miss.norm() < 0.02 * (wanted - logits(load(named), ids)).norm()


@pytest.mark.parametrize("is_named", [False, True])
def test_an_adapter_beside_the_weights_is_merged_once(merge, quantized_llama, tmp_path, is_named):
    ids, tuned = torch.tensor([[4, 5, 6]]), stirred(load(quantized_llama), **Q)
    tuned.save_pretrained(tmp_path / "own")
    if not is_named:
        tuned = stirred(tuned.merge_and_unload(), target_modules=["up_proj"])
    for path in (tmp_path / "own").glob("adapter*"):
        shutil.copy(path, quantized_llama)
    merge(quantized_llama, tuned)
    found = logits(load(tmp_path / "merged"), ids)
    torch.testing.assert_close(found, logits(tuned, ids), rtol=0, atol=5e-3)


def test_the_report_says_what_is_kept_and_what_it_costs(anybit, quantized_llama, tmp_path):
    (data := tmp_path / "held-out.txt").write_text(TEXT)
    trained(quantized_llama, encoded(quantized_llama, TEXT), 1, 1e-2).save_pretrained(
        tmp_path / "a"
    )
    report = anybit("merge", quantized_llama, tmp_path / "a", "-o", tmp_path / "m", "--data", data)
    assert "adds 0.0 MB (" in report and "% of the gain" in report
    assert "any4+rank4" in anybit("inspect", tmp_path / "m")


def test_an_adapter_that_does_not_fit_is_refused(anybit, quantized_llama, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(quantized_llama)
    get_peft_model(base, LoraConfig(**Q)).save_pretrained(tmp_path / "good")
    tensors = load_file(tmp_path / "good/adapter_model.safetensors")
    key = next(iter(tensors))

    def refusal(tensors=tensors, **changes):
        folder = shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return anybit("merge", quantized_llama, folder, "-o", tmp_path / "merged", fails=True)

    assert "lacks" in refusal({name: each for name, each in tensors.items() if name != key})
    assert "no place" in refusal(tensors | {key.replace("q_proj", "k_proj"): torch.ones(8, 72)})
    assert "NaN" in refusal(tensors | {key: tensors[key] / 0})
    assert "does not fit" in refusal(tensors | {"model.norm.weight": torch.ones(5)})
    assert "does not fit" in refusal(r=4)
    assert "IA3" in refusal(peft_type="IA3")
    assert "pissa" in refusal(init_lora_weights="pissa")
    assert not (tmp_path / "merged").exists()
