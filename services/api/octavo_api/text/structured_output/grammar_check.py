"""Asks llguidance what is wrong with a grammar.

It follows references by recursion, and a chain of a few thousand overflows its stack, which ends the process. So a
grammar that is long enough to hold one is checked in a process of its own, which runs this module.
"""

import re
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher

from octavo_api.errors import InvalidRequestError
from octavo_api.threads import TENANT, check_wanted, off_loop

_LONGEST_PROBLEM = 500  # characters
_LONGEST_WORD = 80
_SAFE_CHARACTERS = 8192  # a link of a chain takes at least 6 of them, and 3 KB of stack
_STACK_BYTES = 8 << 20  # a worker's threads have far more, so what passes here passes there
_MAX_SECONDS = 30
_POLL_SECONDS = 0.05
_REMEMBERED = 64

# By tenant and grammar, so that no tenant can tell by the time what another has sent. Oldest first.
_reports: dict[tuple[str, str], str] = {}
_reports_lock = threading.Lock()


def is_large(lark: str) -> bool:
    return len(lark) > _SAFE_CHARACTERS


async def check(lark: str, field: str) -> None:
    """A grammar that is remembered waits for no thread."""
    problem = _reports.get((TENANT.get(), lark))
    if problem is None:
        problem = await off_loop("large grammars" if is_large(lark) else "grammars", report, lark)
    if problem:
        raise InvalidRequestError(field, problem)


def report(lark: str) -> str:
    """Empty if nothing is wrong. This can take seconds, during which it does not hold the GIL."""
    check_wanted()
    key = TENANT.get(), lark
    if (known := _reports.get(key)) is not None:  # such as from a request that was ahead in the queue
        return known
    found = _validate_apart(lark) if is_large(lark) else _validate(lark)
    # Drop the quotation of a grammar that the caller may never have seen, and advice that it cannot follow.
    found = re.sub(r"(?m)^at \d+\(\d+\): |^ *\d+ \| .*|Enable 'coerce_one_of'.*", "", found)
    problem = brief(found)
    with _reports_lock:
        _reports[key] = problem
        if len(_reports) > _REMEMBERED:
            del _reports[next(iter(_reports))]
    return problem


def brief(problem: str) -> str:
    """A long quotation must leave room for the reason, which follows it."""
    words = (word if len(word) <= _LONGEST_WORD else f"{word[:_LONGEST_WORD]}..." for word in problem.split())
    return " ".join(words)[:_LONGEST_PROBLEM]


def _validate_apart(lark: str) -> str:
    """The process is killed once nobody waits for it."""
    command = [sys.executable, "-P", "-m", __name__]
    deadline = time.monotonic() + _MAX_SECONDS
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as checker:
        try:
            assert checker.stdin
            with suppress(BrokenPipeError):  # its exit status tells why
                checker.stdin.write(lark.encode(errors="replace"))
            while checker.returncode is None:
                check_wanted()
                if time.monotonic() > deadline:
                    return f"checking it took more than {_MAX_SECONDS} s"
                with suppress(subprocess.TimeoutExpired):
                    output, _ = checker.communicate(timeout=_POLL_SECONDS)
        finally:
            checker.kill()
    if checker.returncode < 0:
        return "it is too large to compile, or its rules or $refs lead to each other in too long a chain"
    if checker.returncode:
        raise subprocess.CalledProcessError(checker.returncode, command)
    return output.decode()


def _validate(lark: str) -> str:
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor() as thread:
        sys.stdout.buffer.write(thread.submit(_validate, sys.stdin.buffer.read().decode()).result().encode())
