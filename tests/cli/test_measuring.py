import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch
from oracle import decode, relative_error
from safetensors.torch import load_file, save_file

from anybit.integrations.transformers.models import load_model
from anybit.integrations.transformers.tokenizer import own_tokenizer

pytestmark = pytest.mark.usefixtures("little_calibration")

QUESTIONS = [(f"Question {n}?", ["yes", "not", "may"], n % 3) for n in range(12)]


def test_quantize_is_balanced_by_default_and_takes_a_calibration(anybit, tiny_llama, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(
        "".join(json.dumps({"text": f"Line {n} of the text."}) + "\n" for n in range(70))
    )
    files = []
    for index, options in enumerate(
        [[], ["--calibration", data], ["--calibration-prompt", "A.txt"]]
    ):
        anybit("quantize", tiny_llama, "-o", out := tmp_path / str(index), *options)
        entry = json.loads((out / "config.json").read_text())["quantization_config"]
        assert entry["effort"] == "balanced" and str(tmp_path) not in json.dumps(entry)
        files.append((out / "model.safetensors").read_bytes())
    assert len(set(files)) == 3
    error = anybit(
        "quantize", tiny_llama, "-o", tmp_path / "x", "--bits", 4, "--format", "any4", fails=True
    )
    assert "Drop --format" in error


def test_a_mixed_model_runs(anybit, tiny_llama):
    assert anybit("run", tiny_llama, "Hi", "--bits", 4.5, "--max-tokens", 3)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_analyze_writes_one_page_that_needs_nothing_else(
    anybit, tiny_llama, quantized_llama, tmp_path
):
    name = quantized_llama.rename(tmp_path / "<script>")
    command = "analyze", name, "-o", tmp_path / "page.html"
    assert "--reference" in anybit(*command, fails=True)
    result = json.loads(anybit(*command, "--reference", tiny_llama, "--json"))
    original, stored = (load_file(each / "model.safetensors") for each in (tiny_llama, name))
    for layer in result["layers"]:
        weight = original[key := layer["name"] + ".weight"]
        assert layer["error"] == pytest.approx(
            relative_error(decode(stored, key), weight), rel=1e-3
        )
        assert sum(layer["histogram"]) == weight.numel() and layer["sensitivity"] > 0
    estimate = sum(each["kl_divergence"] for each in result["layers"])
    assert 0.4 < estimate / result["point"]["kl_divergence"] < 2.5  # it is a first-order estimate
    divergences = [each["kl_divergence"] for each in result["curve"]]
    assert len(divergences) == 4 and divergences == sorted(divergences, reverse=True)
    tags = Page((tmp_path / "page.html").read_text("utf-8")).tags
    assert sum(tag == "svg" for tag, _ in tags) == 1 + 2 * 15
    assert all(
        tag != "script" and "src" not in own and own.get("href", "#")[0] == "#" for tag, own in tags
    )
    assert "--force" in anybit(*command, "--reference", tiny_llama, fails=True)


def test_analyze_shows_a_trellises_own_levels(anybit, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("anybit.measure.analysis._CURVE_POINTS", 1)
    options = "--format", "trellis2", "--max-windows", 1, "-o", tmp_path / "page.html", "--json"
    layer = json.loads(anybit("analyze", tiny_llama, *options))["layers"][1]
    assert layer["format"] == "trellis2" and 0.25 < layer["error"] < 0.4
    assert [round(119 * each) for each in layer["tables"][0][4:]] == [11, 37, 67, 119]


def test_diff_finds_the_layer_and_the_token_where_models_part(anybit, tiny_llama, tmp_path):
    changed = shutil.copytree(tiny_llama, tmp_path / "changed")
    tensors = load_file(changed / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= 0.5
    save_file(tensors, changed / "model.safetensors", {"format": "pt"})
    prompt = "Where do they part, and by how much?"
    result = json.loads(anybit("diff", tiny_llama, changed, "--prompt", prompt, "--json"))
    assert result["first_layer"] == "model.layers.1.mlp.up_proj"
    parted = [each for each in result["layers"] if each["output_error"]]
    assert [each["weight_error"] for each in parted] == pytest.approx([0.5, 0, 0, 0])
    a, b = load_model(tiny_llama), load_model(changed)
    ids = own_tokenizer(a)(prompt, return_tensors="pt").input_ids
    differs = (a(ids).logits.argmax(-1) != b(ids).logits.argmax(-1))[0].tolist()
    assert [not each["agree"] for each in result["tokens"]] == differs
    assert result["first_position"] == differs.index(True)
    assert "0 of 21 layers differ.\n0 of 64 predictions" in anybit("diff", changed, changed)


def test_diff_names_the_formats(anybit, tiny_llama, quantized_llama):
    out = anybit("diff", tiny_llama, quantized_llama)
    assert (
        re.search(r"up_proj +float +any4", out)
        and "first model.embed_tokens" in out
        and "B expects" in out
    )


@pytest.fixture
def task(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    rows = ({"question": q, "choices": choices, "answer": at} for q, choices, at in QUESTIONS)
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    definition = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "questions.jsonl")},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "questions.yaml").write_text(json.dumps(definition))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True, raising=False)
    return tmp_path / "questions.yaml"


@torch.no_grad()
def likelihoods(folder):
    model = load_model(folder)
    tokenizer, found = own_tokenizer(model), []
    for question, choices, _ in QUESTIONS:
        ids = torch.tensor([tokenizer.encode(f"{question} {each}") for each in choices])
        chances = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
        found.append(chances[:, -4:, 0].sum(1))
    return torch.stack(found)


def test_eval_scores_a_local_task(anybit, task, tiny_llama, quantized_llama):
    out = anybit("eval", quantized_llama, "--tasks", task, "--reference", tiny_llama, "--json")
    (result,) = json.loads(out)["scores"]
    answers = torch.tensor([at for _, _, at in QUESTIONS])
    for key, folder in (("value", quantized_llama), ("reference_value", tiny_llama)):
        assert result[key] == pytest.approx(
            (likelihoods(folder).argmax(1) == answers).float().mean()
        )
    task.write_text("task: [")
    assert "could not run" in anybit("eval", quantized_llama, "--tasks", task, fails=True)
    assert "--text" in anybit("eval", quantized_llama, "--tasks", task, "--window", 9, fails=True)


def test_lm_eval_knows_the_model_by_name(task, quantized_llama):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        "anybit", f"pretrained={quantized_llama}", [str(task)], task_manager=manager
    )
    found = [[each[0] for each in one["filtered_resps"]] for one in results["samples"]["questions"]]
    torch.testing.assert_close(torch.tensor(found), likelihoods(quantized_llama), atol=0.02, rtol=0)
