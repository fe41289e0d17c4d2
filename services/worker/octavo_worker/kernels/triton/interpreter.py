"""Makes Triton's interpreter keep the rule and round as a GPU does, and spares it work that has no effect.

numpy has neither bfloat16 nor FP8. The interpreter holds their bits as integers, on which it would also calculate.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl

_DEPTH = 16  # the products that a tensor core adds at once
# Each type that numpy lacks: torch's type, and that of its bits.
_HELD_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_ARITHMETIC = {"create_fadd": np.add, "create_fsub": np.subtract, "create_fmul": np.multiply}
_CONVERSIONS = ("create_fp_to_fp", "create_fp_ext", "create_fp_trunc")


def _numbers(handle: Any) -> np.ndarray:
    if types := _HELD_AS_BITS.get(handle.dtype.scalar.name):
        return torch.tensor(handle.data).view(types[0]).float().numpy()
    return np.asarray(handle.data)


def _rounded(numbers: np.ndarray, dtype: tl.dtype) -> Any:
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    if types := _HELD_AS_BITS.get(dtype.name):
        return TensorHandle(torch.tensor(numbers).to(types[0]).view(types[1]).numpy(), dtype)
    return TensorHandle(numbers.astype(_get_np_dtype(dtype), copy=False), dtype)


def _elementwise(operation: np.ufunc) -> Callable[..., Any]:
    return lambda builder, left, right: _rounded(operation(_numbers(left), _numbers(right)), left.dtype.scalar)


def _convert(builder: Any, source: Any, target: tl.dtype, *_: Any) -> Any:
    return _rounded(_numbers(source), target.scalar)


def _fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _rounded(_numbers(x).astype(np.float64) * _numbers(y) + _numbers(z), z.dtype.scalar)


def _dot(builder: Any, left: Any, right: Any, sums: Any, *_: Any) -> Any:
    """The interpreter's own goes to BLAS, which rounds a row by where in the tile it lies."""
    a = _numbers(left).astype(np.float64)
    b = _numbers(right).astype(np.float64)
    total = sums.data
    for k in range(0, a.shape[1], _DEPTH):
        total = (total + a[:, k : k + _DEPTH] @ b[k : k + _DEPTH]).astype(np.float32)
    return type(sums)(total, sums.dtype)


def correct() -> None:
    from triton.runtime import interpreter

    builder_class = interpreter.InterpreterBuilder
    builder_class.create_dot = _dot
    builder_class.create_fma = _fma
    builder_class.get_bf16 = lambda builder, value: _rounded(np.array([value]), tl.bfloat16)
    for name in _CONVERSIONS:
        setattr(builder_class, name, _convert)
    for name, operation in _ARITHMETIC.items():
        setattr(builder_class, name, _elementwise(operation))

    patch_language = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function: Any) -> Any:
        """The interpreter would wrap all of `triton.language` anew for each call of a function: half of its time."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    # It would work out whether each sum of integers overflows, and then, outside of debugging, not look.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
