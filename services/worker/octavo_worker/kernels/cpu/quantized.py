"""Linear layers and embeddings on quantized weights. Words and scales lie in panels of 16 outputs, as dense weights do.

A group adds scale * (sum of x * code - zero * sum of x) to an output. For float codes that sum is one chain in column
order, and for integer codes it is exact (`integers.py`). So the shape of a tile changes only the speed, never the bits.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from octavo_worker.kernels.cpu import integers
from octavo_worker.kernels.cpu.integers import INPUT_SCALE, MINUS_SUM, TERMS_PER_GROUP
from octavo_worker.kernels.cpu.jit import Pointer, intrinsic, specialized
from octavo_worker.kernels.cpu.matmul import element
from octavo_worker.kernels.cpu.simd import (
    FLOATS,
    I32,
    I64,
    LANES,
    WORDS,
    at,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    lane,
    load,
    load_within,
    splat,
    store,
    store_within,
    total,
    vector,
    vectors_for,
)
from octavo_worker.kernels.cpu.terms import WIDENED_STRIDE, find_terms
from octavo_worker.kernels.cpu.tiles import TILE_ROWS, widest
from octavo_worker.kernels.interface import MAX_GROUP_SIZE, Code

PANELS_PER_TASK = max(widest(TILE_ROWS), 2)
_CONVERTED_FLOATS = 2 * MAX_GROUP_SIZE * LANES  # a block of two panels' codes
SCRATCH_FLOATS = _CONVERTED_FLOATS + 2 * WIDENED_STRIDE
_UINT4 = int(Code.UINT4)
_UINT8 = int(Code.UINT8)
_FLOAT4 = int(Code.FLOAT4)
# Each float's bits of mantissa, and its exponent's bias.
_FLOATS = {Code.FLOAT8: (3, 7), Code.FLOAT4: (1, 1)}
_MANY_ROWS = 4 * TILE_ROWS  # from here it pays to convert a block of codes once, into the first-level cache


def _factors_per_word(code: Code) -> int:
    """The multiply-adds that a word of codes takes. An integer one takes a pair of codes."""
    return 32 // code.bits // (1 if code in _FLOATS else 2)


def prepared_width(code: Code, columns: int, group_size: int) -> int:
    """With room for a last store of a whole vector."""
    return columns // group_size * TERMS_PER_GROUP + columns * code.bits // 32 * _factors_per_word(code) + LANES


def prepare_for(code: Code) -> Callable[..., None]:
    """The kernel that makes of each row of x what a tile reads: each group's terms, and then the factors."""
    return prepare if code in _FLOATS else integers.prepare_for(code)


def prepare(
    first: int,
    last: int,
    part: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    columns: int,
    group_size: int,
) -> None:
    groups = columns // group_size
    for row in range(first, last):
        source = at(x, row * x_stride)
        terms = at(out, row * out_stride)
        factors = at(terms, groups * TERMS_PER_GROUP)
        for group in range(groups):
            sums = splat(0)
            end = (group + 1) * group_size
            for column in range(group * group_size, end, LANES):
                value = load_within(source, column, end)
                store_within(factors, column, end, value)
                sums = sums + value
            terms[group * TERMS_PER_GROUP + MINUS_SUM] = -total(sums)


def _offset(builder: Any, pointer: Any, *products: tuple[Any, Any]) -> Any:
    for factors in products:
        pointer = builder.gep(pointer, [builder.mul(*(I64(n) if isinstance(n, int) else n for n in factors))])
    return pointer


def _emit_words(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, WORDS.as_pointer()), align=4)


def _emit_value(builder: Any, code: Code, words: Any, shift: Any) -> Any:
    """The code at bit `shift` of each word, as a float."""
    field = builder.and_(builder.lshr(words, shift), WORDS(2**code.bits - 1))
    if code not in _FLOATS:
        return builder.sitofp(field, FLOATS)
    mantissa_bits, bias = _FLOATS[code]
    sign_bit = 1 << code.bits - 1
    # Read every code as a normal number, and then correct the subnormal ones: a float32 subnormal would be slow.
    magnitude = builder.shl(builder.and_(field, WORDS(sign_bit - 1)), WORDS(23 - mantissa_bits))
    normal = builder.bitcast(builder.add(magnitude, WORDS(127 - bias << 23)), FLOATS)
    subnormal = emit_fma(builder, normal, FLOATS(2.0), FLOATS(-(2.0 ** (1 - bias))))
    value = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    sign = builder.shl(builder.and_(field, WORDS(sign_bit)), WORDS(32 - code.bits))
    return builder.bitcast(builder.or_(builder.bitcast(value, WORDS), sign), FLOATS)


def _emit_operand(builder: Any, code: Code, words: Any, slot: int) -> Any:
    """What multiplies the words' factor number `slot`."""
    if code in _FLOATS:
        return builder.bitcast(_emit_value(builder, code, words, WORDS(slot * code.bits)), WORDS)
    return integers.emit_code_pairs(builder, code, words, slot)


