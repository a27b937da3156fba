"""The CPU's reading of a weight format: a word is a vector, with one row of the tile in each lane."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kernels_cpu.memory import widen_halves
from kernels_cpu.native import instruction
from kernels_cpu.simd import FLOATS, INT32, INT64, WORDS, filled, look_up_bytes
from kernels_cpu.sizes import LANES, Recipe


def slice_decoder(recipe: Recipe) -> Any:
    """`decode(block, index)`: that slice's 8 words of codes, and each of its groups' scale and offset, if any."""
    factors = types.UniTuple(FLOATS, recipe.groups * (1 + recipe.has_offset))
    result = types.Tuple([types.UniTuple(WORDS, 8), factors])

    @instruction(result, needs_context=True)
    def decode(context: Any, builder: Any, block: Any, index: Any) -> Any:
        # Where the index is a constant, the switch folds away and slices share their common steps.
        done, impossible = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(index, impossible)
        with builder.goto_block(impossible):
            builder.unreachable()
        builder.position_at_end(done)
        decoded = builder.phi(context.get_value_type(result))
        for case, (steps, results) in enumerate(recipe.codes):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(INT64(case), builder.block)
            values = _emit(builder, recipe, block, steps)
            parts = [cgutils.pack_array(builder, [values[at] for at in part]) for part in (results[:8], results[8:])]
            decoded.add_incoming(context.make_tuple(builder, result, parts), builder.block)
            builder.branch(done)
        builder.position_at_end(done)
        return decoded

    return decode


def column_decoder(recipe: Recipe) -> Any:
    """`decode(column)`, for a float format: its tiles are plain columns of 16, so the first value's steps serve all."""
    steps, results = recipe.values[0]

    @instruction(FLOATS)
    def decode(builder: Any, column: Any) -> Any:
        return _emit(builder, recipe, column, steps[: results[0] + 1])[-1]

    return decode


def _emit(builder: Any, recipe: Recipe, block: Any, steps: Any) -> list[Any]:
    def cell(index: int) -> Any:
        offset, width = recipe.cells[index]
        vector = ir.VectorType(ir.IntType(8 * width), LANES)
        address = builder.bitcast(builder.gep(block, [INT64(LANES * offset)]), vector.as_pointer())
        return builder.zext(builder.load(address, align=1), WORDS.llvm)

    def word(value: int) -> Any:
        return filled(WORDS.llvm, value)

    def byte(value: Any, index: int, shift_down: Any) -> Any:
        return builder.sitofp(shift_down(builder.shl(value, word(24 - 8 * index)), word(24)), FLOATS.llvm)

    operations: dict[str, Callable[..., Any]] = {
        "cell": cell,
        "word": word,
        "real": lambda value: filled(FLOATS.llvm, value),
        "and": builder.and_,
        "or": builder.or_,
        "xor": builder.xor,
        "add": builder.add,
        "multiply": builder.mul,
        "shift_left": lambda value, bits: builder.shl(value, word(bits)),
        "shift_right": lambda value, bits: builder.lshr(value, word(bits)),
        "lookup": lambda value, table: look_up_bytes(builder, value, table),
        "gather": lambda value, table: _gather(builder, value, table),
        "signed_byte": lambda value, index: byte(value, index, builder.ashr),
        "unsigned_byte": lambda value, index: byte(value, index, builder.lshr),
        "half": lambda value: widen_halves(builder, value),
        "float": lambda value: builder.bitcast(value, FLOATS.llvm),
        "real_multiply": builder.fmul,
        "real_subtract": builder.fsub,
    }
    values: list[Any] = []
    for operation, operands, immediate in steps:
        arguments = [values[index] for index in operands] + ([] if immediate is None else [immediate])
        values.append(operations[operation](*arguments))
    return values


def _gather(builder: Any, indexes: Any, table: tuple[int, ...]) -> Any:
    """Lane by lane: on most processors that have a gather instruction, it is no faster."""
    name = f"table_{hash(table) & 0xFFFFFFFFFFFF:x}"
    contents = ir.Constant(ir.ArrayType(INT32, len(table)), list(table))
    array = builder.module.globals.get(name) or cgutils.global_constant(builder, name, contents)
    gathered = ir.Constant(WORDS.llvm, ir.Undefined)
    for lane in map(INT32, range(LANES)):
        index = builder.zext(builder.extract_element(indexes, lane), INT64)
        gathered = builder.insert_element(gathered, builder.load(builder.gep(array, [INT64(0), index])), lane)
    return gathered
