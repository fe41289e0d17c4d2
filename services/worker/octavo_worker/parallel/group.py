"""A worker's ranks as processes: they meet, rank 0 relays steps to the others, and if one goes they all do.

Each rank keeps one authenticated connection to rank 0. A thread waits on it, so its closing is noticed even while the
main thread is stuck in a collective.
"""

import contextlib
import ipaddress
import logging
import os
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import NoReturn

import msgspec

from octavo_runtime.addresses import bind
from octavo_runtime.errors import StartupError
from octavo_runtime.process import REPLICA_VARIABLE, SUPERVISOR_VARIABLE, Children, report_failure
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_INVITATION_VARIABLE = "_OCTAVO_RANK"
# No step starts with these. A rank's last frame gives its exit status and says why.
_FAILED, _STOPPED, _PLEASE_DRAIN = b"!", b"#", b"?"
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}


class _Invitation(msgspec.Struct):
    """From a node's first rank to the others that it starts."""

    local_rank: int
    host: str
    port: int
    secret: str
    supervisor: str | None  # the first rank's


class _Hello(msgspec.Struct):
    rank: int
    terms: dict[str, str]  # what all ranks must agree on


def _find_invitation(settings: WorkerSettings) -> _Invitation:
    """A node's first rank writes its own."""
    if invited := os.environ.get(_INVITATION_VARIABLE):
        return msgspec.json.decode(invited, type=_Invitation)
    host, port = (settings.master_addr, settings.master_port) if settings.nnodes > 1 else ("127.0.0.1", 0)
    secret = settings.link_secret or secrets.token_hex()
    return _Invitation(0, host, port, secret, supervisor=os.environ.get(SUPERVISOR_VARIABLE))


