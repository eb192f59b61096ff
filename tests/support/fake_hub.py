"""A hub on loopback that serves files by name, and no listing."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> revision -> (commit, files)
        self.requests = []  # (method, repo, revision, file)
        self.faults = {}  # (method, file) -> a status, (status, error code), "drop", "cut", "short" or "stall"
        self.is_mirror = False  # a mirror's 404s say neither what is missing nor at which commit
        self.after_lookup = lambda method, file: None
        self.closing = threading.Event()

    def push(self, name, files, *refs):
        """Makes a commit of `files`, and points `refs`, or else main, at it."""
        files = {file: data.encode() if isinstance(data, str) else data for file, data in files.items()}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.repos.setdefault(name, {}).update(dict.fromkeys((commit, *(refs or ["main"])), (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = map(unquote, rest.partition("/"))
        if name == "api/agent-harnesses":  # huggingface_hub's own, for its user agent
            return self._refuse(404)
        hub.requests.append((self.command, name, revision, file))
        commit, files = hub.repos.get(name, {}).get(revision, (None, {}))
        hub.after_lookup(self.command, file)
        fault = hub.faults.get((self.command, file))
        if fault == "stall":
            hub.closing.wait()
        if fault in ("drop", "stall"):
            return None
        if isinstance(fault, int | tuple):
            return self._refuse(*(fault if isinstance(fault, tuple) else [fault]))
        if file not in files:
            if hub.is_mirror:
                return self._refuse(404)
            if name not in hub.repos:
                return self._refuse(401, "RepoNotFound")
            return self._refuse(404, "EntryNotFound" if commit else "RevisionNotFound", commit)
        data = files[file]
        sent = b"" if self.command == "HEAD" else data[: -1 if fault else None]
        size = len(sent if fault == "short" else data)
        self._send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": size})
        return self.wfile.write(sent)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _refuse(self, status, code=None, commit=None):
        self._send(status, {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": 0})

    def _send(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()


@contextmanager
def fake_hub(monkeypatch, home):
    """A running hub and an empty cache, which this process and its children use. Retries do not wait."""

    with FakeHub() as hub:
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}.items():
            monkeypatch.setenv(name, value)
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for module in (file_download, _http):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda seconds: None}))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
