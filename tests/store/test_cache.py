import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from foreign import GGUF_SETTINGS, gptq_model, write_gguf
from huggingface_hub import hf_hub_download

from anybit import AnybitError, QuantConfig
from anybit.apps.open_model import open_folder
from anybit.cli import options
from anybit.cli.arguments import parse_arguments
from anybit.store import latest
from anybit.store.cache import Entry
from anybit.store.hub import HubModel
from anybit.store.records import RECORD
from anybit.store.resolve import resolve
from anybit.store.root import cache_root

NAME = "owner/model"
STORED = Path(__file__).parents[1] / "stored/version1/model"
# What the release called its entries for NAME, and for NAME/a.gguf.
RELEASED_COPY, RELEASED_GGUF = "model-any4-e52237f555bf64c7", "a.gguf-converted-1af5efc240db2a47"
TEMPLATE = "chat_template.jinja"


def run(model=NAME):
    return open_folder(str(model), QuantConfig())


def template(model=NAME):
    return (run(model) / TEMPLATE).read_text()


def released_entry(name=RELEASED_COPY):
    return shutil.copytree(STORED, cache_root() / name, copy_function=shutil.copyfile)


def test_the_cache_tells_settings_and_changed_files_apart(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")

    def entry(end="", **settings):
        return Entry(resolve(f"{folder}{end}"), QuantConfig(**settings).to_dict()).folder

    seen = {entry(), entry("/"), entry(offsets=True)}
    (folder / "additional_chat_templates").mkdir()
    for name, text in (
        (TEMPLATE, "a"),
        *(("additional_chat_templates/a.jinja", t) for t in ("a", "bb")),
    ):
        (folder / name).write_text(text)
        seen.add(entry())
    assert len(seen) == 5


def test_an_entry_keeps_its_owner_and_revision(own_hub, tiny_llama, made):
    commit = own_hub.push(NAME, tiny_llama, {TEMPLATE: b"tagged"}, branch="v1")
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"main"})
    own_hub.push("other/model", tiny_llama, {TEMPLATE: b"another's"})
    names = f"{NAME}@v1", NAME, "other/model", f"{NAME}@main"
    assert list(map(template, names)) == ["tagged", "main", "another's", "main"] and len(made) == 3
    record = json.loads(((folder := run(names[0])) / RECORD).read_text())
    assert (record["model"], record["revision"], record["commit"]) == (NAME, "v1", commit)
    assert folder.name.startswith("owner--model-any4-")


def test_two_runs_of_an_uncached_model_quantize_it_once(tiny_llama, capsys):
    both, announced = threading.Barrier(2), []

    def start(_):
        both.wait()
        return open_folder(str(tiny_llama), QuantConfig(), announce=announced.append)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == announced * 2
    assert "Waiting for another run" in capsys.readouterr().err


def test_a_lock_that_fails_is_not_passed_over(tiny_llama, made, tmp_path):
    gptq, _ = gptq_model(tiny_llama, tmp_path / "gptq")
    for model in (tiny_llama, gptq):
        shutil.rmtree(folder := run(model))
        (lock := Path(f"{folder}.lock")).unlink(missing_ok=True)
        lock.mkdir()
        with pytest.raises(AnybitError, match=r"cannot be locked.*ANYBIT_CACHE"):
            run(model)
        assert not folder.exists()


def test_a_warm_start_asks_one_question_and_needs_no_download(own_hub, tiny_llama, made, tmp_path):
    own_hub.push(NAME, tiny_llama)
    folder = run()
    shutil.rmtree(tmp_path / "hub")
    own_hub.requests.clear()
    options.ask_hub_early(parse_arguments(["run", NAME]))
    assert run() == folder and len(made) == 1
    assert own_hub.requests == [("HEAD", f"/{NAME}/resolve/main/config.json")]


@pytest.mark.parametrize("repository", ["open", "gated", "renamed"])
def test_an_entry_follows_its_source_on_the_hub(own_hub, tiny_llama, made, tmp_path, repository):
    home = "owner/new-name" if repository == "renamed" else NAME
    own_hub.renamed = {NAME: home} if repository == "renamed" else {}
    if repository == "gated":
        own_hub.tokens[NAME] = "secret"
        (tmp_path / "token").write_text("secret\n")
    own_hub.push(home, tiny_llama, {TEMPLATE: b"first"})
    assert template() == "first"
    own_hub.push(home, tiny_llama, {TEMPLATE: b"second"})
    assert template() == template() == "second" and len(made) == 2
    assert len(list(cache_root().glob("*/config.json"))) == 1


def test_a_commit_that_leaves_the_model_alone_costs_nothing(own_hub, tiny_llama, made):
    own_hub.push(NAME, tiny_llama)
    run()
    commit = own_hub.push(NAME, tiny_llama, {"README.md": b"Better words", "onnx/a.onnx": b"0"})
    own_hub.requests.clear()
    assert json.loads((run() / RECORD).read_text())["commit"] == commit
    assert len(made) == 1 and not own_hub.downloads()


def test_a_conversion_follows_its_source_too(own_hub, tiny_llama, tmp_path):
    gptq, _ = gptq_model(tiny_llama, tmp_path / "gptq")
    for text in ("first", "second"):
        own_hub.push(NAME, gptq, {TEMPLATE: text.encode()})
        assert (open_folder(NAME) / TEMPLATE).read_text() == text == template()


def test_a_warm_start_needs_no_hub(own_hub, tiny_llama, made, go_offline, monkeypatch):
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"first"})
    run()
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"second"})
    own_hub.tokens[NAME] = "withdrawn"
    assert template() == "first"
    own_hub.tokens.clear()
    own_hub.requests.clear()
    go_offline()
    assert template() == "first" and not own_hub.requests


