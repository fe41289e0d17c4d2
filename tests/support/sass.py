"""Facts about a compiled kernel, from its machine code. The disassembler comes with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from triton import knobs
from triton.runtime.cache import get_cache_manager

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;")
_TARGET = re.compile(r"\.L_x_\d+")
# A wgmma names its sums, and then either four registers of its left operand or only descriptors of shared memory.
_LEFT_REGISTERS = re.compile(r"R\d+, R(\d+), gdesc")
_RESULT = re.compile(r"(?:U?P\w+, )?R(\d+)\b")
_WITHOUT_RESULT = ("ST", "LDGSTS", "RED", "BAR", "BRA", "HGMMA", "R2UR", "R2P", "ISETP", "FSETP", "SYNCS")


class Instruction(NamedTuple):
    is_predicated: bool
    opcode: str
    operands: str

    @property
    def is_product(self):
        return "MMA" in self.opcode

    @property
    def may_fall_through(self):
        is_conditional = self.is_predicated or re.match(r"!?U?P", self.operands)
        return self.opcode not in ("BRA", "EXIT") or bool(is_conditional)

    def written_registers(self):
        result = _RESULT.match(self.operands)
        if not result or self.opcode.startswith(_WITHOUT_RESULT):
            return set()
        if re.search(r"\.128|LDSM.*\.4$", self.opcode):
            width = 4
        else:
            width = 2 if re.search(r"\.64|WIDE|CS2R$|LDSM.*\.2$", self.opcode) else 1
        return set(range(int(result[1]), int(result[1]) + width))


class Code:
    def __init__(self, listing):
        self.instructions = []
        self._labels = {}
        for line in listing.splitlines():
            if label := _LABEL.match(line):
                self._labels[label[1]] = len(self.instructions)
            elif found := _INSTRUCTION.search(line):
                self.instructions.append(Instruction(bool(found[1]), opcode=found[2], operands=found[3]))

    def product_loops(self):
        """The instructions of each loop that has tensor-core products and no such loop inside it, in order."""
        jumps = [(self._target(place), place) for place in range(len(self.instructions))]
        # A wait that spins is placed after the kernel's end, and jumps back from there. That is no loop.
        end = max((place for place, each in enumerate(self.instructions) if each.opcode == "EXIT"), default=0)
        loops = [range(start, place + 1) for start, place in jumps if start is not None and start < place < end]
        loops = [loop for loop in loops if any(self.instructions[place].is_product for place in loop)]
        innermost = [a for a in loops if not any(a != b and a.start <= b.start and b.stop <= a.stop for b in loops)]
        return [self.instructions[loop.start : loop.stop] for loop in innermost]

    def wgmma_hazards(self):
        """Instructions that overwrite the left operand of a wgmma while it may still run.

        ptxas before 13.3 can emit them (triton-lang/triton#9433), and the sums are then wrong now and then.
        """
        hazards = []
        for place, product in enumerate(self.instructions):
            if product.opcode.startswith("HGMMA") and (left := _LEFT_REGISTERS.match(product.operands)):
                registers = set(range(int(left[1]), int(left[1]) + 4))
                hazards += [each for each in self._while_running(place) if each.written_registers() & registers]
        return hazards

    def _while_running(self, start):
        """All that can run between a wgmma and the wait that retires it.

        A wgmma with `gsb0` closes a group, and a wait lets so many of the latest groups run on.
        """
        paths = [(start + 1, int("gsb0" in self.instructions[start].operands))]
        seen = set()
        while paths:
            place, closed_groups = path = paths.pop()
            if path in seen or place == len(self.instructions):
                continue
            seen.add(path)
            instruction = self.instructions[place]
            is_wait = instruction.opcode.startswith("WARPGROUP.DEPBAR")
            if is_wait and closed_groups > int(instruction.operands.split()[-1], 16):
                continue
            yield instruction
            if instruction.is_product and "gsb0" in instruction.operands:
                closed_groups = min(closed_groups + 1, 16)  # a bound, so that loops end
            if (target := self._target(place)) is not None:
                paths.append((target, closed_groups))
            if instruction.may_fall_through:
                paths.append((place + 1, closed_groups))

    def _target(self, place):
        instruction = self.instructions[place]
        return self._labels[_TARGET.search(instruction.operands)[0]] if instruction.opcode.startswith("BRA") else None


def _dump(tool, flag, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool.path, flag, file.name], check=True, capture_output=True, text=True).stdout


def disassemble(compiled):
    """The listing is kept in Triton's cache beside the kernel, since nvdisasm takes half a second for the smallest."""
    cache = get_cache_manager(compiled.hash)
    if not (path := cache.get_file("listing")):
        path = cache.put(_dump(knobs.nvidia.nvdisasm, "--print-code", compiled.asm["cubin"]), "listing", binary=False)
    return Code(Path(path).read_text())


def resources(cubin):
    """A thread's registers, and the bytes that it spills."""
    found = re.search(r"REG:(\d+) STACK:(\d+)", _dump(knobs.nvidia.cuobjdump, "--dump-resource-usage", cubin))
    return {"registers": int(found[1]), "spilled_bytes": int(found[2])}
