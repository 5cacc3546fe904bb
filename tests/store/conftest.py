"""A Hub of our own, on the loopback address, which the real client talks to."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, revision) -> (commit, files)
        self.tokens = {}  # of gated repositories
        self.refusal = "GatedRepo"
        self.renamed = {}
        self.requests = []
        self.last_modified = "2020-01-01T00:00:00.000Z"
        self.answering = threading.Event()  # cleared, it hangs
        self.answering.set()

    def push(self, name, folder=None, files=None, branch="main"):
        """A file whose content is None is left out."""
        paths = filter(Path.is_file, folder.rglob("*")) if folder else ()
        found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        found = {key: data for key, data in (found | (files or {})).items() if data is not None}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = commit, found
        return commit

    def downloads(self):
        return {
            path.split("/", 5)[5]
            for verb, path in self.requests
            if verb == "GET" and "/resolve/" in path
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        hub.answering.wait()
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        name, kind, revision, file = re.fullmatch(pattern, path).groups()
        if name in hub.renamed:
            return self.answer(307, Location=path.replace(name, hub.renamed[name]))
        if (name, "main") not in hub.commits:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if name in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[name]}":
            return self.answer(403, X_Error_Code=hub.refusal)
        if not (found := hub.commits.get((name, unquote(revision or "main")))):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        commit, files = found
        if kind == "tree":
            listing = [
                {"type": "file", "path": key, "size": len(data), "oid": _oid(data)}
                for key, data in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            facts = {"id": name, "sha": commit, "lastModified": hub.last_modified}
            return self.answer(200, json.dumps(facts).encode())
        if (data := files.get(unquote(file))) is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.answer(200, data, ETag=f'"{_oid(data)}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub
        hub.answering.set()
        hub.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def made(_quantized_llama, monkeypatch):
    """The sources that were quantized. One fit serves for all, with each one's own template."""
    sources, template = [], "chat_template.jinja"

    def quantize(model, output, config):
        sources.append(model)
        shutil.copytree(_quantized_llama, output, dirs_exist_ok=True)
        shutil.copyfile(Path(model, template), output / template)

    monkeypatch.setattr("anybit.integrations.transformers.quantize.quantize_to_folder", quantize)
    return sources
