"""The CPU's reading of a weight format: a word is a vector, with one row of the tile in each lane.

Where one row is wanted by itself, a word is a plain integer instead.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernels_cpu.memory import widen_halves
from kernels_cpu.native import instruction
from kernels_cpu.simd import FLOATS, INT8, INT32, INT64, WORDS, filled, look_up_bytes, negate_bytes, repeated, shuffled
from kernels_cpu.sizes import LANES, SLICE, Recipe


def slice_decoder(recipe: Recipe) -> Any:
    """`decode(block, index)`: that slice's 8 words of codes, and each of its groups' scale and offset, if any."""
    factors = types.UniTuple(FLOATS, recipe.groups * (1 + recipe.has_offset))
    result = types.Tuple([types.UniTuple(WORDS, 8), factors])

    @instruction(result, needs_context=True)
    def decode(context: Any, builder: Any, block: Any, index: Any) -> Any:
        def emit_slice(steps: Any, results: Sequence[int]) -> Any:
            values = _emit(builder, steps, _cells_of_tile(builder, recipe, block), WORDS.llvm)
            parts = [cgutils.pack_array(builder, [values[at] for at in part]) for part in (results[:8], results[8:])]
            return context.make_tuple(builder, result, parts)

        return _switch(builder, index, recipe.codes, emit_slice)

    return decode


def row_decoder(recipe: Recipe, *, is_tiled: bool) -> Any:
    """`decode(block, lane, index)`: the 32 values of one slice of one row. Outside a tile, the lane is zero."""

    @instruction(types.UniTuple(FLOATS, 2))
    def decode(builder: Any, block: Any, lane: Any, index: Any) -> Any:
        def cell(number: int) -> Any:
            offset, width = recipe.cells[number]
            at = builder.add(INT64(offset * (LANES if is_tiled else 1)), builder.mul(lane, INT64(width)))
            return builder.zext(_load(builder, block, at, ir.IntType(8 * width)), INT32)

        def emit_slice(steps: Any, results: Sequence[int]) -> Any:
            values, words = _emit(builder, steps, cell, INT32), ir.Constant(ir.VectorType(INT32, 8), ir.Undefined)
            for at, result in enumerate(results[:8]):
                words = builder.insert_element(words, values[result], INT32(at))
            codes, factors = builder.bitcast(words, ir.VectorType(INT8, SLICE)), [values[at] for at in results[8:]]
            return cgutils.pack_array(builder, [_values(builder, recipe, codes, factors, half) for half in range(2)])

        return _switch(builder, index, recipe.codes, emit_slice)

    return decode


def column_decoder(recipe: Recipe) -> Any:
    """`decode(column)`, for a float format: its tiles are plain columns of 16, so the first value's steps serve all."""
    steps, results = recipe.values[0]

    @instruction(FLOATS)
    def decode(builder: Any, column: Any) -> Any:
        return _emit(builder, steps[: results[0] + 1], _cells_of_tile(builder, recipe, column), WORDS.llvm)[-1]

    return decode


def _values(builder: Any, recipe: Recipe, codes: Any, factors: Sequence[Any], half: int) -> Any:
    """One half of a slice, rounded exactly as the format's description says."""
    chosen = shuffled(builder, codes, codes, range(half * LANES, (half + 1) * LANES))
    words = (builder.sext if recipe.code_range[0] < 0 else builder.zext)(chosen, WORDS.llvm)
    group = half * (recipe.groups - 1) * (1 + recipe.has_offset)
    centered = builder.sitofp(builder.sub(words, filled(WORDS.llvm, recipe.zero)), FLOATS.llvm)
    scaled = builder.fmul(centered, repeated(builder, factors[group]))
    has_minimum = recipe.has_offset and not recipe.zero
    return builder.fadd(scaled, repeated(builder, factors[group + 1])) if has_minimum else scaled


def _switch(builder: Any, index: Any, routines: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """What `emit` gives for routine `index`. With a constant index this folds away, and slices share their steps."""
    done, impossible = builder.append_basic_block(), builder.append_basic_block()
    switch, arrivals = builder.switch(index, impossible), []
    with builder.goto_block(impossible):
        builder.unreachable()
    for case, routine in enumerate(routines):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INT64(case), builder.block)
        arrivals.append((emit(*routine), builder.block))
        builder.branch(done)
    builder.position_at_end(done)
    joined = builder.phi(arrivals[0][0].type)
    for arrival in arrivals:
        joined.add_incoming(*arrival)
    return joined


