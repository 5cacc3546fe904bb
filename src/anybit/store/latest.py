"""Asks the Hub for a model's latest commit, without holding up a warm start.

The Hub's own client takes 0.2 s to import, and may wait minutes on a network that hangs. So this
is one plain request on a thread, which a command starts before it imports torch.
"""

import hashlib
import os
import re
import threading
import time
from contextlib import suppress
from glob import escape
from pathlib import Path

from anybit.errors import AnybitError
from anybit.store.hub import HubModel, locate
from anybit.store.root import cache_root
from anybit.store.tags import cached_file

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PATIENCE_SECONDS = 1.0  # which torch's import hides
_TIMEOUT_SECONDS = 10
_MOST_REDIRECTS = 3

_asked_early: dict[HubModel, "_Question"] = {}


def ask_early(model: str) -> None:
    """Starts what `latest_commit` will wait for, if the cache may hold this model."""
    with suppress(AnybitError):  # opening the model will report it
        place: Path | HubModel | None = locate(model)
        if isinstance(place, HubModel) and place.tag:
            place = cached_file(place)
        if isinstance(place, HubModel) and any(
            cache_root().glob(f"*{escape(Path(place.name).name[:40])}-*")
        ):
            _asked_early[place] = _Question(place)


def latest_commit(model: HubModel) -> str | None:
    """None if the Hub does not say in time."""
    early = _asked_early.pop(model, None)
    return (early if early and early.age < _TIMEOUT_SECONDS else _Question(model)).answer()


class _Question:
    """An answer that comes too late is left in the cache, so that a slow network is a run behind
    and no more."""

    def __init__(self, model: HubModel) -> None:
        self._model, self._start = model, time.monotonic()
        self._note = cache_root() / "latest" / hashlib.sha256(str(model).encode()).hexdigest()[:24]
        self._commit: str | None = None
        self._is_late = False
        self._thread = threading.Thread(target=self._ask, daemon=True)
        self._thread.start()

    @property
    def age(self) -> float:
        return time.monotonic() - self._start

    def answer(self) -> str | None:
        self._thread.join(max(0, _PATIENCE_SECONDS - self.age))
        noted = None
        with suppress(OSError, ValueError):
            noted = self._note.read_text()
            self._note.unlink()
        self._is_late = True
        return self._commit or (noted if self._thread.is_alive() and _is_commit(noted) else None)

    def _ask(self) -> None:
        with suppress(Exception):  # whatever goes wrong on the network, the cached model serves
            commit = _request(self._model)
            self._commit = commit if _is_commit(commit) else None
            if self._commit and self._is_late:
                self._note.parent.mkdir(exist_ok=True)
                self._note.write_text(self._commit)


def _request(model: HubModel) -> str | None:
    from huggingface_hub import constants

    if _is_commit(model.revision):
        return model.revision
    if constants.HF_HUB_OFFLINE:
        return None
    import ssl
    from urllib import error, parse, request

    revision, file = parse.quote(model.revision or "main", safe=""), model.gguf or "config.json"
    url = f"{constants.ENDPOINT}/{model.repository}/resolve/{revision}/{parse.quote(file)}"
    headers = {"User-Agent": "anybit"}
    if not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := _token(constants.HF_TOKEN_PATH)):
        headers["Authorization"] = f"Bearer {token}"
    opener = request.OpenerDirector()  # with no handler for redirects, which could take the token
    opener.add_handler(request.ProxyHandler())
    opener.add_handler(request.HTTPSHandler() if url.startswith("https") else request.HTTPHandler())
    for _ in range(_MOST_REDIRECTS):
        try:
            head = request.Request(url, headers=headers, method="HEAD")
            with opener.open(head, timeout=_TIMEOUT_SECONDS) as response:
                commit, moved = response.headers["X-Repo-Commit"], response.headers["Location"]
        except error.URLError as failure:
            if not isinstance(failure.reason, ssl.SSLError):
                raise
            from huggingface_hub import get_hf_file_metadata  # which has certificates of its own

            return get_hf_file_metadata(url).commit_hash
        url = parse.urljoin(url, moved)  # a repository that was renamed
        if commit or not moved or not url.startswith(f"{constants.ENDPOINT}/"):
            return commit  # type: ignore[no-any-return]
    return None


def _token(path: str) -> str:
    with suppress(OSError):
        return (os.environ.get("HF_TOKEN") or Path(path).read_text()).strip()
    return ""


def _is_commit(text: str | None) -> bool:
    return bool(text and _COMMIT.fullmatch(text))