def test_a_hub_that_hangs_is_not_waited_for_and_its_late_answer_counts(
    own_hub, tiny_llama, made, monkeypatch
):
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"first"})
    run()
    commit = own_hub.push(NAME, tiny_llama, {TEMPLATE: b"second"})
    monkeypatch.setattr(latest, "_PATIENCE_SECONDS", 0.01)
    own_hub.answering.clear()
    before = set(threading.enumerate())
    assert template() == "first"
    own_hub.answering.set()
    for thread in set(threading.enumerate()) - before:
        if thread.ident:  # the server's own may not have started
            thread.join()
    own_hub.answering.clear()
    assert latest.latest_commit(HubModel(NAME)) == commit


def test_an_update_that_fails_leaves_the_old_entry_serving(own_hub, tiny_llama, made):
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"first"})
    run()
    own_hub.push(NAME, tiny_llama, {"config.json": b"{"})
    with pytest.warns(UserWarning, match="out of date.*config.json"):
        assert template() == "first"


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_last_byte),
        ("model.safetensors", lambda path: os.truncate(path, 1000)),
        ("config.json", Path.unlink),
        ("tokenizer.json", Path.unlink),
        (TEMPLATE, flip_last_byte),
        (RECORD, lambda path: path.write_text('{"model": 1}')),
    ],
)
def test_a_damaged_entry_is_rebuilt(tiny_llama, made, name, damage):
    run(tiny_llama)
    whole = (path := run(tiny_llama) / name).read_bytes()
    damage(path)
    assert (run(tiny_llama) / name).read_bytes() == whole and len(made) == 2


def test_a_fit_without_the_tokenizer_is_never_cached(own_hub, tiny_llama, made, go_offline):
    own_hub.push(NAME, tiny_llama)
    for name in ("config.json", "model.safetensors"):  # as loading only the model leaves it
        hf_hub_download(NAME, name)
    go_offline()
    with pytest.raises(AnybitError, match="tokenizer"):
        run()
    assert not made


def test_a_full_temporary_folder_leaves_no_worse_fit_in_the_cache(
    tiny_llama, _quantized_llama, tmp_path, monkeypatch
):
    with monkeypatch.context() as full:
        full.setattr(tempfile, "tempdir", str(tmp_path / "cannot/be/written"))
        with contextlib.suppress(AnybitError):
            run(tiny_llama)
    name = "model.safetensors"
    assert (run(tiny_llama) / name).read_bytes() == (_quantized_llama / name).read_bytes()


@pytest.mark.parametrize("situation", ["offline", "downloaded", "download deleted"])
def test_the_releases_entries_serve_after_the_formats_version_rises(
    own_hub, tiny_llama, made, go_offline, monkeypatch, situation
):
    for module in ("formats", "checkpoint.config"):
        monkeypatch.setattr(f"anybit.{module}.FORMAT_VERSION", 2)
    own_hub.push(NAME, tiny_llama)
    if situation == "downloaded":
        hf_hub_download(NAME, "config.json")
        own_hub.last_modified = "2100-01-01T00:00:00.000Z"
    elif situation == "offline":
        go_offline()
    folder = released_entry()
    assert run() == run() == folder and not made
    assert json.loads((folder / RECORD).read_text())["model"] == NAME
    for path in STORED.iterdir():
        assert (folder / path.name).read_bytes() == path.read_bytes()


def test_a_new_setting_changes_a_key_only_when_it_is_used(own_hub, tiny_llama, made):
    @dataclasses.dataclass(frozen=True)
    class Later(QuantConfig):
        novelty: int = 0

    own_hub.push(NAME, tiny_llama)
    folder = released_entry()
    assert open_folder(NAME, Later()) == folder != open_folder(NAME, Later(novelty=1))


@pytest.mark.parametrize("fault", ["newer commit", "newer date", "truncated"])
def test_the_releases_entries_are_made_again_when_stale_or_damaged(
    own_hub, tiny_llama, made, fault
):
    own_hub.push(NAME, tiny_llama)
    if fault == "newer commit":
        hf_hub_download(NAME, "config.json")
    (folder := released_entry()).joinpath("hf_token.txt").write_text("copied by the release")
    own_hub.push(NAME, tiny_llama, {TEMPLATE: b"new"})
    if fault == "newer date":
        own_hub.last_modified = "2100-01-01T00:00:00.000Z"
    elif fault == "truncated":
        os.truncate(folder / "model.safetensors", 1000)
    assert template() == "new" and not (folder / "hf_token.txt").exists()


def test_the_releases_gguf_conversions_serve_until_they_can_be_made_again(own_hub, tmp_path):
    folder, name = released_entry(RELEASED_GGUF), f"{NAME}/a.gguf"
    old = (folder / "config.json").read_text()
    assert (open_folder(name) / "config.json").read_text() == old  # the Hub does not have it
    floats = {"token_embd.weight": np.ones((8, 64), np.float32)}
    path = write_gguf(tmp_path / "a.gguf", "llama", GGUF_SETTINGS, floats)
    own_hub.push(NAME, files={"a.gguf": path.read_bytes()})
    assert (open_folder(name) / "config.json").read_text() != old
    own_hub.requests.clear()
    assert open_folder(name) == folder and len(own_hub.requests) == 1


def test_private_files_in_the_releases_entries_do_not_travel_on(anybit, go_offline, tmp_path):
    go_offline()
    (folder := released_entry()).joinpath("service-account.json").write_text("{}")
    anybit("convert", run(), "-o", out := tmp_path / "out", "--to", "float")
    assert set(os.listdir(out)) == {*os.listdir(STORED), "README.md"} and run() == folder
