"""The methods that multiply a matrix, by the size of the step: the fastest on an H100 first."""

from enum import Enum
from typing import NamedTuple

from octavo_worker.kernels.interface import Matrix
from octavo_worker.kernels.triton.activation import Epilogue
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.graphs import MOST_UNPADDED_ROWS, SMALL_STEP_ROWS
from octavo_worker.kernels.triton.products.operands import Fp8Matrix, num_columns

MOST_ROWS = 128  # of any tile
_FEW_OUTPUTS = 1024  # cuBLASLt is up to 20 times slower below this, when it may not split the sum
_NARROW = 4224  # outputs: 32 for each multiprocessor of an H100
_MEDIUM = 2 * _NARROW
_PERSISTENT_ROWS = 2048  # above this, the gated epilogue beats cuBLASLt and a kernel for the activation


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    is_swapped: bool = False  # the weights are the left operand, so that there may be fewer than 64 rows
    uses_tma: bool = False
    is_persistent: bool = False


class Library(Enum):
    CUBLAS = "cuBLASLt"


Method = Tile | Library

_DENSE = Tile(64, 32, 128, warps=4, stages=4)
_TALL = Tile(128, 128, 64, warps=8, stages=3)
_CODED = Tile(64, 64, 128, warps=4, stages=4)
_FP8 = Tile(64, 64, 128, warps=4, stages=4)
# float32 has no tensor cores, and its tiles are twice the size.
_DENSE_FLOAT32 = Tile(64, 32, 64, warps=4, stages=4)
_TALL_FLOAT32 = Tile(128, 128, 32, warps=8, stages=3)
_CODED_FLOAT32 = Tile(32, 64, 128, warps=4, stages=2)


def reference(matrix: Matrix, itemsize: int) -> Tile:
    """It fits any chip and serves any size. Its bits are the right ones, which every other method must give."""
    if itemsize == 4:
        return _CODED_FLOAT32 if matrix.coding else _DENSE_FLOAT32
    return _FP8 if isinstance(matrix, Fp8Matrix) else _CODED if matrix.coding else _DENSE


def for_linear(rows: int, matrix: Matrix, epilogue: Epilogue, itemsize: int, chip: Chip) -> list[Method]:
    if itemsize == 4:
        return [*_in_float32(rows, matrix)]
    if isinstance(matrix, Fp8Matrix):
        methods = _fp8(rows, matrix.outputs, chip)
    elif matrix.coding:
        methods = _coded(rows, matrix.outputs)
    else:
        methods = _dense(rows, matrix.outputs)
        if epilogue.is_gated and matrix.bias is None and rows > _PERSISTENT_ROWS and matrix.outputs % 16 == 0:
            stages = 3 if chip.has_tensor_memory else 4  # there the sums come back through shared memory
            methods.insert(0, Tile(128, 256, 64, warps=8, stages=stages, uses_tma=True, is_persistent=True))
    return [_fitted(method, matrix, epilogue, chip) for method in methods if _can_run(method, matrix, chip)]


def for_experts(slots_per_expert: float, stack: Matrix, itemsize: int, chip: Chip) -> list[Tile]:
    """A decode step leaves most of a tile's rows empty, so it is best served by the shortest."""
    if itemsize == 4:
        return _in_float32(slots_per_expert, stack)
    if isinstance(stack, Fp8Matrix):
        by_slots = {16: Tile(16, 64, 128, warps=4, stages=5, is_swapped=True), 96: _FP8}
        would_spill = chip.has_tensor_memory and stack.block_scales is None  # with a scale for each output
        largest = _FP8 if would_spill else Tile(128, 128, 128, warps=8, stages=4)
    elif stack.coding:
        by_slots = {
            4: Tile(8, 32, 256, warps=2, stages=5),
            16: Tile(16, 32, 256, warps=2, stages=4),
            96: _CODED,
        }
        largest = Tile(128, 128, 128, warps=8, stages=3)
    else:
        by_slots = {
            8: Tile(16, 64, 128, warps=4, stages=3),
            24: Tile(32, 128, 128, warps=4, stages=3),
            96: Tile(64, 128, 64, warps=4, stages=3),
        }
        largest = Tile(128, 256, 64, warps=8, stages=4)
    best = next((tile for most, tile in by_slots.items() if slots_per_expert <= most), largest)
    return [_within_memory(best, stack, chip)]


def for_heads(rows: int, stack: Matrix, itemsize: int) -> list[Tile]:
    if itemsize == 4:
        return _in_float32(rows, stack)
    return [_DENSE if rows <= 128 else _TALL]


def _in_float32(rows: float, matrix: Matrix) -> list[Tile]:
    if matrix.coding:
        return [_CODED_FLOAT32]
    return [_DENSE_FLOAT32 if rows <= 128 else _TALL_FLOAT32]


