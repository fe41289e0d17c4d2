"""Tenants share the gateway's threads fairly, and work ends with its request."""

import asyncio
import signal
import subprocess
import threading

import pytest

from octavo_api.errors import InvalidRequestError
from octavo_api.text.structured_output import grammar_check
from octavo_api.text.templates import sandbox
from octavo_api.threads import TENANT, Abandoned, off_loop
from tests.support.services import wait_until


def start(tenant, lane, function, *arguments):
    async def run():
        TENANT.set(tenant)
        return await off_loop(lane, function, *arguments)

    return asyncio.create_task(run())


@pytest.mark.parametrize("lane", ["texts", "chats", "long chats", "long replies", "grammars", "large grammars"])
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
            with sandbox.metered(source, size=1 << 20):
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


def chain(count):
    """A grammar that is checked in a process of its own."""
    return "\n".join(["start: r0", *(f'r{n}: r{n + 1} "a"' for n in range(count)), f'r{count}: "a"'])


def test_a_grammars_checker_is_killed_with_its_request_and_another_request_still_gets_its_verdict(monkeypatch):
    checkers = []

    class Stopped(subprocess.Popen):
        """The first stands for a check that takes long."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            if not checkers:
                self.send_signal(signal.SIGSTOP)
            checkers.append(self)

    async def main():
        lark = chain(700) + " missing"
        first = asyncio.create_task(grammar_check.check(lark, "first"))
        await asyncio.to_thread(wait_until, lambda: checkers)
        second = asyncio.create_task(grammar_check.check(lark, "second"))
        first.cancel()
        with pytest.raises(InvalidRequestError, match=r"second: .*missing"):
            await second

    monkeypatch.setattr(subprocess, "Popen", Stopped)
    asyncio.run(main())
    assert wait_until(lambda: checkers[0].returncode, seconds=10) == -signal.SIGKILL


def test_a_grammar_is_checked_once_for_each_tenant(monkeypatch):
    checked_for = []
    monkeypatch.setattr(grammar_check, "_validate", lambda _: checked_for.append(TENANT.get()) or "")

    async def main():
        for tenant in "aabab":
            TENANT.set(tenant)
            await grammar_check.check('start: "once for each"', "grammar")

    asyncio.run(main())
    assert checked_for == ["a", "b"]
