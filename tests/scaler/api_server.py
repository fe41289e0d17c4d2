"""A stand-in for the Kubernetes API server on loopback: lists, watches, patches and deletes."""

import json
import queue
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _status(code, message):
    return {"kind": "Status", "code": code, "reason": "Failure", "message": message}


def _patched(item, changes):
    """By a JSON merge patch."""
    if not isinstance(changes, dict):
        return changes
    fields = item | {key: _patched(item.get(key, {}), value) for key, value in changes.items()}
    return {key: value for key, value in fields.items() if value is not None}


class ApiServer:
    def __init__(self):
        self.objects = {"configmaps": {}, "deployments": {}, "endpointslices": {}, "pods": {}, "statefulsets": {}}
        self.requests = []  # method, path, query and body
        self.fault = None  # a status code, or "hang up"
        self.watches = []
        self._events = []
        self._lock = threading.RLock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"api": self}))
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def kubeconfig(self):
        return {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "home"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{self._http.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }

    def put(self, kind, item):
        with self._lock:
            self.objects[kind][item["metadata"]["name"]] = item
            self._announce(kind, "MODIFIED", item)

    def remove(self, kind, name):
        with self._lock:
            self._announce(kind, "DELETED", self.objects[kind].pop(name))

    def end_watches(self, last_words=b""):
        with self._lock:
            for _, lines in self.watches:
                lines.put(last_words)
                lines.put(None)
            self.watches.clear()

    def expire_watches(self):
        self.end_watches(json.dumps({"type": "ERROR", "object": _status(410, "too old")}).encode() + b"\n")

    def close(self):
        self.end_watches()
        self._http.shutdown()
        self._http.server_close()

    def _announce(self, kind, change, item):
        self._events.append((kind, line := json.dumps({"type": change, "object": item}).encode() + b"\n"))
        for watched, lines in self.watches:
            if watched == kind:
                lines.put(line)

    def listing(self, kind):
        with self._lock:
            return {"metadata": {"resourceVersion": str(len(self._events))}, "items": list(self.objects[kind].values())}

    def watch(self, kind, version):
        lines = queue.SimpleQueue()
        with self._lock:
            for line in (line for changed, line in self._events[version:] if changed == kind):
                lines.put(line)
            self.watches.append((kind, lines))
        return iter(lines.get, None)


class _Handler(BaseHTTPRequestHandler):
    api: ApiServer

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.api.requests.append((self.command, url.path, query, body))
        _, kind, name, *_ = *url.path.partition("/namespaces/")[2].split("/"), None
        if self.api.fault == "hang up":
            return
        if self.api.fault:
            self.send(self.api.fault, _status(self.api.fault, "not for you"))
        elif self.command == "PATCH":
            self.api.put(kind, _patched(self.api.objects[kind][name], body))
            self.send(200, {})
        elif self.command == "DELETE":
            item = self.api.objects[kind][name]
            self.api.put(kind, item | {"metadata": item["metadata"] | {"deletionTimestamp": "2999-01-01T00:00:00Z"}})
            self.send(200, {})
        elif "watch" in query:
            self.send_lines(200, self.api.watch(kind, int(query["resourceVersion"])))
        else:
            self.send(200, self.api.listing(kind))

    do_GET = do_PATCH = do_DELETE = answer

    def send(self, code, content):
        self.send_lines(code, [json.dumps(content).encode()])

    def send_lines(self, code, lines):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        for line in lines:
            self.wfile.write(line)

    def log_message(self, *arguments):
        pass
