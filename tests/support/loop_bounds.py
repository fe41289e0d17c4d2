"""Finds a miscompile that the interpreter hides.

Triton 3.6 and 3.7 remove a variable that a loop carries only to be an inner loop's bound. The inner loop then gets the
variable's first value in every round.
"""

import re
from typing import NamedTuple

_LOOP = re.compile(r"(?P<indent> *).*scf\.for (?:unsigned )?\S+ = (?P<bounds>\S+ to \S+ step \S+)(?P<rest>.*)")
_VALUE = re.compile(r"%[\w.$-]+")
_CARRIED = re.compile(r"(%[\w.$-]+) = ")


class _Loop(NamedTuple):
    indent: int
    carried: set[str]


def count_carried_bounds(ir):
    """The loops in a kernel's MLIR with a bound that an enclosing loop carries."""
    count = 0
    enclosing = []
    for line in ir.splitlines():
        indent = len(line) - len(line.lstrip())
        while line.strip() and enclosing and enclosing[-1].indent >= indent:
            enclosing.pop()
        if loop := _LOOP.fullmatch(line):
            bounds = set(_VALUE.findall(loop["bounds"]))
            count += any(bounds & outer.carried for outer in enclosing)
            enclosing.append(_Loop(indent, carried=set(_CARRIED.findall(loop["rest"]))))
    return count


def count_lost_bounds(compiled):
    """Those that the front end wrote, and that the optimized code lacks."""
    return max(count_carried_bounds(compiled.asm["ttir"]) - count_carried_bounds(compiled.asm["ttgir"]), 0)
