"""Writes a folder or a file beside its target, then renames it, so that none is half-written.

The work is done in a partial folder, which holds a `lock`, the `target`'s name, the `new` output,
and between the two renames the `old` one. The system frees a killed run's lock, and that tells
the next run that it may finish the job.
"""

import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from anybit.checkpoint.contents import (
    is_document,
    lookalikes,
    model_files,
    replaced_files,
    set_aside,
)
from anybit.errors import CheckpointError, InputError, first_line

_PARTIAL = ".anybit-partial-"
# One that names no target has no lock to ask, so only its age shows that it is abandoned.
_ABANDONED_SECONDS = 24 * 3600


class OutputExistsError(CheckpointError):
    pass


def check_output(target: Path, force: bool) -> None:
    """Fails before the work starts, wherever `staged_folder` would fail after it."""
    with _explained(target), _partial_folder(target):
        _check_replaceable(target, force)


def check_not_replaced(target: Path, *inputs: Path | None) -> None:
    for given in filter(None, inputs):
        if given.resolve().is_relative_to(target.resolve()):
            kind = "file" if target.is_file() else "folder"
            raise InputError(f"The output {target} would replace {given}. Choose another {kind}.")


@contextmanager
def staged_folder(target: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` if the block finishes.

    `force` replaces the model that is there. Whatever else the folder holds stays in it.
    """
    target = Path(os.path.realpath(target))
    with _explained(target), _partial_folder(target) as partial:
        new = partial / "new"
        new.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            _finish_file(path, partial)
        _check_replaceable(target, force)
        if target.exists():
            _copy_access(target, new)
            target.rename(partial / "old")
        new.rename(target)


def check_output_file(target: Path, force: bool) -> None:
    with _explained(target), _partial_folder(target):
        if target.exists() and not target.is_file():
            raise CheckpointError(f"{target} is not a file. Choose another output.")
        if target.exists() and not force:
            raise OutputExistsError(
                f"{target} already exists. Choose another file, or replace it with --force."
            )


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `target` if the block finishes."""
    with _explained(target), _partial_folder(target) as partial:
        yield partial / "new"
        _finish_file(partial / "new", partial)
        (partial / "new").replace(os.path.realpath(target))


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """An empty folder on the output's disk, which is swept even if the run is killed."""
    with _explained(target), _partial_folder(target) as partial:
        (partial / "new").mkdir()
        yield partial / "new"


def write_output_file(target: Path, text: str, force: bool) -> None:
    check_output_file(target, force)
    with staged_file(target) as path:
        path.write_text(text, "utf-8", errors="replace")


def recover(parent: Path) -> None:
    """Puts back what killed runs left hidden in this folder, and sweeps the rest of their work."""
    try:
        names = [name for name in os.listdir(parent) if name.startswith(_PARTIAL)]
    except (OSError, ValueError):
        return
    for partial in (parent / name for name in names):
        with suppress(OSError):  # among them the timeout on a live run's lock
            _recover(partial)


def _recover(partial: Path) -> None:
    from filelock import FileLock

    status = partial.lstat()
    if partial.is_symlink() or (sys.platform != "win32" and status.st_uid != os.getuid()):
        return
    if (partial / "target").exists():
        # The file is gone if its run has just ended.
        with FileLock(partial / "lock", timeout=0), suppress(FileNotFoundError):
            if name := Path(os.fsdecode((partial / "target").read_bytes())).name:
                _settle(partial, partial.parent / name)
        if not (partial / "old").exists():
            shutil.rmtree(partial)
    elif (partial / "old").exists():
        warnings.warn(
            f"An interrupted run left a model in {partial / 'old'}. Move it back, or delete it.",
            stacklevel=2,
        )
    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
        shutil.rmtree(partial)


@contextmanager
def _partial_folder(target: Path) -> Iterator[Path]:
    from filelock import FileLock  # slow to import, and a warm start writes nothing

    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    recover(target.parent)
    partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=target.parent))
    try:
        with FileLock(partial / "lock"):
            (partial / "target").write_bytes(os.fsencode(target.name))
            try:
                yield partial
            finally:
                _settle(partial, target)
    finally:
        if not (partial / "old").exists():
            shutil.rmtree(partial, ignore_errors=True)


def _settle(partial: Path, target: Path) -> None:
    """Empties `old`: back to its place if the new folder never arrived, or else into that one."""
    old = partial / "old"
    if not old.exists():
        return
    if (partial / "new").exists() or not target.is_dir():
        with suppress(OSError):
            target.rmdir()  # an empty one, as a script's `mkdir -p` leaves
        old.rename(_free_name(target))
    else:
        _rename_lookalikes(old, target)
        _move_others(old, target, replaced_files(old, target))
        old.rename(partial / "replaced")  # half deleted, it would no longer show what is whose


def _rename_lookalikes(old: Path, new: Path) -> None:
    for path in lookalikes(old):
        kept = path.rename(_kept_name(path))
        warnings.warn(
            f"{new / path.relative_to(old)} would be read as a part of the new model, so it is "
            f"kept as {kept.name}.",
            stacklevel=2,
        )


def _move_others(old: Path, new: Path, replaced: Collection[Path]) -> None:
    for path in list(old.iterdir()):
        place = new / path.name
        is_shared = place.is_dir() or any(path in each.parents for each in replaced)
        if path in replaced:
            continue
        if path.is_dir() and not path.is_symlink() and is_shared:
            _move_others(path, place, replaced)
            continue
        if place.exists() and is_document(place):
            place.rename(_free_name(set_aside(place)))
        new.mkdir(parents=True, exist_ok=True)
        path.rename(_free_name(place))


def _free_name(path: Path) -> Path:
    if not os.path.lexists(path):
        return path
    free = _kept_name(path)
    warnings.warn(f"{path} is taken, so what was there before is kept as {free}.", stacklevel=2)
    return free


def _kept_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.kept{number or ''}") for number in count())
    return next(each for each in names if not os.path.lexists(each))


def _copy_access(old: Path, new: Path) -> None:
    """Or the other files of a private folder would be laid open."""
    if sys.platform != "win32":
        with suppress(PermissionError):
            os.chown(new, -1, old.stat().st_gid)
        with suppress(PermissionError):
            shutil.copymode(old, new)


def _finish_file(path: Path, partial: Path) -> None:
    """safetensors writes for the owner alone. `target` was made plainly, so it shows the umask."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    with suppress(PermissionError):  # FAT and some network drives have no modes
        shutil.copymode(partial / "target", path)


def _check_replaceable(target: Path, force: bool) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise CheckpointError(f"{target} is not a folder. Choose another output folder.")
    if Path.cwd().is_relative_to(target.resolve()):
        raise CheckpointError(
            f"{target} holds the working directory. Choose a new folder for the model."
        )
    if os.path.ismount(target.resolve()):
        raise CheckpointError(f"{target} is a mount point. Choose a folder inside it.")
    if any(target.iterdir()) and not force:
        raise OutputExistsError(
            f"{target} already exists. Choose another folder, or replace its model with --force."
        )
    if (config := target / "config.json").exists() and config not in model_files(target):
        raise CheckpointError(f"{config} is no model's config. Choose another output folder.")


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write {target}: {first_line(error)}. Check the disk's space and permissions."
        ) from error
