"""Connecting to Kubernetes, and following its objects through expired watches and outages."""

import asyncio
import contextlib
import json
import logging
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

import aiohttp
from kubernetes.aio import client, config, watch

from octavo_runtime.errors import StartupError, first_line

log = logging.getLogger(__name__)

Json = dict[str, Any]

# All that a call can raise when the API server is down, refuses it, or has a proxy answering in its place.
API_ERRORS = (client.ApiException, aiohttp.ClientError, OSError, ValueError)
CALL_SECONDS = 10.0

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_BY_NAME = "metadata.name="
_WATCH_SECONDS = 60  # also bounds how long a connection that died silently goes unnoticed
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


@contextlib.asynccontextmanager
async def connect() -> AsyncIterator[tuple[client.ApiClient, str]]:
    """A client and its namespace: from KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    settings, file = client.Configuration(), os.environ.get("KUBECONFIG")
    in_pod = not file and "KUBERNETES_SERVICE_HOST" in os.environ
    try:
        if in_pod:
            config.load_incluster_config(settings)
            namespace = _POD_NAMESPACE.read_text().strip()
        else:
            await config.load_kube_config(file, client_configuration=settings, persist_config=False)
            namespace = config.list_kube_config_contexts(file)[1]["context"].get("namespace") or "default"
    except Exception as error:  # a malformed file fails in many ways
        source = "this pod's service account" if in_pod else file or "~/.kube/config"
        raise StartupError(f"cannot get Kubernetes credentials from {source}: {first_line(error)}") from None
    async with client.ApiClient(settings) as api:
        yield api, namespace


async def result(call: Awaitable[aiohttp.ClientResponse]) -> Json:
    """The reply of a `*_without_preload_content` call. The client's models reject some objects that servers send."""
    async with await call as reply:
        body = await reply.read()
    if not reply.ok:
        reason = reply.reason
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reason = json.loads(body)["message"]
        raise client.ApiException(status=reply.status, reason=reason)
    content: Json = json.loads(body)
    return content


def describe(error: BaseException) -> str:
    return f"{error.status} {error.reason}" if isinstance(error, client.ApiException) else first_line(error)


def named(name: str) -> str:
    """A selector for one object, which a Role that is limited by `resourceNames` allows."""
    return _BY_NAME + name


def _selecting(selector: str) -> dict[str, str]:
    return {"field_selector" if selector.startswith(_BY_NAME) else "label_selector": selector}


async def listings(lister: Any, namespace: str, selector: str) -> AsyncGenerator[list[Json], None]:
    """As `follow`, but it yields the objects."""
    updates: asyncio.Queue[list[Json]] = asyncio.Queue()
    following = asyncio.create_task(follow(lister, namespace, selector, updates.put_nowait))
    try:
        while True:
            yield await updates.get()
    finally:
        following.cancel()
        await asyncio.wait([following])


async def follow(lister: Any, namespace: str, selector: str, changed: Callable[[list[Json]], object]) -> NoReturn:
    """Call `changed` with all matching objects whenever they may differ. `lister` is a `list_namespaced_*` method."""
    pause, complaint = _SHORTEST_PAUSE, None
    while True:
        try:
            await _list_and_watch(lister, namespace, selector, changed)
            pause, complaint = _SHORTEST_PAUSE, None
        except Exception as error:  # for a malformed event, the client raises more kinds than API_ERRORS
            # 410 is routine: the watch's starting point has left the server's history.
            if getattr(error, "status", None) != 410 and complaint != (complaint := describe(error)):
                log.warning(
                    "cannot follow %s in namespace %s, and will go on trying: %s", selector, namespace, complaint
                )
            pause = min(pause * 2, _LONGEST_PAUSE)
        await asyncio.sleep(pause * random.uniform(0.5, 1))


async def snapshot(lister: Any, namespace: str, selector: str) -> tuple[list[Json], str]:
    """The matching objects, and the version from which to watch them."""
    raw = getattr(lister.__self__, f"{lister.__name__}_without_preload_content")
    listing = await result(raw(namespace, _request_timeout=CALL_SECONDS, **_selecting(selector)))
    return listing["items"] or [], listing["metadata"]["resourceVersion"]


async def _list_and_watch(lister: Any, namespace: str, selector: str, changed: Callable[[list[Json]], object]) -> None:
    objects, version = await snapshot(lister, namespace, selector)
    changed(objects)
    known = {item["metadata"]["name"]: item for item in objects}
    async with watch.Watch(return_type="object").stream(
        lister,
        namespace,
        **_selecting(selector),
        resource_version=version,
        timeout_seconds=_WATCH_SECONDS,
        _request_timeout=_WATCH_SECONDS + CALL_SECONDS,
    ) as events:
        async for event in events:
            if not isinstance(event, dict):  # the client passes on a line that is not JSON
                raise ValueError("the watch was cut off or is not from Kubernetes")
            item = event["raw_object"]
            if event["type"] == "DELETED":
                known.pop(item["metadata"]["name"], None)
            elif event["type"] != "BOOKMARK":
                known[item["metadata"]["name"]] = item
            changed(list(known.values()))
