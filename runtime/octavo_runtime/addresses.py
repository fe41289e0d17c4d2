"""Addresses of the links between services, written `HOST:PORT` or `unix:PATH` as gRPC takes them."""

import os
import re
import socket
import stat
import tempfile
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from octavo_runtime.errors import StartupError

_MAX_SOCKET_PATH = 103  # macOS's limit; Linux allows 107


def socket_path(address: str) -> str | None:
    return address.removeprefix("unix:") if address.startswith("unix:") else None


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _checked(address: str) -> str:
    if path := socket_path(address):
        path = os.path.abspath(path.removeprefix("//"))
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
            raise ValueError(f"a socket's path can have at most {_MAX_SOCKET_PATH} bytes")
        return f"unix:{path}"
    match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d+)", address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"{address!r} is neither HOST:PORT nor unix:PATH")
    return address


Address = Annotated[str, AfterValidator(_checked)]


def socket_root() -> Path:
    """The temporary folder, unless its name leaves no room for a socket's."""
    root = tempfile.gettempdir()
    return Path(root if len(os.fsencode(root)) < _MAX_SOCKET_PATH - 40 else "/tmp")


def _default_folder() -> Path:
    return socket_root() / f"octavo-{os.getuid()}"


def default_address(role: str) -> str:
    return f"unix:{_default_folder() / role}"


def check_link(address: str, secret: str | None) -> None:
    """Refuse a link that a stranger could use."""
    path = socket_path(address)
    if path is None:
        if not secret:
            raise StartupError(f"{address} is a TCP address: give every service the same OCTAVO_LINK_SECRET")
    elif Path(path).parent == _default_folder():
        private_folder()


def private_folder() -> Path:
    folder = _default_folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
        raise StartupError(f"{folder} is not private to this user: remove it, or set TMPDIR")
    return folder


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")
    except UnicodeError:
        raise StartupError(f"cannot listen on {host}:{port}: that is not a host name") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(f"cannot listen on {host}:{port}: {reason}") from None


def check_free(address: str) -> None:
    """Fail early and clearly. gRPC and ZeroMQ would silently take a Unix socket from its live owner."""
    path = socket_path(address)
    if path is None:
        bind(*host_and_port(address)).close()
        return
    if not os.access(os.path.dirname(path), os.W_OK):
        raise StartupError(f"cannot listen on {address}: its folder is missing or read-only")
    if os.path.exists(path) and not Path(path).is_socket():
        raise StartupError(f"cannot listen on {address}: a file that is not a socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise StartupError(f"cannot listen on {address}: Address already in use")


def listen(address: str) -> socket.socket:
    if (path := socket_path(address)) is None:
        return bind(*host_and_port(address))
    check_free(address)
    Path(path).unlink(missing_ok=True)
    return socket.create_server(path, family=socket.AF_UNIX)
