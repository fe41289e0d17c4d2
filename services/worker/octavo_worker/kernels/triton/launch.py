"""How every kernel is launched.

From sm_90 on, that is by programmatic dependent launch: a kernel starts while the one before it still runs. So the
first statement of every kernel is one of the `begin_` functions, which waits until the earlier one's results are there.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import triton
import triton.language as tl
from triton import knobs
from triton.errors import TritonError
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.triton import interpreter

AnyTuple = TypeVar("AnyTuple", bound=tuple[Any, ...])

# For a field of a tuple that is compiled in. Triton finds its compiled kernel sooner if equal values are one object.
constant = lru_cache(maxsize=None, typed=True)(tl.constexpr)
ABSENT = tl.constexpr(None)  # for a pointer in a tuple, where Triton 3.6 cannot take None
IS_COMPILED = tl.constexpr(not knobs.runtime.interpret)
if knobs.runtime.interpret:
    interpreter.correct()


class UnfitKernelError(StartupError):
    """Every variant of a kernel first runs at start-up, so no request meets this."""


def cdiv(size: int, step: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` took a tenth of the host's time for a step."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@cache
def _has_dependent_launch() -> bool:
    return bool(IS_COMPILED and cuda_capability_geq(9))


class Kernel:
    """Is launched as a `triton.jit` function is: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None], varying: Sequence[str]) -> None:
        self._name = function.__name__
        self._function = triton.jit(function, do_not_specialize=varying)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], **arguments: Any) -> None:
        try:
            self._function[grid](launch_pdl=_has_dependent_launch(), **arguments)
        except TritonError as error:
            if not IS_COMPILED:
                raise
            raise UnfitKernelError(self._describe(error, arguments)) from error

    def _describe(self, error: TritonError, arguments: dict[str, Any]) -> str:
        given = {name.lower(): value for name, value in arguments.items() if name.isupper()}
        if shape := given.get("shape"):  # attention's
            given |= shape._asdict()
        sizes = [f"{name} {value}" for name, value in given.items() if type(value) is int]
        if isinstance(matrix := arguments.get("weights"), tuple):
            sizes.insert(0, f"{int(matrix.outputs)} x {int(matrix.inputs)} weights")  # type: ignore[attr-defined]
        innermost: BaseException = error
        while innermost.__cause__:
            innermost = innermost.__cause__
        cause = str(innermost).strip().rpartition("\n")[2].partition(" Reducing")[0]  # the rest advises its author
        shape = f" ({', '.join(sizes)})" if sizes else ""
        return f"this GPU cannot run the kernel {self._name} for this model{shape}: {cause}"


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """In place of `triton.jit`, for a function that the host launches.

    `varying` names the integers that follow the batch. Triton would compile anew when one is 1 or a multiple of 16.
    """
    return partial(Kernel, varying=varying)


@triton.jit
def begin_short() -> None:
    """For a kernel of a few microseconds: the next one may start at once."""
    if IS_COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def begin_long() -> None:
    """For a product: the next kernel starts no earlier than its work does, and so does not crowd out its programs."""
    if IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def begin_before_library() -> None:
    """For a kernel that writes weights or scales for cuBLASLt, which may read those without waiting."""
    if IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def is_last_to_arrive(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """For one of several programs that have each stored a part. The last can read all parts, with a `.cg` load.

    It saves the launch of a second kernel, and no program waits for another. The counter starts and ends as 0.
    """
    tl.debug_barrier()  # one thread counts, after all have stored
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@cache
def constants(values: AnyTuple) -> AnyTuple:
    """A named tuple as an argument whose fields are all compiled in."""
    return type(values)(*map(tl.constexpr, values))
