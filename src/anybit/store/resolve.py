"""Decides what a model is from its config, before its weights are fetched or read."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from anybit.checkpoint.adapter import Adapter, holds_adapter
from anybit.checkpoint.config import stated_quantization
from anybit.checkpoint.staging import recover
from anybit.checkpoint.tensors import has_weights
from anybit.errors import AnybitError, CheckpointError, InputError
from anybit.store.download import Snapshot, gguf_files, not_a_model, open_snapshot
from anybit.store.hub import HubModel, locate, not_a_name, with_revision
from anybit.store.tags import cached_file, choose_file

Kind = Literal["float", "anybit", "foreign", "gguf"]  # a foreign one is another library's


class Resolved:
    """A model. Where an adapter was named, this is its base."""

    def __init__(self, name: str, adapter: Path | None = None) -> None:
        self.name, self.adapter = name, adapter
        self.place = _locate(name)

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return open_snapshot(self.place) if isinstance(self.place, HubModel) else None

    @cached_property
    def kind(self) -> Kind:
        if self.place.gguf if isinstance(self.place, HubModel) else _is_gguf(self.place):
            return "gguf"
        if not os.path.isdir(self.path):
            raise not_a_name(self.name)
        if not os.path.isfile(self.path / "config.json"):
            raise not_a_model(self.name)
        entry = stated_quantization(self.path)
        if entry is None:
            return "float"
        return "anybit" if entry["quant_method"] == "anybit" else "foreign"

    @cached_property
    def path(self) -> Path:
        """The folder, which has its config but may lack its weights, or the whole GGUF file."""
        if not self.snapshot:
            return Path(os.path.expanduser(self.name))
        return self.snapshot.fetch_gguf() if self.snapshot.model.gguf else self.snapshot.folder

    def fetch(self) -> Path:
        """The folder, with all that is in the model."""
        if self.kind == "gguf":
            raise CheckpointError(
                f"{self.name} is a GGUF file. Make a folder of it: anybit convert."
            )
        if self.snapshot:
            self.snapshot.fetch_model()
        return self.path

    def adapter_refusal(self) -> InputError:
        return InputError(
            f"{self.adapter} is an adapter, and a whole model is needed here. Name its base, "
            f"{self.name}, or merge the two first with `anybit merge`."
        )


def resolve(model: str) -> Resolved:
    """`model` is a folder, a GGUF file or a Hub name, with any :TAG and @REVISION."""
    resolved = find_base(model)
    if (
        isinstance(resolved.place, HubModel)
        and not resolved.place.gguf
        and not resolved.adapter
        and (snapshot := resolved.snapshot)
        and holds_adapter(snapshot.folder)
    ):
        resolved = _base_on_the_hub(resolved, snapshot)
    try:
        _ = resolved.kind
    except CheckpointError as error:
        if resolved.adapter:
            raise _no_base(resolved.adapter, error) from error
        raise
    return resolved


def find_base(model: str) -> Resolved:
    """As much of `resolve` as needs no download: an adapter on the Hub is not yet known as one."""
    named = Resolved(model)
    folder = named.place
    if not isinstance(folder, Path) or not holds_adapter(folder):
        return named
    # Trainers often leave a copy of the base's config beside an adapter.
    if os.path.isfile(folder / "config.json") and has_weights(folder):
        return named
    return _base_of(Adapter(folder))


def _base_on_the_hub(named: Resolved, snapshot: Snapshot) -> Resolved:
    """Transformers takes the base that the adapter names, even where the repository has weights."""
    snapshot.fetch_adapter()
    adapter = Adapter(snapshot.folder)
    try:
        base = _base_of(adapter)
        if isinstance(base.place, HubModel) and base.place.name != snapshot.model.name:
            return base
        raise _no_base(adapter.folder, f"It names {adapter.base}, which is not on the Hub.")
    except CheckpointError:
        if (snapshot.folder / "config.json").exists():
            return named
        raise


def _base_of(adapter: Adapter) -> Resolved:
    if (name := adapter.base) is None:
        raise _no_base(adapter.folder, "Its base_model_name_or_path is empty.")
    # A relative path was typed where the adapter was trained, which is often the folder above it.
    beside = Path(os.path.abspath(adapter.folder)).parent / name
    if not os.path.exists(os.path.expanduser(name)) and os.path.isfile(beside / "config.json"):
        name = str(beside)
    is_local = os.path.exists(os.path.expanduser(name))
    try:
        return Resolved(name if is_local else with_revision(name, adapter.revision), adapter.folder)
    except AnybitError as error:
        raise _no_base(adapter.folder, error) from error


def _no_base(adapter: Path, reason: object) -> CheckpointError:
    return CheckpointError(
        f"Cannot open the base model of the adapter {adapter}. {reason} "
        "Or name the model yourself, as in `anybit run MODEL --adapter DIR`."
    )


def _locate(name: str) -> Path | HubModel:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        recover(path.parent)  # a run that was replacing it may have been killed
    place = locate(name)
    if isinstance(place, HubModel) and place.tag:
        return cached_file(place) or choose_file(place, gguf_files(place))
    return place


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix.lower() == ".gguf"
