"""Finding engines from a Kubernetes Service's EndpointSlices."""

import contextlib
import logging
import re
from collections.abc import AsyncIterator, Iterable, Iterator

from kubernetes.aio.client import DiscoveryV1Api

from octavo_runtime import kube
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

PLAIN_PORT = "grpc"
TLS_PORT = "grpc-tls"
_SERVICE = re.compile(r"(?:(?P<namespace>[a-z0-9-]+)/)?(?P<name>[a-z0-9-]+)")


def _slice_addresses(item: kube.Json, port_name: str) -> Iterator[str]:
    for port in item.get("ports") or ():
        if port.get("name") == port_name and port.get("port"):
            for endpoint in item.get("endpoints") or ():
                host = endpoint["addresses"][0]  # any others are the same pod
                yield f"[{host}]:{port['port']}" if ":" in host else f"{host}:{port['port']}"


def addresses(slices: Iterable[kube.Json], port_name: str = PLAIN_PORT) -> frozenset[str]:
    """Unready and terminating engines count too: one may still hold streams, and each reports its own readiness."""
    found = frozenset(address for item in slices for address in _slice_addresses(item, port_name))
    # A dual-stack Service lists each pod twice, so IPv6 counts only where there is no IPv4.
    ipv4 = frozenset(address for address in found if not address.startswith("["))
    return ipv4 or found


async def watch(service: str, port_name: str = PLAIN_PORT) -> AsyncIterator[frozenset[str]]:
    """The addresses behind `NAME` or `NAMESPACE/NAME`, whenever they change. An outage yields nothing."""
    parts = _SERVICE.fullmatch(service)
    if not parts:
        raise StartupError(f"--engine-service {service} is neither NAME nor NAMESPACE/NAME")
    async with kube.connect() as (api, own_namespace):
        namespace = parts["namespace"] or own_namespace
        name = parts["name"]
        lister = DiscoveryV1Api(api).list_namespaced_endpoint_slice
        listings = kube.listings(lister, namespace, f"kubernetes.io/service-name={name}")
        last = None
        async with contextlib.aclosing(listings):
            async for slices in listings:
                if (found := addresses(slices, port_name)) == last:
                    continue
                if not found:
                    log.warning("Service %s/%s has no endpoint with a port named %s", namespace, name, port_name)
                last = found
                yield found
