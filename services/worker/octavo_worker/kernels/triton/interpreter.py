"""Makes Triton's interpreter keep the rule and round as a GPU does, and spares it work that has no effect.

numpy has neither bfloat16 nor FP8. The interpreter holds their bits as integers, on which it would also calculate.
"""

from collections.abc import Callable, Hashable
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

    _spare_work(interpreter)
    _share_types(interpreter)
    _match_operands_once(interpreter.interpreter_semantic)


def _spare_work(interpreter: Any) -> None:
    patch_language = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function: Any) -> Any:
        """The interpreter would wrap all of `triton.language` anew for each call of a function: half of its time."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    def patch_builtin(owner: Any, name: str, builtin: Any, *_: Any) -> None:
        """With one wrapper, where the interpreter would have two."""
        function = getattr(builtin, "__wrapped__", builtin)
        semantic = interpreter.interpreter_semantic
        setattr(owner, name, lambda *given, _semantic=None, **named: function(*given, _semantic=semantic, **named))

    interpreter._patch_lang = patch_once
    interpreter._patch_attr = patch_builtin
    # It would work out whether each sum of integers overflows, and then, outside of debugging, not look.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _cached(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    """`functools.cache`, for arguments that are slow to hash or have no hash."""
    results: dict[Hashable, Any] = {}

    def call(*arguments: Any, **named: Any) -> Any:
        found = key(*arguments, **named)
        if found not in results:
            results[found] = function(*arguments, **named)
        return results[found]

    return call


def _fields_of_new(cls: type) -> Callable[..., dict[str, Any]]:
    initialize = vars(cls)["__init__"]

    def fields(*arguments: Any) -> dict[str, Any]:
        instance: Any = object.__new__(cls)
        initialize(instance, *arguments)
        return dict(vars(instance))

    return fields


def _share_types(interpreter: Any) -> None:
    """Each operation would build its result's type and shape anew. A type's name says all that there is to it."""
    block_fields = _cached(
        _fields_of_new(tl.block_type),
        key=lambda element, shape: (element.name, *[getattr(size, "value", size) for size in shape]),
    )
    tensor_fields = _cached(_fields_of_new(tl.tensor), key=lambda handle, dtype: dtype.name)
    tl.block_type.__init__ = lambda self, element, shape: self.__dict__.update(block_fields(element, shape))
    tl.tensor.__init__ = lambda self, handle, dtype: self.__dict__.update(tensor_fields(None, dtype), handle=handle)
    interpreter._get_np_dtype = _cached(interpreter._get_np_dtype, key=lambda dtype: dtype.name)


def _match_operands_once(semantic: Any) -> None:
    """Triton still promotes and checks each pair of types, but only the first time that it meets them."""
    match = semantic.binary_op_type_checking_impl
    broadcast = semantic.broadcast_impl_value
    constant = _cached(semantic.scalar_constant, key=lambda value, dtype: (value, dtype.name))

    def kind(operand: Any) -> Any:
        return operand.type.name if isinstance(operand, tl.tensor) else (type(operand), operand)

    matched_types = _cached(
        lambda *given, **named: [operand.type for operand in match(*given, **named)],
        key=lambda left, right, *flags, **named: (kind(left), kind(right), flags, *named.items()),
    )

    def converted(operand: Any, dtype: tl.dtype) -> tl.tensor:
        """Its numbers keep their shape, since numpy broadcasts them in the operation."""
        if not isinstance(operand, tl.tensor):
            operand = constant(operand, dtype.scalar)
        elif operand.dtype.name != dtype.scalar.name:
            operand = semantic.cast(operand, dtype.scalar)
        return operand if operand.type.name == dtype.name else tl.tensor(operand.handle, dtype)

    def match_again(left: Any, right: Any, *flags: bool, **named: bool) -> tuple[tl.tensor, tl.tensor]:
        left_type, right_type = matched_types(left, right, *flags, **named)
        return converted(left, left_type), converted(right, right_type)

    have_one_shape = _cached(
        lambda left, right: bool(left.shape == right.shape), key=lambda left, right: (left.type.name, right.type.name)
    )
    semantic.scalar_constant = constant
    semantic.binary_op_type_checking_impl = match_again
    semantic.broadcast_impl_value = lambda *pair: pair if have_one_shape(*pair) else broadcast(*pair)
