"""Chooses how to multiply, among the ways that give the same bits on this GPU.

A way is tried on random rows before its first use. A tile adds alike for any number of rows, so it is tried once for a
matrix's shape. cuBLASLt picks its kernel by the number of rows, so it is tried at each number.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from octavo_runtime.errors import first_line
from octavo_worker.kernels.triton.graphs import MOST_UNPADDED_ROWS, padded_size, padded_sizes
from octavo_worker.kernels.triton.launch import UnfitKernelError
from octavo_worker.kernels.triton.products.tiles import Library

log = logging.getLogger(__name__)

# Another order of adding changes about one 16-bit output in 5,000. These rows show it in all but the narrowest matrix.
_TILE_TRIAL_ROWS = 512

Way = TypeVar("Way", bound=Hashable)
# Runs a way on the first so many of the same random rows. None is the reference tile.
Trial = Callable[[Way | None, int], Tensor]


def random_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(rows, width, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))


class Selection(Generic[Way]):
    """For the matrices of one shape and kind."""

    def __init__(
        self, name: str, ways: Callable[[int], Sequence[Way]], new_trial: Callable[[int], Trial[Way]] | None
    ) -> None:
        """`ways` lists those for a number of rows, best first. `new_trial` draws so many rows; None trusts all ways."""
        self._name = name
        self._ways = ways
        self._new_trial = new_trial
        self._chosen: dict[int, Way | None] = {}  # by rows
        self._verdicts: dict[tuple[Way, int], bool] = {}  # by way, and the rows of its trial

    def choose(self, rows: int) -> Way | None:
        """None if only the reference will do.

        It also decides for every padded size below. Start-up runs the largest step, so serving tries nothing.
        """
        if rows <= MOST_UNPADDED_ROWS:  # only tiles serve these
            rows = padded_size(rows)
        if rows not in self._chosen:
            if self._new_trial:
                self._decide([size for size in padded_sizes(rows) if size not in self._chosen], self._new_trial)
                torch.cuda.empty_cache()  # or the trial's memory would count as a step's
            else:
                self._chosen[rows] = self._ways(rows)[0]
        return self._chosen[rows]

    def _decide(self, sizes: list[int], new_trial: Callable[[int], Trial[Way]]) -> None:
        most_rows = max(_trial_rows(way, size) for size in sizes for way in self._ways(size))
        trial = new_trial(most_rows)
        expected = cache(lambda: trial(None, most_rows))
        refusals: dict[str, int] = {}  # with a size that each concerns

        def agrees(way: Way, size: int) -> bool:
            rows = _trial_rows(way, size)
            if (way, rows) not in self._verdicts:
                reason = find_fault(lambda: trial(way, rows), expected()[:rows])
                self._verdicts[way, rows] = not reason
                if reason:
                    refusals[f"{way.value if isinstance(way, Library) else way} {reason}"] = size
            return self._verdicts[way, rows]

        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            self._chosen[size] = next((way for way in self._ways(size) if agrees(way, size)), None)
        for refusal, rows in refusals.items():
            log.info("a slower kernel serves %s in steps such as %d rows: %s", self._name, rows, refusal)


def _trial_rows(way: Hashable, size: int) -> int:
    return size if isinstance(way, Library) else _TILE_TRIAL_ROWS


def find_fault(run: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Why a way may not be used, if there is a reason."""
    try:
        found = run()
    except torch.OutOfMemoryError:
        raise
    except (UnfitKernelError, RuntimeError, ValueError) as error:  # torch refuses a shape with either of the last two
        return f"cannot run ({first_line(error)})"
    return "gives other bits" if (found.view(torch.int16) != expected.view(torch.int16)).any() else None