def _start_thread(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _connection(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # for a node that vanishes without closing anything
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(link.detach())


def _announce(listener: socket.socket, settings: WorkerSettings) -> None:
    host, port = listener.getsockname()[:2]
    log.info("waiting at %s:%d for %d more nodes", host, port, settings.nnodes - 1)
    if ipaddress.ip_address(host).is_loopback and settings.master_addr not in (host, "localhost"):
        log.warning("%s is %s here, which other machines cannot reach: give an IP address", settings.master_addr, host)


def _difference(hello: _Hello, terms: dict[str, str]) -> str | None:
    for name, ours in terms.items():
        theirs = hello.terms.get(name)
        if theirs != ours:
            return f"rank {hello.rank} has {name} {theirs}, and rank 0 has {ours}"
    return None


class Group:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._invitation = _find_invitation(settings)
        self.local_rank = self._invitation.local_rank
        self.local_size = settings.tensor_parallel_size // settings.nnodes
        self.shard = Shard(settings.node_rank * self.local_size + self.local_rank, settings.tensor_parallel_size)
        replica, replicas = map(int, os.environ.get(REPLICA_VARIABLE, "0/1").split("/"))
        # Among the ranks of all replicas on this machine, which divide its devices.
        self.machine = Shard(replica * self.local_size + self.local_rank, replicas * self.local_size)
        # Where a rank can leave a note for its successor, if a supervisor would restart it.
        self.lasting_folder = Path(self._invitation.supervisor) if self._invitation.supervisor else None
        self.own_host = "127.0.0.1"
        self.leader_host = "127.0.0.1"
        self.on_drain: Callable[[], None] = lambda: None  # another rank was told to stop
        self._peers: dict[int, Connection] = {}
        self._frames: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._children: Children | None = None
        self._admitting = threading.Lock()
        self._ending = threading.RLock()

    def invite(self) -> None:
        """Rank 0 opens its port and starts its node's other ranks. That needs no torch, so all import it at once."""
        if self._settings.nnodes > 1 and not self._settings.link_secret:
            raise StartupError("nodes meet over TCP: give each the same OCTAVO_LINK_SECRET")
        if self.shard.rank == 0 and self.shard.size > 1:
            self._listener = bind(self._invitation.host, self._invitation.port)
            self._invitation.port = self._listener.getsockname()[1]
            self._start_local_ranks()

    def meet(self, terms: dict[str, str]) -> None:
        """After `invite`. On rank 0, return once all ranks have joined on the same terms."""
        deadline = time.monotonic() + self._settings.join_timeout
        if self.shard.rank:
            self._join(terms, deadline)
            self._start_local_ranks()  # only now, so that if this node is refused, the rank that reports it hears why
        elif self.shard.size > 1:
            if self._settings.nnodes > 1:
                _announce(self._listener, self._settings)
            _start_thread(self._accept, terms)
            self._await_followers(deadline)

    def relay(self, frame: bytes) -> None:
        for peer in self._peers.values():
            peer.send_bytes(frame)

    def relayed(self) -> Iterator[bytes]:
        while True:
            yield self._frames.get()

    def ask_leader_to_drain(self) -> None:
        if self.shard.rank:
            with contextlib.suppress(OSError):
                self._peers[0].send_bytes(_PLEASE_DRAIN)

    def end(self, reason: str, status: int = 1) -> NoReturn:
        """Tell the other ranks why, and exit. Of several reasons, the first is the cause."""
        self._ending.acquire()
        if status:
            report_failure(reason)
        farewell = (_FAILED if status else _STOPPED) + reason.encode()
        _start_thread(self._say_farewell, farewell).join(0.5)  # a send can block on a peer that has stopped reading
        if self._children:
            self._children.kill()
        os._exit(status)

    def _say_farewell(self, frame: bytes) -> None:
        for peer in list(self._peers.values()):
            with contextlib.suppress(OSError):
                peer.send_bytes(frame)

    def _start_local_ranks(self) -> None:
        if self.local_rank or self.local_size == 1:
            return
        self._children = Children()
        command = [sys.executable, *sys.orig_argv[1:]]
        for local_rank in range(1, self.local_size):
            invitation = msgspec.structs.replace(self._invitation, local_rank=local_rank)
            environment = os.environ | {_INVITATION_VARIABLE: msgspec.json.encode(invitation).decode()}
            self._children.start(f"rank {self.shard.rank + local_rank}", command, environment)

    def _await_followers(self, deadline: float) -> None:
        while missing := set(range(1, self.shard.size)) - set(self._peers):
            if self._children and (failure := self._children.failure()):
                raise StartupError(failure)
            if time.monotonic() > deadline:
                nodes = ", ".join(map(str, sorted({r // self.local_size for r in missing})))
                settings = self._settings
                raise StartupError(
                    f"node {nodes} of {settings.nnodes} did not join at {settings.master_addr}:{settings.master_port} "
                    f"within {settings.join_timeout} s: start it with that --node-rank and the same --master-addr "
                    "and secret, or raise --join-timeout"
                )
            time.sleep(0.02)

    def _accept(self, terms: dict[str, str]) -> None:
        while True:
            _start_thread(self._admit, self._listener.accept()[0], terms)

    def _admit(self, link: socket.socket, terms: dict[str, str]) -> None:
        secret = self._invitation.secret.encode()
        own_host = link.getsockname()[0]
        peer = _connection(link)
        try:
            deliver_challenge(peer, secret)
            answer_challenge(peer, secret)
            hello = msgspec.json.decode(peer.recv_bytes(), type=_Hello)
        except (AssertionError, AuthenticationError, EOFError, OSError, msgspec.DecodeError):
            peer.close()  # a stranger or a port probe
            return
        difference = _difference(hello, terms)
        with self._admitting:
            is_awaited = 0 < hello.rank < self.shard.size and hello.rank not in self._peers
            if is_awaited and not difference:
                self.own_host = own_host
                self._peers[hello.rank] = peer
        if is_awaited and not difference:
            self._listen(hello.rank, peer)
        refusal = difference or f"rank {hello.rank} has already joined: check --node-rank"
        with contextlib.suppress(OSError), peer:
            peer.send_bytes(_FAILED + refusal.encode())
        if is_awaited:  # the group cannot form, and this side may be the one that is wrong
            self.end(refusal)
        log.warning("refused a newcomer: %s", refusal)

    def _join(self, terms: dict[str, str], deadline: float) -> None:
        invitation = self._invitation
        place = f"{invitation.host}:{invitation.port}"
        if not self.local_rank:
            log.info("waiting for node 0 at %s", place)
        while True:
            try:
                link = socket.create_connection((invitation.host, invitation.port), timeout=5)
                self.own_host = link.getsockname()[0]
                self.leader_host = link.getpeername()[0]
                leader = _connection(link)
                if not leader.poll(5):
                    raise TimeoutError("it accepts connections but is not an Octavo worker")
                answer_challenge(leader, invitation.secret.encode())
                deliver_challenge(leader, invitation.secret.encode())
                break
            except (AssertionError, AuthenticationError):
                raise StartupError(f"node 0 at {place} refused this node: is OCTAVO_LINK_SECRET the same?") from None
            except (EOFError, OSError) as error:
                if time.monotonic() > deadline:
                    raise StartupError(
                        f"node 0 did not answer at {place} within {self._settings.join_timeout} s ({error}): "
                        "check --master-addr and --master-port, or raise --join-timeout"
                    ) from None
                time.sleep(0.2)
        leader.send_bytes(msgspec.json.encode(_Hello(self.shard.rank, terms)))
        self._peers[0] = leader
        if not self.local_rank:
            log.info("joined node 0")
        _start_thread(self._listen, 0, leader)

    def _listen(self, rank: int, peer: Connection) -> NoReturn:
        try:
            while not (frame := peer.recv_bytes()).startswith((_FAILED, _STOPPED)):
                if frame == _PLEASE_DRAIN:
                    self.on_drain()
                else:
                    self._frames.put(frame)
        except (EOFError, OSError):
            self.end(f"rank {rank} of {self.shard.size} has died or been cut off, so its group ends")
        self.end(frame[1:].decode(), status=int(frame.startswith(_FAILED)))