def _cells_of_tile(builder: Any, recipe: Recipe, block: Any) -> Callable[[int], Any]:
    def cell(number: int) -> Any:
        offset, width = recipe.cells[number]
        vector = ir.VectorType(ir.IntType(8 * width), LANES)
        return builder.zext(_load(builder, block, INT64(LANES * offset), vector), WORDS.llvm)

    return cell


def _load(builder: Any, block: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(block, [offset]), kind.as_pointer()), align=1)


def _emit(builder: Any, steps: Any, cell: Callable[[int], Any], word_type: Any) -> list[Any]:
    is_vector = word_type == WORDS.llvm
    real_type = FLOATS.llvm if is_vector else FLOATS.llvm.element

    def constant(kind: Any, value: float) -> Any:
        return filled(kind, value) if is_vector else kind(value)

    def word(value: int) -> Any:
        return constant(word_type, value)

    def byte(value: Any, index: int, shift_down: Any) -> Any:
        return builder.sitofp(shift_down(builder.shl(value, word(24 - 8 * index)), word(24)), real_type)

    def on_vector(emit: Callable[..., Any]) -> Callable[..., Any]:
        def apply(value: Any, *immediate: Any) -> Any:
            result = emit(builder, repeated(builder, value), *immediate)
            return result if is_vector else builder.extract_element(result, INT32(0))

        return apply

    gather = cache(partial(_gather, builder))  # the words of an entry share their loads
    operations: dict[str, Callable[..., Any]] = {
        "cell": cell,
        "word": word,
        "real": lambda value: constant(real_type, value),
        "and": builder.and_,
        "or": builder.or_,
        "xor": builder.xor,
        "add": builder.add,
        "multiply": builder.mul,
        "shift_left": lambda value, bits: builder.shl(value, word(bits)),
        "shift_right": lambda value, bits: builder.lshr(value, word(bits)),
        "lookup": on_vector(look_up_bytes),
        "negate": lambda value, signs, start: on_vector(negate_bytes)(value, repeated(builder, signs), start),
        "gather": lambda value, table_and_part: gather(value, table_and_part[0])[table_and_part[1]],
        "signed_byte": lambda value, index: byte(value, index, builder.ashr),
        "unsigned_byte": lambda value, index: byte(value, index, builder.lshr),
        "half": on_vector(widen_halves),
        "float": lambda value: builder.bitcast(value, real_type),
        "real_multiply": builder.fmul,
        "real_subtract": builder.fsub,
    }
    values: list[Any] = []
    for operation, operands, immediate in steps:
        arguments = [values[index] for index in operands] + ([] if immediate is None else [immediate])
        values.append(operations[operation](*arguments))
    return values


def _gather(builder: Any, indexes: Any, table: tuple[tuple[int, ...], ...]) -> list[Any]:
    """Every word of the entries, with one load for each lane. On a Zen 2 the gather instruction is no faster."""
    parts, name = len(table[0]), f"table_{hash(table) & 0xFFFFFFFFFFFF:x}"
    entry = ir.IntType(32 * parts)
    if (array := builder.module.globals.get(name)) is None:
        numbers = [sum(word << 32 * part for part, word in enumerate(words)) for words in table]
        array = cgutils.global_constant(builder, name, ir.Constant(ir.ArrayType(entry, len(table)), numbers))

    def load(index: Any) -> Any:
        return builder.load(builder.gep(array, [INT64(0), builder.zext(index, INT64)]))

    if indexes.type == INT32:
        return [builder.trunc(builder.lshr(load(indexes), entry(32 * part)), INT32) for part in range(parts)]
    # Through memory, an index costs one load. Out of a register it costs two shuffles, and LLVM then spills it anyway.
    spare = builder.bitcast(cgutils.alloca_once_value(builder, indexes), INT32.as_pointer())
    builder.asm(ir.FunctionType(ir.VoidType(), [spare.type]), "", "r,~{memory}", [spare], side_effect=True)
    entries = ir.Constant(ir.VectorType(entry, LANES), ir.Undefined)
    for lane in map(INT32, range(LANES)):
        entries = builder.insert_element(entries, load(builder.load(builder.gep(spare, [lane]))), lane)
    words = builder.bitcast(entries, ir.VectorType(INT32, parts * LANES))
    return [shuffled(builder, words, words, range(part, parts * LANES, parts)) for part in range(parts)]