def _emit_add_floats(builder: Any, cell: Any, factors: Any, values: Any) -> None:
    factor = emit_splat(builder, builder.load(factors))
    builder.store(emit_fma(builder, factor, builder.bitcast(values, FLOATS), builder.load(cell)), cell)


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, I32.as_pointer()), *map(I32, (0, 2, 1))
    )


def _emit_tile(builder: Any, code: Code, height: int, width: int, kinds: Any, args: Any) -> None:
    out, out_stride, x, x_terms, x_stride, words, word_stride, scales, scale_stride, groups, group_words = args
    per_word = _factors_per_word(code)
    is_converted = kinds[5].dtype == types.float32
    dtype = kinds[7].dtype
    is_float = code in _FLOATS
    sum_type = FLOATS if is_float else WORDS
    add_product = _emit_add_floats if is_float else integers.emit_add_pairs
    sums = {(row, panel): cgutils.alloca_once(builder, sum_type) for row in range(height) for panel in range(width)}

    def read_word(index: Any, panel: int) -> Callable[[int], Any]:
        source = _offset(builder, words, (panel, word_stride), (index, LANES * (per_word if is_converted else 1)))
        if is_converted:
            return lambda slot: _emit_words(builder, _offset(builder, source, (slot, LANES)))
        _emit_prefetch(builder, _offset(builder, source, (width, word_stride)))
        return partial(_emit_operand, builder, code, _emit_words(builder, source))

    def add_word(index: Any) -> None:
        readers = [read_word(index, panel) for panel in range(width)]
        for slot in range(per_word):
            values = [read(slot) for read in readers]
            for row in range(height):
                factors = _offset(builder, x, (row, x_stride), (index, per_word), (slot, 1))
                for panel, value in enumerate(values):
                    add_product(builder, sums[row, panel], factors, value)

    def input_term(row: int, group: Any, term: int) -> Any:
        source = _offset(builder, x_terms, (row, x_stride), (group, TERMS_PER_GROUP), (term, 1))
        return emit_splat(builder, builder.load(source))

    def add_group(index: Any, panel: int) -> None:
        terms = _offset(builder, scales, (panel, scale_stride), (index, 2 * LANES))
        _emit_prefetch(builder, _offset(builder, terms, (width, scale_stride)))
        scale, zero = (emit_load(builder, _offset(builder, terms, (term, LANES)), dtype) for term in range(2))
        for row in range(height):
            products = builder.load(sums[row, panel])
            minus_sum = input_term(row, index, MINUS_SUM)
            centred = emit_fma(builder, zero, minus_sum, products if is_float else builder.sitofp(products, FLOATS))
            if not is_float:
                centred = builder.fmul(centred, input_term(row, index, INPUT_SCALE))
            target = _offset(builder, out, (row, out_stride), (panel, LANES))
            emit_store(builder, target, emit_fma(builder, centred, scale, emit_load(builder, target)))

    with cgutils.for_range(builder, groups) as group:
        for cell in sums.values():
            builder.store(sum_type(None), cell)
        with cgutils.for_range(builder, group_words) as word:
            add_word(builder.add(builder.mul(group.index, group_words), word.index))
        for panel in range(width):
            add_group(group.index, panel)


@intrinsic
def _tile(_: Any, code: Any, height: Any, width: Any, operands: Any) -> Any:
    """out += x times `width` panels, of words or of what `_convert` made. It fetches the next words meanwhile."""
    if not isinstance(code, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        shortest = TILE_ROWS - 1 if operands[5].dtype == types.float32 else 1  # so many rows divide evenly
        values = cgutils.unpack_tuple(builder, args[3])
        end = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[1], I64(8)), args[2]), end)
        for rows in range(shortest, TILE_ROWS + 1):
            for panels in range(1, min(widest(rows), 2) + 1):
                block = builder.append_basic_block()
                switch.add_case(rows * 8 + panels, block)
                builder.position_at_end(block)
                _emit_tile(builder, Code(code.literal_value), rows, panels, operands, values)
                builder.branch(end)
        builder.position_at_end(end)

    return types.void(code, types.int64, types.int64, operands), emit


