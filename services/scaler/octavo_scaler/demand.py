"""Whether anyone wants a model, by the gateways' metrics that Prometheus would read."""

import asyncio
from collections.abc import Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from yarl import URL

from octavo_scaler.plan import Demand

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_HELD, _IDLE = "octavo_requests_held", "octavo_idle_seconds"

Answer = Sequence[Sample]  # empty from a gateway that did not answer


async def ask_gateways(hosts: Sequence[str], port: int) -> list[Answer]:
    async with aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as session:
        query = {"name[]": [_HELD, _IDLE]}  # the whole page grows with the models, and slows a gateway's streams
        urls = (URL.build(scheme="http", host=host, port=port, path="/metrics", query=query) for host in hosts)
        return await asyncio.gather(*(_ask(session, url) for url in urls))


async def _ask(session: aiohttp.ClientSession, url: URL) -> Answer:
    try:
        async with session.get(url) as reply:
            lines = [line for line in (await reply.text()).split("\n") if line.startswith((_HELD, _IDLE))]
        return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return []


def demand_for(model_name: str | None, answer: Answer) -> Demand | None:
    """None if the gateway says nothing of that model. With no name, all of its models count."""
    samples = [sample for sample in answer if model_name in (None, sample.labels.get("model_name"))]
    held = [sample.value for sample in samples if sample.name == _HELD]
    idle = [sample.value for sample in samples if sample.name == _IDLE]
    return Demand(held=sum(held), idle_seconds=min(idle)) if held and idle else None