def _dense(rows: int, outputs: int) -> list[Method]:
    if outputs < _FEW_OUTPUTS:
        return [Tile(16, 64, 256, warps=4, stages=3, is_swapped=True) if rows <= 16 else _DENSE]
    is_narrow = outputs <= _NARROW
    if rows <= 8:
        return [Tile(8, 32, 256, warps=2, stages=4, is_swapped=True, uses_tma=True)]
    if rows <= 16:
        return [Tile(16, 64, 256 if is_narrow else 128, warps=4, stages=5, is_swapped=True, uses_tma=True)]
    if rows <= 32 or (rows <= MOST_UNPADDED_ROWS and is_narrow):
        return [Tile(32, 64, 128, warps=4, stages=8 if is_narrow else 4, is_swapped=True)]
    if rows <= MOST_UNPADDED_ROWS:
        return [Tile(64, 64, 128, warps=4, stages=6) if outputs <= _MEDIUM else Tile(64, 128, 128, warps=4, stages=4)]
    return [Library.CUBLAS, Tile(64, 128, 128, warps=4, stages=4, uses_tma=True) if rows <= 256 else _TALL]


def _coded(rows: int, outputs: int) -> list[Method]:
    tall = Tile(128, 128, 128, warps=8, stages=3)
    wide = Tile(64, 128, 128, warps=8, stages=4)
    if rows > SMALL_STEP_ROWS:  # then expanding the matrix costs little beside the product
        return [Library.CUBLAS, tall] if outputs >= _FEW_OUTPUTS else [wide]
    if rows <= 8:
        return [Tile(8, 16, 256, warps=1, stages=5)]
    if rows <= 16 or (rows <= 64 and outputs <= _NARROW):
        return [Tile(16, 32, 256, warps=2, stages=4)]
    if rows <= 32 or (rows <= 128 and outputs <= _MEDIUM):
        return [Tile(32, 64, 256, warps=4, stages=4)]
    return [wide if rows <= 64 or outputs <= _MEDIUM else tall]


def _fp8(rows: int, outputs: int, chip: Chip) -> list[Method]:
    wide = Tile(64, 64 if chip.has_tensor_memory else 128, 128, warps=4, stages=4, uses_tma=True)  # or it would spill
    if rows <= 16:
        return [Tile(16, 64, 128, warps=4, stages=9, is_swapped=True)]
    if rows <= MOST_UNPADDED_ROWS:
        return [Tile(64, 64, 128, warps=4, stages=8, uses_tma=True) if outputs <= _MEDIUM else wide]
    return [Library.CUBLAS, wide] if chip.is_hopper else [wide]  # only there does cuBLASLt scale by blocks of 128


def _has_tma(matrix: Matrix, chip: Chip) -> bool:
    """It needs rows of whole 16 bytes, which FP8's padding always gives."""
    return chip.has_async_mma and (isinstance(matrix, Fp8Matrix) or num_columns(matrix) % 8 == 0)


def _can_run(method: Method, matrix: Matrix, chip: Chip) -> bool:
    if isinstance(method, Library):
        return not chip.is_interpreted
    return not method.is_persistent or _has_tma(matrix, chip)


def _fitted(method: Method, matrix: Matrix, epilogue: Epilogue, chip: Chip) -> Method:
    if isinstance(method, Library):
        return method
    # Gated weights from TMA pass through registers. As the left operand of a wgmma, ptxas then overwrites them
    # while it runs (triton-lang/triton#9433).
    has_hazard = epilogue.is_gated and method.is_swapped and method.warps >= 4
    uses_tma = method.uses_tma and _has_tma(matrix, chip) and not has_hazard
    return _within_memory(method, matrix, chip)._replace(uses_tma=uses_tma)


def _within_memory(tile: Tile, matrix: Matrix, chip: Chip) -> Tile:
    """Each stage holds a step's inputs and weights in shared memory. Without asynchronous MMA, one is in registers."""
    input_bits = 8 if isinstance(matrix, Fp8Matrix) else 16
    weight_bits = matrix.coding.code.bits + 1 if matrix.coding else 16  # with its scale
    stage_bytes = (tile.rows * input_bits + tile.columns * weight_bits) * tile.depth // 8
    most_stages = chip.shared_memory // stage_bytes + (not chip.has_async_mma)
    overflows = chip.has_tensor_memory and matrix.coding and not isinstance(matrix, Fp8Matrix)  # with expanded planes
    if tile.rows == MOST_ROWS and (overflows or most_stages < 3):  # fewer stages fetch nothing ahead
        return _within_memory(tile._replace(rows=tile.rows // 2), matrix, chip)
    return tile._replace(stages=min(tile.stages, most_stages))
