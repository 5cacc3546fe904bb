"""`anybit list`, `pull` and `rm`."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from anybit import QuantConfig
from anybit.apps.open_model import open_folder
from anybit.cli import main
from anybit.store.cache import locked
from anybit.store.listing import cached_models
from anybit.store.notes import trace_file
from anybit.store.records import RECORD
from anybit.store.root import cache_root
from anybit.store.verified import verify_once

NAME = "owner/model"
STORED = Path(__file__).parents[1] / "stored/version1/model"

pytestmark = pytest.mark.usefixtures("own_hub")


def names():
    return sorted(each.name for each in cached_models())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def size(folder):
    return sum(map(len, contents(folder).values()))


def test_what_is_pulled_is_listed_and_runs_offline(anybit, own_hub, tiny_llama, made, go_offline):
    assert "has no models" in anybit("list")
    own_hub.push(NAME, tiny_llama)
    folder = Path(json.loads(anybit("pull", f"hf.co/{NAME}", "--json"))["folder"])
    assert "is ready" in anybit("pull", NAME, "--format", "int8", "--group-size", 64)
    own_hub.requests.clear()
    rows = {row.split()[2]: row.split() for row in anybit("list").splitlines()}
    assert rows["int8"][0] == NAME and rows["int8"][-1] == "group_size=64"
    models = json.loads(anybit("list", "--json"))["models"]
    (listed,) = (each for each in models if each["folder"] == str(folder))
    assert listed["size"] == size(folder) and rows["any4"][:2] == [NAME, listed["id"]]
    assert not own_hub.requests
    go_offline()
    anybit("run", NAME, "Hi", "--max-tokens", 2)
    assert len(made) == 2


def test_rm_takes_a_models_copies_and_leaves_its_download(
    anybit, own_hub, tiny_llama, made, tmp_path
):
    for name, branch in ((NAME, "main"), (NAME, "v1"), (NAME, "v2"), ("other/model", "main")):
        own_hub.push(name, tiny_llama, branch=branch)
        anybit("pull", f"{name}@{branch}")
    anybit("pull", NAME, "--format", "int8")
    anybit("rm", next(each.id for each in cached_models() if each.format == "int8"))
    anybit("rm", f"{NAME}@v2")
    assert "has no" in anybit("rm", f"{NAME}@v2", fails=True)
    assert names() == ["other/model", NAME, f"{NAME}@v1"]
    assert "Did you mean 'owner/model'" in anybit("rm", "other/model", "owner/modle", fails=True)
    before, downloads = size(cache_root()), contents(tmp_path / "hub")
    done = json.loads(anybit("rm", "hf.co/OWNER/Model", "--json"))
    assert done["freed_bytes"] == before - size(cache_root()) and names() == ["other/model"]
    assert "hf cache rm model/other/model" in anybit("rm", "other/model")
    assert contents(tmp_path / "hub") == downloads and not contents(cache_root())


def test_rm_takes_stale_entries_and_never_a_users_folder(anybit, tiny_llama, made, tmp_path):
    own = shutil.copytree(tiny_llama, cache_root() / "mine")
    kept = shutil.copytree(open_folder(str(own), QuantConfig()), cache_root() / "my-copy")
    (own / "README.md").write_text("Changed.")
    anybit("pull", own)
    assert sorted(each.state for each in cached_models()) == ["ready", "stale"]
    before = contents(own) | contents(kept)
    assert anybit("rm", own).count("Removed") == 2
    for folder in (own, kept, cache_root(), tmp_path):
        assert "never your files" in anybit("rm", folder, fails=True)
    for name in ("", "mine", "my-copy", "*"):
        assert "has no" in anybit("rm", name, fails=True)
    assert contents(own) | contents(kept) == before
    anybit("pull", own)
    shutil.rmtree(own)
    assert "is gone" in anybit("list") and "Removed" in anybit("rm", own)


def test_an_entry_that_is_a_link_loses_only_that(anybit, tiny_llama, made, tmp_path):
    entry = open_folder(str(tiny_llama), QuantConfig())
    entry.symlink_to(moved := entry.rename(tmp_path / "other-disk"))
    before = contents(moved)
    assert "Freed 0 kB" in anybit("rm", tiny_llama)
    assert contents(moved) == before and not entry.is_symlink()


def test_an_entry_in_use_stays_whole_or_keeps_running(tiny_llama, made, monkeypatch, capsys):
    from anybit import Engine, SamplingParams

    busy, idle = (open_folder(str(tiny_llama), QuantConfig(each)) for each in ("any4", "int8"))
    engine, params, before = Engine.from_pretrained(idle), SamplingParams(max_tokens=9), size(busy)
    expected = engine.generate("Hi", params)[0].text
    with locked(busy):
        assert main(["rm", str(tiny_llama)]) == 1
    out, err = capsys.readouterr()
    assert "(int8" in out and "(any4" in err and "another run is writing it" in err
    assert not idle.exists() and engine.generate("Hi", params)[0].text == expected

    def refuse(*_):
        raise PermissionError(13, "The file is open")

    monkeypatch.setattr(Path, "rename", refuse)  # as Windows does
    assert main(["rm", str(tiny_llama)]) == 1 and size(busy) == before


def test_rm_sweeps_the_traces_and_marks_that_nothing_uses(
    anybit, tiny_llama, quantized_llama, made
):
    entry = open_folder(str(tiny_llama), QuantConfig())
    for digest, user in (("a", entry), ("b", quantized_llama), ("c", quantized_llama)):
        trace_file(digest * 32, user).write_text("trace")
        verify_once([user / "model.safetensors"])
    anybit("rm", tiny_llama)
    assert [each.stem for each in cache_root().glob("traces/*.json")] == ["c" * 32]
    (mark,) = cache_root().glob("verified/*")
    assert mark.read_text().endswith(str(quantized_llama / "model.safetensors"))


@pytest.mark.parametrize("record", [None, "{", "[]", '{"model": 1}'])
def test_a_damaged_entry_is_listed_and_removed(anybit, own_hub, tiny_llama, made, record):
    own_hub.push(NAME, tiny_llama)
    entry = open_folder(NAME, QuantConfig())
    (entry / RECORD).write_text(record) if record else (entry / "tokenizer.json").unlink()
    assert anybit("list").split()[-1] == "damaged"
    anybit("rm", NAME)
    assert not entry.exists()


def test_the_releases_entries_are_listed_and_removed(anybit, own_hub):
    def released(name):
        folder = shutil.copytree(STORED, cache_root() / name, copy_function=shutil.copyfile)
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= {"activations": "int8", "overrides": {}}
        (folder / "config.json").write_text(json.dumps(config))

    released("model-any4-e52237f555bf64c7")
    released("a.gguf-converted-1af5efc240db2a47")
    released("model-any4-0123456789abcdef")  # another owner's
    assert names() == ["a.gguf", "model", "model"]
    assert "has no" in anybit("rm", f"{NAME}@v2", fails=True)
    anybit("rm", NAME)
    released("model-any4-e52237f555bf64c7")
    own_hub.push(NAME, files={"a.gguf": b"GGUF"})
    hf_hub_download(NAME, "a.gguf")  # the release's download tells the owner
    assert names() == ["model", NAME, f"{NAME}/a.gguf"]
    anybit("rm", "model", NAME, f"{NAME}/a.gguf")
    assert not contents(cache_root())


def test_a_model_that_came_quantized_is_listed_and_removed(
    anybit, own_hub, quantized_llama, tiny_llama, tmp_path
):
    own_hub.push(NAME, quantized_llama)
    own_hub.commits["fork/model", "main"] = fork = own_hub.commits[NAME, "main"]
    own_hub.commits["fork/model", fork[0]] = fork
    own_hub.push("owner/floats", tiny_llama)
    open_folder("owner/floats")
    for name in (NAME, "fork/model"):
        anybit("pull", name)
    assert names() == ["fork/model", NAME]
    anybit("rm", NAME)
    homes = sorted(each.name for each in (tmp_path / "hub").glob("models--*"))
    assert homes == ["models--fork--model", "models--owner--floats"]
