"""Fetches a model's files from the Hub, through the Hub's own client and into its cache."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

from anybit.checkpoint.adapter import SETTINGS_FILE, TENSORS_FILE
from anybit.checkpoint.config import OWN_FILES
from anybit.checkpoint.side_files import DOCUMENT_PATTERNS, USUAL_PATTERNS, side_file_patterns
from anybit.checkpoint.tensors import INDEX_SUFFIX, has_weights, listed_shards, weight_names
from anybit.errors import AnybitError, CheckpointError, first_line
from anybit.store.hub import HubModel, split_names
from anybit.store.root import hub_home
from anybit.store.tags import has_tag

_SETTINGS = ("config.json", SETTINGS_FILE, "modules.json", *OWN_FILES)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, of which only some files may have been fetched."""

    model: HubModel
    folder: Path
    is_online: bool  # or else it is what earlier runs left, and may be behind the Hub

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch_settings(self) -> None:
        if self.is_online:
            self._fetch(lambda folder: list(_SETTINGS))

    def fetch_model(self) -> None:
        if self.is_online or not has_weights(self.folder):
            self._fetch(_model_patterns)

    def fetch_adapter(self) -> None:
        if self.is_online or not (self.folder / TENSORS_FILE).exists():
            self._fetch(lambda folder: [TENSORS_FILE, *side_file_patterns(folder)])

    def fetch_gguf(self) -> Path:
        from huggingface_hub import hf_hub_download

        names = split_names(self.model.gguf or "")
        with _explained(self.model):
            for name in (each for each in names if not (self.folder / each).exists()):
                hf_hub_download(self.model.repository, name, revision=self.commit)
        return self.folder / names[0]

    def _fetch(self, wanted: Callable[[Path], list[str]]) -> None:
        """In rounds, since an index names the shards, and `modules.json` the modules."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

        class Bar(tqdm):
            """Only for a download that takes a while."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]

        patterns: set[str] = set()
        while more := set(wanted(self.folder)) - patterns:
            patterns |= more
            with _explained(self.model):
                snapshot_download(
                    self.model.repository,
                    revision=self.commit,
                    allow_patterns=sorted(patterns),
                    tqdm_class=Bar,
                )


def open_snapshot(model: HubModel) -> Snapshot:
    """Fetches the settings alone, or a GGUF file, which has them inside.

    One file comes first, as in Transformers. So both take the same commit, even from a mirror.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if model.gguf:
        with _explained(model):
            return _snapshot_with(model, model.gguf)
    with _explained(model):
        seen = try_to_load_from_cache(model.repository, SETTINGS_FILE, revision=model.revision)
    firsts = ["config.json", SETTINGS_FILE]  # an adapter has only the second
    for first in reversed(firsts) if isinstance(seen, str) else firsts:
        with _explained(model):
            try:
                snapshot = _snapshot_with(model, first)
            except RemoteEntryNotFoundError:
                continue
        snapshot.fetch_settings()
        return snapshot
    raise not_a_model(model.name)


def gguf_files(model: HubModel) -> list[str]:
    """Of its repository, or without the Hub, those that earlier runs fetched."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    repository, revision = model.repository, model.revision
    try:
        with _explained(model):
            found = HfApi().list_repo_tree(repository, recursive=True, revision=revision)
            return [each.path for each in found if each.path.endswith(".gguf")]
    except CheckpointError:
        home = hub_home(repository)
        paths = home.glob("snapshots/*/**/*.gguf")
        names = {"/".join(each.relative_to(home).parts[2:]) for each in paths}
        fetched = [
            name
            for name in names
            if has_tag(name, model.tag or "")
            and isinstance(try_to_load_from_cache(repository, name, revision=revision), str)
        ]
        if not fetched:
            raise
        return fetched


