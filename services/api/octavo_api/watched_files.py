"""What `--models-file` names: a file, or a key of a Kubernetes ConfigMap."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Protocol

from octavo_runtime.errors import StartupError

_CONFIG_MAP = re.compile(r"configmap:(?P<name>[a-z0-9.-]+)/(?P<key>[\w.-]+)")
_POLL_SECONDS = 0.5


class WatchedFile(Protocol):
    def read(self) -> bytes: ...

    def changes(self) -> AsyncGenerator[None, None]:
        """Yields whenever `read` may give something new, also for a change from before the first call."""


def watched(location: str) -> WatchedFile:
    if not location.startswith("configmap:"):
        return _LocalFile(location)
    if parts := _CONFIG_MAP.fullmatch(location):
        return _ConfigMapKey(parts["name"], parts["key"])
    raise StartupError(f"--models-file {location} is not of the form configmap:NAME/KEY")


class _LocalFile:
    def __init__(self, path: str) -> None:
        self._path = Path(os.path.expanduser(path))

    def read(self) -> bytes:
        return self._path.read_bytes()

    async def changes(self) -> AsyncGenerator[None, None]:
        """Only once the file has stopped changing, so that no half-written one is taken for the whole."""
        seen = reported = None
        while True:
            earlier, seen = seen, self._version()
            if seen == earlier != reported:
                reported = seen
                yield
            await asyncio.sleep(_POLL_SECONDS)

    def _version(self) -> tuple[int, ...]:
        """A mounted ConfigMap changes by a link, so the file that it leads to is what counts."""
        with contextlib.suppress(OSError):
            found = self._path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        return ()


class _ConfigMapKey:
    """Read from the API server, since the kubelet takes up to 90 s to update a mounted ConfigMap."""

    def __init__(self, name: str, key: str) -> None:
        self._name = name
        self._key = key
        self._data: dict[str, str] | None = None  # as last seen, and empty if there is no such ConfigMap

    def read(self) -> bytes:
        if self._data is None:
            asyncio.run(self._until_seen())
        if not self._data or self._key not in self._data:
            raise FileNotFoundError(f"the namespace has no ConfigMap {self._name} with the key {self._key}")
        return self._data[self._key].encode()

    async def changes(self) -> AsyncGenerator[None, None]:
        from kubernetes.aio.client import CoreV1Api  # only now, since the Kubernetes client is slow to import

        from octavo_runtime import kube

        async with kube.connect() as (api, namespace):
            listings = kube.listings(CoreV1Api(api).list_namespaced_config_map, namespace, kube.named(self._name))
            async with contextlib.aclosing(listings):
                async for items in listings:
                    data = items[0].get("data", {}) if items else {}
                    if data != self._data:
                        self._data = data
                        yield

    async def _until_seen(self) -> None:
        async with contextlib.aclosing(self.changes()) as changes:
            await anext(changes)
