"""Tenants take turns at the gateway's threads, and work ends with its request."""

import asyncio
import threading

import pytest

from octavo_api.text import template_meter
from octavo_api.threads import TENANT, Abandoned, off_loop


def start(tenant, lane, function, *arguments):
    async def run():
        TENANT.set(tenant)
        return await off_loop(lane, function, *arguments)

    return asyncio.create_task(run())


@pytest.mark.parametrize("lane", ["texts", "long chats", "long replies", "grammars", "large grammars"])
def test_one_tenant_cannot_hold_all_the_threads(lane):
    async def main():
        release = threading.Event()
        flood = [start("heavy", lane, release.wait) for _ in range(32)]
        try:
            assert await asyncio.wait_for(start("light", lane, str, 1), 30) == "1"
        finally:
            release.set()
        assert all(await asyncio.gather(*flood))

    asyncio.run(main())


@pytest.mark.parametrize("lane", ["images", "long texts"])
def test_tenants_alternate_at_a_single_thread_and_cancelled_work_never_runs(lane):
    order = []

    async def main():
        release = threading.Event()
        tasks = [start("a", lane, release.wait)]
        tasks += [start(tenant, lane, order.append, tenant) for tenant in "aaabb"]
        cancelled = start("c", lane, order.append, "c")
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        release.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert "".join(order) == "babaa"


def test_a_rendering_ends_with_its_request():
    from transformers.utils.chat_template_utils import _compile_jinja_template

    source = "{{ begin() }}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    begun = threading.Event()
    endings = []

    def render():
        try:
            with template_meter.metered(source, size=1 << 20):
                _compile_jinja_template(source).render(begin=begun.set)
        except BaseException as error:
            endings.append(type(error))

    async def main():
        task = start("a", "long chats", render)
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await start("a", "long chats", str)

    asyncio.run(main())
    assert endings == [Abandoned]