def has_changed(model: HubModel, old: str, new: str) -> bool | None:
    """Whether two commits differ in what anybit reads. None if the Hub cannot be asked."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    def contents(commit: str) -> dict[str, str | None]:
        found = HfApi().list_repo_tree(model.repository, recursive=True, revision=commit)
        return {each.path: getattr(each, "blob_id", None) for each in found}

    try:
        before, after = contents(old), contents(new)
    except HfHubHTTPError as error:
        return error.response.status_code == 404 or None  # a history that was squashed
    except Exception:
        return None
    read = [*_SETTINGS, *USUAL_PATTERNS, "*.safetensors*", "[0-9]*_*/*"]
    patterns = [escape(name) for name in split_names(model.gguf)] if model.gguf else read
    changed = {path for path, _ in before.items() ^ after.items()}
    return any(fnmatchcase(path, pattern) for path in changed for pattern in patterns)


def commit_fetched_by(model: HubModel, time: float) -> str | None:
    """The last that the Hub's cache had received by then."""
    folder = hub_home(model.repository)
    files = folder.glob(f"snapshots/*/{escape(model.gguf or 'config.json')}")
    times = [(path.lstat().st_mtime, path.relative_to(folder).parts[1]) for path in files]
    return max((each for each in times if each[0] <= time), default=(0, None))[1]


def has_changed_since(model: HubModel, time: float) -> bool | None:
    """None if the Hub cannot be asked."""
    from huggingface_hub import HfApi

    try:
        date = HfApi().model_info(model.repository, timeout=10).last_modified
    except Exception:
        return None
    return date is not None and date.timestamp() > time


def not_a_model(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} has no config.json, so it is not a Transformers model. "
        f"For GGUF, name one file, as in {name.rstrip('/')}/NAME.gguf"
        + ("." if os.path.exists(name) else f", or its type, as in {name}:Q4_K_M.")
    )


def _snapshot_with(model: HubModel, file: str) -> Snapshot:
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def folder_of(path: str) -> Path:
        return Path(path).parents[file.count("/")]

    cached = hub.try_to_load_from_cache(model.repository, file, revision=model.revision)
    if isinstance(cached, str):
        # The client would fall back on its cache too, but not say so, and hang on the next request.
        try:
            url = hub.hf_hub_url(model.repository, file, revision=model.revision)
            latest = hub.get_hf_file_metadata(url, timeout=10).commit_hash
        except RemoteEntryNotFoundError:
            raise
        except Exception:
            return Snapshot(model, folder_of(cached), is_online=False)
        if latest == folder_of(cached).name:
            return Snapshot(model, folder_of(cached), is_online=True)
    path = hub.hf_hub_download(model.repository, file, revision=model.revision)
    return Snapshot(model, folder_of(path), is_online=True)


def _model_patterns(folder: Path) -> list[str]:
    patterns = [*side_file_patterns(folder), *DOCUMENT_PATTERNS, TENSORS_FILE]
    for name in weight_names(folder):
        patterns += [escape(name), escape(name + INDEX_SUFFIX)]
        if (index := folder / (name + INDEX_SUFFIX)).exists() and not (folder / name).exists():
            patterns += [escape(each.name) for each in listed_shards(index)]
    return patterns


@contextmanager
def _explained(model: HubModel) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except AnybitError:
        raise
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(
            f"{model.repository} has no revision {model.revision or 'main'!r}. "
            "Name one of its branches, tags or commits."
        ) from error
    except Exception as error:  # the Hub's client passes on its transport's errors, of many types
        # A token that may not read gated models gets a plain 403, which the client wraps.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, errors.GatedRepoError) or getattr(response, "status_code", 0) == 403:
            raise CheckpointError(
                f"{model.repository} is gated. Ask for access at "
                f"{constants.ENDPOINT}/{model.repository}, and give `hf auth login` a token that "
                "may read gated models."
            ) from error
        raise CheckpointError(
            f"There is no {'file' if model.gguf else 'folder'} {model.name!r}, and the Hub did "
            f"not give a model of that name ({first_line(error)}). "
            "Check the name and the network; a private model needs `hf auth login`."
        ) from error
