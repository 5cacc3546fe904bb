"""Writes a folder or a file beside its target, then renames it, so that none is half-written."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from anybit.errors import CheckpointError, InputError, first_line


class OutputExistsError(CheckpointError):
    pass


def check_output(target: Path, force: bool) -> None:
    """Fails before the work starts, wherever `staged_folder` would fail after it."""
    with _explained(target):
        _check_replaceable(target, force)
        _workspace(target).rmdir()


def check_not_replaced(target: Path, *inputs: Path | None) -> None:
    for given in filter(None, inputs):
        if given.resolve().is_relative_to(target.resolve()):
            raise InputError(f"The output {target} would replace {given}. Choose another folder.")


@contextmanager
def staged_folder(target: Path, force: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` if the block finishes."""
    target = Path(os.path.realpath(target))
    with _explained(target):
        workspace = _workspace(target)
        new, old = workspace / "new", workspace / "old"
        try:
            new.mkdir()
            yield new
            for path in new.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            _check_replaceable(target, force)
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(workspace, ignore_errors=True)


def check_output_file(target: Path, force: bool) -> None:
    with _explained(target):
        if target.exists() and not target.is_file():
            raise CheckpointError(f"{target} is not a file. Choose another output.")
        if target.exists() and not force:
            raise OutputExistsError(
                f"{target} already exists. Choose another file, or replace it with --force."
            )
        _workspace(target).rmdir()


def write_output_file(target: Path, text: str, force: bool) -> None:
    check_output_file(target, force)
    with _explained(target):
        workspace = _workspace(target)
        try:
            (workspace / "new").write_text(text, "utf-8", errors="replace")
            (workspace / "new").replace(os.path.realpath(target))
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def _workspace(target: Path) -> Path:
    parent = Path(os.path.realpath(target)).parent
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".anybit-partial-", dir=parent))


def _check_replaceable(target: Path, force: bool) -> None:
    if not os.path.lexists(target):
        return
    if not target.is_dir():
        raise CheckpointError(f"{target} is not a folder. Choose another output folder.")
    if Path.cwd().is_relative_to(target.resolve()):
        raise CheckpointError(
            f"{target} holds the working directory. Choose a new folder for the model."
        )
    if any(target.iterdir()) and not force:
        raise OutputExistsError(
            f"{target} already exists. Choose another folder, or replace it with --force."
        )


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
