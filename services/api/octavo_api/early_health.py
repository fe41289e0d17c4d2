"""Answers `/health` while the gateway imports its libraries and reads the tokenizer, which takes seconds or more."""

import contextlib
import json
import re
import selectors
import socket
import threading

_MOST_WAITING = 1024  # the rest stay in the listener's backlog
_POLL_SECONDS = 0.02
_HEAD_BYTES = 1 << 16
_ERROR = {
    "message": "the gateway is starting: it is loading its libraries and the tokenizer",
    "type": "ServiceUnavailableError",
    "param": None,
    "code": 503,
}
_BODY = json.dumps({"error": _ERROR}).encode()
_HEAD = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"retry-after: 1\r\nconnection: close\r\n\r\n" % len(_BODY)
)


class EarlyHealth:
    """It only peeks at any other connection, which the real server then takes over with nothing lost."""

    def __init__(self, listener: socket.socket, root_path: str) -> None:
        self._listener = listener
        self._probe = re.compile(rb"(GET|HEAD) (?:%b)?/(?:health|ping)[ ?]" % re.escape(root_path.encode()))
        self._waiting: set[socket.socket] = set()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="early health", daemon=True)
        self._thread.start()

    def stop(self) -> set[socket.socket]:
        """Returns the connections that it accepted and did not answer."""
        self._is_over.set()
        self._thread.join()
        return self._waiting

    def _run(self) -> None:
        self._listener.setblocking(False)
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._is_over.is_set() and len(self._waiting) < _MOST_WAITING:
                for key, _ in selector.select(_POLL_SECONDS):
                    with contextlib.suppress(OSError):  # the client has hung up
                        if key.data:
                            selector.unregister(key.data)
                            self._look_at(key.data)
                        else:
                            client, _ = self._listener.accept()
                            self._waiting.add(client)
                            selector.register(client, selectors.EVENT_READ, data=client)

    def _look_at(self, client: socket.socket) -> None:
        head = client.recv(_HEAD_BYTES, socket.MSG_PEEK)
        probe = self._probe.match(head)
        if probe or not head:
            self._waiting.remove(client)
            with client:
                if probe:
                    client.recv(_HEAD_BYTES)  # closing with unread bytes would reset the connection
                    client.sendall(_HEAD + _BODY * (probe[1] == b"GET"))
