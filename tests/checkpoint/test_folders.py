import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils import cached_file

from anybit import AnybitError
from anybit.checkpoint.staging import staged_folder
from anybit.store.locate import cache_folder, model_folder


def write(target, text, force=False, failure=None):
    with staged_folder(target, force) as folder:
        (folder / "config.json").write_text(text)
        if failure:
            raise failure


def test_an_existing_folder_is_replaced_only_by_force(tmp_path):
    write(tmp_path / "model", "old")
    with pytest.raises(AnybitError, match="--force"):
        write(tmp_path / "model", "new")
    assert (tmp_path / "model/config.json").read_text() == "old"
    write(tmp_path / "model", "new", force=True)
    assert (tmp_path / "model/config.json").read_text() == "new"
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "No space left"), AnybitError)],
)
def test_a_failed_write_keeps_the_old_model_and_leaves_nothing(tmp_path, failure, raised):
    write(tmp_path / "model", "old")
    with pytest.raises(raised):
        write(tmp_path / "model", "new", force=True, failure=failure)
    assert (tmp_path / "model/config.json").read_text() == "old"
    assert os.listdir(tmp_path) == ["model"]


def test_force_never_removes_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AnybitError, match="working directory"):
        write(tmp_path, "new", force=True)


def test_the_cache_tells_settings_and_changed_files_apart(tmp_path):
    write(tmp_path / "model", "old")
    first = cache_folder(str(tmp_path / "model"), {"format": "any4"})
    assert first == cache_folder(str(tmp_path / "model") + "/", {"format": "any4"})
    assert first != cache_folder(str(tmp_path / "model"), {"format": "any4", "offsets": True})
    write(tmp_path / "model", "newer", force=True)
    assert first != cache_folder(str(tmp_path / "model"), {"format": "any4"})


@pytest.mark.parametrize("name", ["", "./absent", "/a/b/c", "two words"])
def test_what_cannot_be_a_model_is_refused_without_the_network(name):
    with pytest.raises(AnybitError, match="neither"):
        model_folder(name)


def test_a_hub_name_gives_the_folder_that_transformers_reads(hub):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert hub(name) == Path(cached_file(name, "config.json")).parent


def test_a_repository_without_a_config_is_refused_before_its_weights(monkeypatch):
    def lacks(*_):
        raise RemoteEntryNotFoundError("404", response=Mock())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lacks)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail())
    with pytest.raises(AnybitError, match=r"no config\.json.*owner/gguf-only/NAME\.gguf"):
        model_folder("owner/gguf-only")
