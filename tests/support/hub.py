"""A stand-in for the Hugging Face Hub on loopback: enough of its API for a download."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

NAME = "someone/model"


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


def hub_environment(hub, home, **variables):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return ours | {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"} | variables


class StandInHub(ThreadingHTTPServer):
    """Serves a folder for each branch of NAME. With a token it is gated: its files are listed, but not served."""

    def __init__(self, token=None, **branches):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = token
        self.branches = branches
        self.downloads = []
        self.moved = {}  # for a branch, the one whose commit it now points to
        self.faults = {}  # for the end of a path, the statuses that its next GETs receive; 0 hangs up
        self.gates = {}  # for the end of a path, an event that its GETs wait for
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        for ending, gate in hub.gates.items():
            if self.command == "GET" and path.endswith(ending):
                gate.wait(120)
        for ending, statuses in hub.faults.items():
            if statuses and self.command == "GET" and path.endswith(ending):
                status = statuses.pop(0)
                return self._reply(status) if status else None
        if NAME not in path:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, *file = path.partition(f"{NAME}/")[2].split("/") if f"{NAME}/" in path else ("", "main")
        revision = hub.moved.get(revision, revision)
        branch = next((branch for branch in hub.branches if revision in (branch, commit_of(branch))), None)
        if branch is None:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = Path(hub.branches[branch])
        files = {str(entry.relative_to(folder)): entry.read_bytes() for entry in folder.rglob("*") if entry.is_file()}
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "tree":
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            return self._reply(200, json.dumps(listing).encode())
        if action != "resolve":
            info = {"id": NAME, "sha": commit_of(branch), "siblings": [{"rfilename": name} for name in files]}
            return self._reply(200, json.dumps(info).encode())
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        name = "/".join(file)
        if self.command == "GET":
            hub.downloads.append(name)
        return self._reply(200, files[name], {"X-Repo-Commit": commit_of(branch), "ETag": hashes[name]})

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