@intrinsic
def _values(_: Any, code: Any, words: Any, slot: Any) -> Any:
    """The codes in `slot` of 16 words."""
    if not isinstance(code, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind = Code(code.literal_value)
        shift = emit_splat(builder, builder.trunc(builder.mul(args[2], I64(kind.bits)), I32))
        return _emit_value(builder, kind, _emit_words(builder, args[1]), shift)

    return vector(code, words, types.int64), emit


@intrinsic
def _convert(_: Any, code: Any, out: Any, words: Any, upcoming: Any) -> Any:
    """All the codes of 16 words, as a tile reads them, to consecutive vectors of `out`. It fetches `upcoming`."""
    if not isinstance(code, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = Code(code.literal_value)
        loaded = _emit_words(builder, args[2])
        _emit_prefetch(builder, args[3])
        for slot in range(_factors_per_word(kind)):
            emit_store(builder, _offset(builder, args[1], (slot, LANES)), _emit_operand(builder, kind, loaded, slot))

    return types.void(code, out, words, upcoming), emit


@specialized
def multiply_codes(
    code: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    words: Pointer,
    scales: Pointer,
    part: int,
    outputs: int,
    columns: int,
    group_size: int,
    bias: Pointer,
    has_bias: bool,
    scratch: Pointer,
) -> None:
    """One part of a product's outputs. `x` is what `prepare_for(code)` made."""
    per_word = 8 if code in (_UINT4, _FLOAT4) else 4
    factors_per_word = per_word // 2 if code in (_UINT4, _UINT8) else per_word
    first_panel = part * PANELS_PER_TASK
    panels = min(PANELS_PER_TASK, vectors_for(outputs) - first_panel)
    groups = columns // group_size
    group_words = group_size // per_word
    word_stride = columns // per_word * LANES
    for panel in range(first_panel, first_panel + panels):
        start = load(bias, panel * LANES) if has_bias else splat(0)
        for row in range(rows):
            store(out, row * out_stride + panel * LANES, start)

    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    step = min(widest((rows + passes - 1) // passes), 2)
    converts = rows >= _MANY_ROWS
    block = MAX_GROUP_SIZE // group_size if converts or code == _FLOAT4 else groups
    for panel in range(first_panel, first_panel + panels, step):
        width = min(step, first_panel + panels - panel)
        for group in range(0, groups, block):
            count = min(block, groups - group)
            source = at(words, panel * word_stride + group * group_words * LANES)
            spare = at(scratch, _CONVERTED_FLOATS)
            terms = (*find_terms(scales, groups, panel, width, group, count, spare), count, group_words)
            for side in range(width if converts else 0):
                for word in range(count * group_words):
                    packed = at(source, side * word_stride + word * LANES)
                    target = at(scratch, (side * MAX_GROUP_SIZE + word * factors_per_word) * LANES)
                    _convert(code, target, packed, at(packed, width * word_stride))
            for turn in range(passes):
                row = rows * turn // passes
                height = rows * (turn + 1) // passes - row
                factors = at(x, row * x_stride + groups * TERMS_PER_GROUP + group * group_words * factors_per_word)
                input_terms = at(x, row * x_stride + group * TERMS_PER_GROUP)
                ends = (at(out, row * out_stride + panel * LANES), out_stride, factors, input_terms, x_stride)
                if converts:
                    _tile(code, height, width, (*ends, scratch, MAX_GROUP_SIZE * LANES, *terms))
                else:
                    _tile(code, height, width, (*ends, source, word_stride, *terms))


@cache
def linear_for(kind: Code) -> Callable[..., None]:
    code = int(kind)

    def linear(
        first: int,
        last: int,
        part: int,
        scratch: Pointer,
        out: Pointer,
        out_stride: int,
        x: Pointer,
        x_stride: int,
        words: Pointer,
        outputs: int,
        scales: Pointer,
        columns: int,
        group_size: int,
        bias: Pointer,
        has_bias: int,
    ) -> None:
        multiply_codes(
            code=code,
            out=at(out, first * out_stride),
            out_stride=out_stride,
            x=at(x, first * x_stride),
            x_stride=x_stride,
            rows=last - first,
            words=words,
            scales=scales,
            part=part,
            outputs=outputs,
            columns=columns,
            group_size=group_size,
            bias=bias,
            has_bias=has_bias != 0,
            scratch=scratch,
        )

    return linear


@cache
def embed_for(kind: Code) -> Callable[..., None]:
    code = int(kind)
    per_word = 32 // kind.bits

    def embed(
        first: int,
        last: int,
        part: int,
        scratch: Pointer,
        out: Pointer,
        out_stride: int,
        width: int,
        rows: Pointer,
        positions: Pointer,
        history: Pointer,
        history_stride: int,
        words: Pointer,
        first_token: int,
        num_tokens: int,
        position_panels: Pointer,
        has_position_panels: int,
        scales: Pointer,
        columns: int,
        group_size: int,
    ) -> None:
        for index in range(first, last):
            position = positions[index]
            token = history[rows[index] * history_stride + position] - first_token
            own_words = at(words, token // LANES * (columns // per_word) * LANES)
            for column in range(width):
                value = 0.0
                if 0 <= token < num_tokens:
                    values = _values(code, at(own_words, column // per_word * LANES), column % per_word)
                    group = column // group_size
                    terms, _ = find_terms(scales, columns // group_size, token // LANES, 1, group, 1, scratch)
                    value = lane((values - load(terms, LANES)) * load(terms, 0), token % LANES)
                if has_position_panels:
                    value += element(position_panels, width, position, column)
                out[index * out_stride + column] = value

    return embed
