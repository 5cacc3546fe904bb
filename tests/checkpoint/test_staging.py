import os
import stat
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from anybit import AnybitError
from anybit.checkpoint import staging
from anybit.checkpoint.staging import check_output, staged_file, staged_folder
from anybit.store.resolve import resolve

MODEL = {"config.json": "{}", "model.safetensors": "old"}
NEW = MODEL | {"model.safetensors": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(target, files, force=False, failure=None):
    with staged_folder(target, force) as folder:
        fill(folder, files)
        if failure:
            raise failure


def held(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_an_existing_model_is_replaced_only_by_force(tmp_path):
    write(tmp_path / "model", MODEL)
    with pytest.raises(AnybitError, match="--force"):
        write(tmp_path / "model", NEW)
    assert held(tmp_path / "model") == MODEL
    write(tmp_path / "model", NEW, force=True)
    assert held(tmp_path / "model") == NEW and os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "No space left"), AnybitError)],
)
def test_a_failed_write_keeps_what_was_there_and_leaves_nothing(tmp_path, failure, raised):
    write(tmp_path / "model", MODEL)
    with pytest.raises(raised):
        write(tmp_path / "model", NEW, force=True, failure=failure)
    with pytest.raises(raised), staged_file(tmp_path / "model/config.json") as path:
        path.write_text("half")
        raise failure
    assert held(tmp_path / "model") == MODEL
    assert os.listdir(tmp_path) == ["model"] and len(os.listdir(tmp_path / "model")) == 2


def test_force_never_removes_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AnybitError, match="working directory"):
        write(tmp_path, NEW, force=True)


def test_force_removes_all_of_the_old_model_and_nothing_else(tmp_path):
    stale = {
        "config.json": "{}",
        "model.safetensors.index.json": '{"weight_map": {"a": "part-a.safetensors"}}',
        "modules.json": '[{"path": "1_Pooling"}, {"path": "2_Dense"}]',
        "README.md": "---\nlicense: mit\n---\nThe old card",
    } | dict.fromkeys(
        [
            *("part-a.safetensors", "model-00002-of-00002.safetensors", "adapter_config.json"),
            *("chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"),
            *("quantize_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"),
        ],
        "stale",
    )
    names = "notes.txt", "train.json", ".git/HEAD", "1_Pooling/mine.py", "runs/config.json"
    others = dict.fromkeys([*names, "embeddings.safetensors", "checkpoint-5/vocab.txt"], "mine")
    fill(out := tmp_path / "out", stale | others)
    (out / "data").symlink_to(tmp_path / "absent")
    out.chmod(0o700)
    write(out, new := NEW | {"LICENSE": "new"}, force=True)
    assert held(out) == new | others and (out / "data").is_symlink()
    assert stat.S_IMODE(out.stat().st_mode) == 0o700


def test_force_keeps_a_projects_own_readme_licence_and_config(tmp_path):
    own = {"README.md": "My project", "LICENSE": "Mine"}
    fill(out := tmp_path / "out", own)
    for version in "12":
        write(out, NEW | {"README.md": f"---\n---\n{version}", "LICENSE": version}, force=True)
        beside = {"README.model.md": f"---\n---\n{version}", "LICENSE.model": version}
        assert held(out) == NEW | own | beside
    fill(tmp_path / "app", {"config.json": '{"port": 80}'})
    with pytest.raises(AnybitError, match="no model's config"):
        check_output(tmp_path / "app", force=True)


def test_force_keeps_a_licence_that_the_new_model_does_not_replace(tmp_path):
    fill(out := tmp_path / "out", own := {"LICENSE": "Mine", "notice.txt": "Mine"})
    for _ in range(2):  # the second time, they lie beside weights
        write(out, NEW, force=True)
        assert held(out) == NEW | own


def test_force_deletes_nothing_from_a_folder_that_holds_no_model(tmp_path):
    own = {"vocab.txt": "My words", "tokenizer.json": "Trained for days"}
    fill(out := tmp_path / "out", own)
    new = NEW | {"tokenizer.json": "new"}
    with pytest.warns(UserWarning, match=r"kept as (vocab\.txt|tokenizer\.json)\.kept"):
        write(out, new, force=True)
    assert held(out) == new | {f"{name}.kept": text for name, text in own.items()}


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640), (0o077, 0o600)])
def test_outputs_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with staged_folder(tmp_path / "out", False) as folder:
            (folder / "2_Dense").mkdir()
            for name in ("adapter_model", "2_Dense/model"):
                save_file({"a": torch.ones(1)}, folder / f"{name}.safetensors")
        with staged_file(tmp_path / "step.safetensors") as path:
            save_file({"a": torch.ones(1)}, path)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*.safetensors")]
    assert modes == [mode] * 3
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o777 & ~umask


def killed_write(target, renames):
    """Replaces the model in a process that dies outright, at the rename after this many."""
    if not (child := os.fork()):
        left, rename = iter(range(renames)), Path.rename
        Path.rename = lambda *paths: os._exit(9) if next(left, None) is None else rename(*paths)
        try:
            write(target, NEW, force=True)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.parametrize(("renames", "model"), list(enumerate([MODEL, MODEL, NEW, NEW, NEW])))
def test_the_next_run_finishes_what_a_killed_one_left(tmp_path, renames, model):
    others = {"notes.txt": "mine", "train.json": "mine"}
    fill(tmp_path / "out", MODEL | others)
    killed_write(tmp_path / "out", renames)
    assert list(tmp_path.glob(".anybit-partial-*"))
    check_output(tmp_path / "another", force=False)
    assert held(tmp_path / "out") == model | others and os.listdir(tmp_path) == ["out"]


def test_opening_a_model_that_a_kill_hid_restores_it(tmp_path):
    fill(tmp_path / "out", MODEL)
    killed_write(tmp_path / "out", 1)
    assert not (tmp_path / "out").exists()
    assert held(resolve(str(tmp_path / "out")).path) == MODEL


def test_a_live_runs_partial_folder_is_never_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_ABANDONED_SECONDS", -1)
    with staged_folder(tmp_path / "first", False) as folder:
        fill(folder, MODEL)
        write(tmp_path / "second", NEW)
    assert held(tmp_path / "first") == MODEL


def test_the_releases_partial_folders_are_swept_unless_young_or_holding_a_model(tmp_path):
    for name in ("young/new", "aged/new", "hiding/old"):
        fill(tmp_path / f".anybit-partial-{name}", MODEL)
    for name in ("aged", "hiding"):
        os.utime(tmp_path / f".anybit-partial-{name}", (0, time.time() - 2 * 24 * 3600))
    with pytest.warns(UserWarning, match="left a model in .*hiding"):
        check_output(tmp_path / "out", False)
    assert sorted(os.listdir(tmp_path)) == [".anybit-partial-hiding", ".anybit-partial-young"]
