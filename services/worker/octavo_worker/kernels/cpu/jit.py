"""Numba's decorators as the kernels use them, and the cache of compiled code."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import extending

import octavo_proto.sampling

Function = TypeVar("Function", bound=Callable[..., Any])

# What compiled code handles. A pointer's element type selects the code: see simd.py.
Pointer = Any
Vector = Any

_OPTIONS = {"error_model": "numpy", "_nrt": False}


def _use_cache_folder() -> None:
    """Numba notices only a change to a function's own file, so each version of this package gets its own folder."""
    digest = hashlib.sha256(numba.__version__.encode())
    here = Path(__file__).parent
    for source in [*sorted([*here.rglob("*.py"), *here.parent.glob("*.py")]), Path(octavo_proto.sampling.__file__)]:
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or home / "octavo") / f"kernels-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # a read-only home costs a compilation at each start, and no more
        folder = Path(tempfile.mkdtemp(prefix="octavo-kernels-"))
    numba.config.CACHE_DIR = str(folder)


_use_cache_folder()


def native(function: Function) -> Function:
    """A helper for kernels to call."""
    return cast(Function, extending.register_jitable(**_OPTIONS)(function))


def specialized(function: Function) -> Function:
    """A helper for kernels, compiled anew for each value of an argument that the caller has as a constant."""
    extending.overload(function, jit_options=_OPTIONS, strict=False, prefer_literal=True)(lambda *_, **__: function)
    return function


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper written in LLVM IR: given its arguments' types, it returns a signature and a code generator."""
    return cast(Callable[..., Any], extending.intrinsic(function))


def callable_from_python(function: Function) -> Function:
    """It takes arrays, and lets other threads run."""
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def threaded(function: Function) -> Function:
    return cast(Function, numba.njit(parallel=True, nogil=True, cache=True, error_model="numpy")(function))


@cache
def compiled(kernel: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    """The kernel as a C function, at `.address`."""
    return numba.cfunc(numba.void(*argument_types), cache=True, **_OPTIONS)(kernel)
