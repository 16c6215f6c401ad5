"""A stand-in for the Hub on the loopback address, which serves folders as commits."""

import contextlib
import hashlib
import http.server
import json
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import constants

from tests.servers import serving


@contextlib.contextmanager
def serving_models(commits, cache, monkeypatch):
    """Gives its `branches`, the paths that were `asked` for, and a count of `failures` to answer with first.

    It answers a request for a commit's files only if `lists_files` is set.
    """
    hub = SimpleNamespace(branches={}, asked=[], failures=0, lists_files=False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            hub.asked.append(self.path)
            hub.failures -= 1
            if "/tree/" in self.path and hub.lists_files:
                commit, _, folder = self.path.partition("/tree/")[2].partition("?")[0].partition("/")
                self.list_files(Path(commits[commit], folder))
                return
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            commit = hub.branches.get(revision, revision)
            file = Path(commits.get(commit, cache), name)
            data = file.read_bytes() if file.is_file() and hub.failures < 0 else b""
            self.send_response(503 if hub.failures >= 0 else 200 if data else 404)
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
            if not data and hub.failures < 0:
                headers["X-Error-Code"] = "EntryNotFound"
            for header, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        def list_files(self, folder):
            names = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
            data = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = answer

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the endpoint that it was made with.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
