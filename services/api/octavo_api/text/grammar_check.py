"""Asks llguidance what is wrong with a grammar.

It follows references by recursion, and a chain of a few thousand overflows its stack, which ends the process. So a
grammar that is long enough to hold one is checked in a process of its own, which runs this module.
"""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

_SAFE_CHARACTERS = 8192  # a link of a chain takes at least 6 of them, and 3 KB of stack
_STACK_BYTES = 8 << 20  # a worker's threads have far more, so what passes here passes there
_MAX_SECONDS = 30


def is_large(lark: str) -> bool:
    return len(lark) > _SAFE_CHARACTERS


def report(lark: str) -> str:
    """Empty if nothing is wrong. This can take seconds, during which it does not hold the GIL."""
    if not is_large(lark):
        return _validate(lark)
    command = [sys.executable, "-P", "-m", __name__]
    try:
        checker = subprocess.run(
            command, input=lark.encode(errors="replace"), capture_output=True, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"checking it took more than {_MAX_SECONDS} s"
    if checker.returncode < 0:
        return "it is too large to compile, or its rules or $refs lead to each other in too long a chain"
    checker.check_returncode()
    return checker.stdout.decode()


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
