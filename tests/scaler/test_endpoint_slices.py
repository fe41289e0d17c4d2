import asyncio
import contextlib

import pytest

from octavo_api.fleet.endpoint_slices import addresses, watch
from octavo_runtime.errors import StartupError

GRPC = [{"name": "metrics", "port": 9090}, {"name": "grpc", "port": 8001}]


def endpoint_slice(name, *hosts, ports=GRPC, **conditions):
    endpoints = [{"addresses": [host], "conditions": conditions} for host in hosts]
    return {"metadata": {"name": name, "resourceVersion": "1"}, "ports": ports, "endpoints": endpoints or None}


def following(service, scenario):
    async def main():
        async with contextlib.aclosing(watch(service)) as updates, asyncio.timeout(30):
            await scenario(updates)

    asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_addresses_include_engines_that_are_unready_or_leaving():
    slices = [
        endpoint_slice("a", "192.0.2.1", ready=True),
        endpoint_slice("b", "192.0.2.1", "192.0.2.2", ready=False, terminating=True),
        endpoint_slice("other port", "192.0.2.3", ports=[{"name": "http", "port": 80}]),
        endpoint_slice("placeholder", ports=None),
    ]
    assert addresses(slices) == {"192.0.2.1:8001", "192.0.2.2:8001"}


def test_an_engine_with_two_address_families_counts_once():
    old, new = endpoint_slice("a", "192.0.2.1"), endpoint_slice("b", "2001:db8::1")
    assert (addresses([old, new]), addresses([new])) == ({"192.0.2.1:8001"}, {"[2001:db8::1]:8001"})


@pytest.mark.parametrize(("service", "namespace"), [("engines", "home"), ("away/engines", "away")])
def test_it_yields_each_change_and_nothing_else(api, service, namespace):
    async def scenario(updates):
        assert await anext(updates) == set()
        api.put("endpointslices", endpoint_slice("a", "192.0.2.1", ready=False))
        assert await anext(updates) == {"192.0.2.1:8001"}
        api.put("endpointslices", endpoint_slice("a", "192.0.2.1", ready=True))
        api.put("endpointslices", endpoint_slice("b", "192.0.2.2"))
        assert await anext(updates) == {"192.0.2.1:8001", "192.0.2.2:8001"}
        api.remove("endpointslices", "a")
        assert await anext(updates) == {"192.0.2.2:8001"}

    following(service, scenario)
    assert {(path, query["labelSelector"]) for _, path, query, _ in api.requests} == {
        (f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices", "kubernetes.io/service-name=engines")
    }
    assert len(api.requests) == 2  # a list and a watch


@pytest.mark.parametrize("fault", ["expired", "cut mid-line", "odd event", "hang up", 403, 503])
def test_it_keeps_its_engines_through_a_fault_and_then_catches_up(api, fault, caplog):
    async def scenario(updates):
        assert await anext(updates) == {"192.0.2.1:8001"}
        await until(lambda: api.watches)
        if fault == "expired":
            api.expire_watches()
        elif fault == "cut mid-line":
            api.end_watches(b'{"type": "MODI')
        elif fault == "odd event":
            api.end_watches(b'{"type": "ERROR", "object": {"code": 500}}\n')
        else:
            api.fault = fault
            api.end_watches()
            await until(lambda: len(api.requests) >= 5)
        api.remove("endpointslices", "a")  # with no watch to hear of it
        api.put("endpointslices", endpoint_slice("b", "192.0.2.2"))
        api.fault = None
        assert await anext(updates) == {"192.0.2.2:8001"}

    api.put("endpointslices", endpoint_slice("a", "192.0.2.1"))
    following("engines", scenario)
    assert len(caplog.messages) == (fault != "expired"), caplog.messages
    assert isinstance(fault, str) or f"{fault} not for you" in caplog.messages[0]


@pytest.mark.parametrize(
    ("service", "message"), [("a/b/c", "neither NAME nor"), ("engines", "credentials from .*none")]
)
def test_mistakes_are_named(service, message, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    with pytest.raises(StartupError, match=message):
        following(service, anext)
