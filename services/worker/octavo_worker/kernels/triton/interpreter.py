"""Makes Triton's interpreter keep the rule and round as a GPU does, and spares it work that has no effect."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl

_DEPTH = 16  # the products that a tensor core adds at once
_FP8 = torch.float8_e4m3fn


def _as_numbers(handle: Any) -> np.ndarray:
    data = handle.data
    if handle.dtype.scalar == tl.float8e4nv:
        data = torch.tensor(data).view(_FP8).float().numpy()
    return np.asarray(data, np.float64)


def _dot(builder: Any, left: Any, right: Any, sums: Any, *_: Any) -> Any:
    """The interpreter's own goes to BLAS, which rounds a row by where in the tile it lies."""
    a = _as_numbers(left)
    b = _as_numbers(right)
    total = sums.data
    for k in range(0, a.shape[1], _DEPTH):
        total = (total + a[:, k : k + _DEPTH] @ b[k : k + _DEPTH]).astype(np.float32)
    return type(sums)(total, sums.dtype)


def correct() -> None:
    from triton.runtime import interpreter

    convert = interpreter.InterpreterBuilder.create_fp_to_fp
    patch_language = interpreter._patch_lang
    patched_modules = set()

    def convert_to_fp8(builder: Any, source: Any, target: Any, rounding: Any) -> Any:
        """The interpreter's own loses the carry when a value rounds up to a power of two."""
        if target.scalar != tl.float8e4nv:
            return convert(builder, source, target, rounding)
        return type(source)(torch.tensor(source.data).to(_FP8).view(torch.uint8).numpy(), target.scalar)

    def patch_once(function: Any) -> Any:
        """The interpreter would wrap all of `triton.language` anew for each call of a function: half of its time."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.create_fp_to_fp = convert_to_fp8
    interpreter._patch_lang = patch_once
    # It would work out whether each sum of integers overflows, and then, outside of debugging, not look.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
