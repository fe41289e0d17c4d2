"""Chooses how to multiply, among the methods that give the same bits on this GPU.

A method is probed on random rows before its first use. A tile adds alike for any number of rows, so it is probed once
for a matrix's shape. cuBLASLt picks its kernel by the number of rows, so it is probed at each number.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from octavo_worker.kernels.triton import agreement
from octavo_worker.kernels.triton.graphs import MOST_UNPADDED_ROWS, padded_size, padded_sizes
from octavo_worker.kernels.triton.products.tiles import Library

log = logging.getLogger(__name__)

_PROBED_OUTPUTS = 2**18  # another order of adding changes about one 16-bit output in 5,000
_FEWEST_PROBED_ROWS = 512  # several of any tile
_MOST_PROBED_INPUTS = 2**27

AnyMethod = TypeVar("AnyMethod", bound=Hashable)
# Runs a method on the first so many of the same random rows. None is the reference tile.
Probe = Callable[[AnyMethod | None, int], Tensor]


class Selection(Generic[AnyMethod]):
    """For the matrices of one shape and kind."""

    def __init__(
        self,
        outputs: int,
        inputs: int,
        methods: Callable[[int], Sequence[AnyMethod]],
        new_probe: Callable[[int], Probe[AnyMethod]] | None,
    ) -> None:
        """`methods` lists those for a number of rows, best first. `new_probe` draws so many rows; None trusts all."""
        self._name = f"a matrix of {outputs} x {inputs}"
        self._tile_rows = max(min(_PROBED_OUTPUTS // outputs, _MOST_PROBED_INPUTS // inputs), _FEWEST_PROBED_ROWS)
        self._methods = methods
        self._new_probe = new_probe
        self._chosen: dict[int, AnyMethod | None] = {}  # by rows
        self._verdicts: dict[tuple[AnyMethod, int], bool] = {}  # by method, and the rows that it was probed on

    def choose(self, rows: int) -> AnyMethod | None:
        """None if only the reference will do.

        It also decides for every padded size below. Start-up runs the largest step, so serving probes nothing.
        """
        if rows <= MOST_UNPADDED_ROWS:  # only tiles serve these
            rows = padded_size(rows)
        if rows not in self._chosen:
            if self._new_probe:
                self._decide([size for size in padded_sizes(rows) if size not in self._chosen], self._new_probe)
                torch.cuda.empty_cache()  # or the probe's memory would count as a step's
            else:
                self._chosen[rows] = self._methods(rows)[0]
        return self._chosen[rows]

    def _decide(self, sizes: list[int], new_probe: Callable[[int], Probe[AnyMethod]]) -> None:
        most_rows = max(self._probed_rows(method, size) for size in sizes for method in self._methods(size))
        probe = new_probe(most_rows)
        expected = cache(lambda: probe(None, most_rows))
        refusals: dict[str, int] = {}  # with a size that each concerns

        def agrees(method: AnyMethod, size: int) -> bool:
            rows = self._probed_rows(method, size)
            if (method, rows) not in self._verdicts:
                fault = agreement.find_fault(lambda: probe(method, rows), expected()[:rows])
                self._verdicts[method, rows] = not fault
                if fault:
                    refusals[f"{method.value if isinstance(method, Library) else method} {fault}"] = size
            return self._verdicts[method, rows]

        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            self._chosen[size] = next((method for method in self._methods(size) if agrees(method, size)), None)
        for refusal, rows in refusals.items():
            log.info("a slower kernel serves %s in steps such as %d rows: %s", self._name, rows, refusal)

    def _probed_rows(self, method: AnyMethod, size: int) -> int:
        return size if isinstance(method, Library) else self._tile_rows
