"""The SIMD vocabulary: vectors of 16 lanes, and one function for each instruction.

It is plain LLVM vector code, in which a vector becomes one AVX-512 register, two of AVX2, or four of NEON.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from kernels_cpu.native import call, instruction
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target

Floats: TypeAlias = Any
"""16 float32. They have `+ - * /`, with one another or with a scalar on the right."""
Words: TypeAlias = Any
"""16 int32, or four one-byte codes in each lane. They have `+`."""

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class VectorType(types.Type):
    """The numba type of an LLVM vector."""

    def __init__(self, name: str, element: Any, count: int) -> None:
        self.llvm = ir.VectorType(element, count)
        super().__init__(name)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS = VectorType("Floats", ir.FloatType(), LANES)
WORDS = VectorType("Words", INT32, LANES)


def filled(vector: Any, value: float) -> Any:
    """Return a constant of an LLVM vector type."""
    return ir.Constant(vector, [value] * vector.count)


def shuffled(builder: Any, first: Any, second: Any, indexes: Any) -> Any:
    """Return the lanes that constant `indexes` pick from two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indexes)), list(indexes)))


def repeated(builder: Any, scalar: Any) -> Any:
    """Return a scalar in every lane. A vector stays as it is."""
    if isinstance(scalar.type, ir.VectorType):
        return scalar
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffled(builder, builder.insert_element(empty, scalar, INT32(0)), empty, [0] * LANES)


def by_registers(builder: Any, emit: Callable[..., Any], *operands: Any, bits: int = 0) -> Any:
    """Apply something that takes one register to each register's worth of its operands, and join the results."""
    count, parts = 32 * LANES // (bits or current_target().register_bits), []
    for part in range(count):
        lanes = [range(x.type.count * part // count, x.type.count * (part + 1) // count) for x in operands]
        parts.append(emit(*(shuffled(builder, x, x, chosen) for x, chosen in zip(operands, lanes, strict=True))))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffled(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
    return parts[0]


def pinned(builder: Any, vector: Any) -> Any:
    """Return the same value, which must be in registers here and now. It costs no instruction.

    Integer sums may be reordered, and LLVM then computes all the products of a block before it adds any, and spills.
    A pin also keeps loads and prefetches in their places.
    """
    target = current_target()
    if target.instructions == "portable":
        return vector
    constraints = "=w,0" if target.is_arm else "=v,0" if target.register_bits == 512 else "=x,0"

    def pin(part: Any) -> Any:
        return builder.asm(ir.FunctionType(part.type, [part.type]), "", constraints, [part], side_effect=True)

    return by_registers(builder, pin, vector)


pin = instruction(FLOATS)(pinned)


def _define_operator(symbol: Any, in_place: Any, on_floats: str, on_integers: str | None = None) -> None:
    def result_type(left: Any, right: Any) -> Any:
        fits = left == right or (left == FLOATS and isinstance(right, types.Number))
        return left if isinstance(left, VectorType) and fits and (left == FLOATS or on_integers) else None

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        left, right = operands
        if isinstance(signature.args[1], types.Number):
            right = repeated(builder, context.cast(builder, right, signature.args[1], types.float32))
        if signature.return_type == FLOATS:
            return getattr(builder, on_floats)(left, right, flags=["contract"])  # a product and a sum may become FMA
        return getattr(builder, str(on_integers))(left, right)

    for function in (symbol, in_place):
        type_callable(function)(lambda context: result_type)
        for right_type in (VectorType, types.Number):
            lower_builtin(function, VectorType, right_type)(emit)


_define_operator(operator.add, operator.iadd, "fadd", "add")
_define_operator(operator.sub, operator.isub, "fsub")
_define_operator(operator.mul, operator.imul, "fmul")
_define_operator(operator.truediv, operator.itruediv, "fdiv")


@instruction(lambda scalar: FLOATS if scalar == types.float32 else WORDS)
def splat(builder: Any, scalar: Any) -> Any:
    """Return a scalar in every lane: `Floats` for a float, and `Words` for an integer."""
    return repeated(builder, builder.trunc(scalar, INT32) if scalar.type == INT64 else scalar)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (count := vector.type.count) > 1:
        low, high = (shuffled(builder, vector, vector, range(at, at + count // 2)) for at in (0, count // 2))
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


maximum = instruction(FLOATS)(_larger)


@instruction(FLOATS)
def multiply_add(builder: Any, x: Any, factor: Any, addend: Any) -> Any:
    """Return `x * factor + addend`.

    Where the addend is a product too, the operators let LLVM choose which one to fuse.
    """
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.llvm, x, repeated(builder, factor), addend)


@instruction(types.float32)
def sum_lanes(builder: Any, x: Any) -> Any:
    return _reduce(builder, x, builder.fadd)


@instruction(types.float32)
def max_lanes(builder: Any, x: Any) -> Any:
    return _reduce(builder, x, lambda low, high: _larger(builder, low, high))


@instruction(types.float32)
def largest_magnitude(builder: Any, first: Any, second: Any) -> Any:
    """Return the largest magnitude in two vectors. They are compared as integers, so that a NaN wins."""

    def larger(low: Any, high: Any) -> Any:
        return builder.select(builder.icmp_signed(">", low, high), low, high)

    low, high = (builder.and_(builder.bitcast(x, WORDS.llvm), filled(WORDS.llvm, 0x7FFFFFFF)) for x in (first, second))
    return builder.bitcast(_reduce(builder, larger(low, high), larger), ir.FloatType())


@instruction(FLOATS)
def where_less(builder: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """Return `chosen if left < right else otherwise`, lane by lane. Any operand may be a scalar."""
    left, right = (repeated(builder, builder.trunc(x, INT32) if x.type == INT64 else x) for x in (left, right))
    compare = builder.icmp_signed if left.type == WORDS.llvm else builder.fcmp_ordered
    return builder.select(compare("<", left, right), repeated(builder, chosen), repeated(builder, otherwise))


@instruction(FLOATS)
def magnitude(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS.llvm, x)


@instruction(FLOATS)
def square_root(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS.llvm, x)


def each_lane(function: str) -> Any:
    """Return an instruction that calls a C library function on each lane, for ops that no model spends its time in."""

    @instruction(FLOATS)
    def apply(builder: Any, x: Any) -> Any:
        for lane in map(INT32, range(LANES)):
            x = builder.insert_element(
                x, call(builder, function, x.type.element, builder.extract_element(x, lane)), lane
            )
        return x

    return apply


@instruction(WORDS)
def lane_numbers(builder: Any) -> Any:
    """Return the words 0 to 15."""
    return ir.Constant(WORDS.llvm, list(range(LANES)))


@instruction(FLOATS)
def to_floats(builder: Any, words: Any) -> Any:
    return builder.sitofp(words, FLOATS.llvm)


@instruction(WORDS)
def round_to_words(builder: Any, x: Any) -> Any:
    """Round to the nearest integer, for magnitudes under 2**22. Adding 1.5 * 2**23 leaves it in the low bits."""
    shifted = builder.fadd(x, filled(FLOATS.llvm, 1.5 * 2**23))
    return builder.sub(builder.bitcast(shifted, WORDS.llvm), filled(WORDS.llvm, 0x4B400000))


@instruction(FLOATS)
def power_of_two(builder: Any, exponents: Any) -> Any:
    """Return `2**exponents`, for exponents from -126 to 127."""
    biased = builder.add(exponents, filled(WORDS.llvm, 127))
    return builder.bitcast(builder.shl(biased, filled(WORDS.llvm, 23)), FLOATS.llvm)


@instruction(types.UniTuple(FLOATS, 2))
def unzip(builder: Any, low: Any, high: Any) -> Any:
    """Return the even and the odd ones of 32 values."""
    return cgutils.pack_array(builder, [shuffled(builder, low, high, range(side, 2 * LANES, 2)) for side in range(2)])


@instruction(types.UniTuple(FLOATS, 2))
def interleave(builder: Any, even: Any, odd: Any) -> Any:
    """Return the 32 values that `unzip` would take apart into these two vectors."""
    order = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return cgutils.pack_array(builder, [shuffled(builder, even, odd, half) for half in (order[:LANES], order[LANES:])])


@instruction(FLOATS)
def quad_sums(builder: Any, low: Any, high: Any) -> Any:
    """Return the sum of each quad of 32 values (see `sizes.LARGEST_QUAD`). Each sum is there twice."""
    pairs = builder.fadd(*(shuffled(builder, low, high, range(side, 2 * LANES, 2)) for side in range(2)))
    return builder.fadd(pairs, shuffled(builder, pairs, pairs, [lane ^ 2 for lane in range(LANES)]))


def _fold_quarters(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4):
        x = combine(x, shuffled(builder, x, x, [lane ^ distance for lane in range(LANES)]))
    return x


@instruction(FLOATS)
def max_of_quarters(builder: Any, x: Any) -> Any:
    """Return in each lane the largest of the four lanes that are a multiple of four away."""
    return _fold_quarters(builder, x, lambda first, second: _larger(builder, first, second))


@instruction(FLOATS)
def sum_of_quarters(builder: Any, x: Any) -> Any:
    """Return in each lane `(a + c) + (b + d)` of the four lanes that are a multiple of four away."""
    return _fold_quarters(builder, x, builder.fadd)


def _transposer(width: int) -> Any:
    """Return an instruction that transposes four vectors as 4 by 4 matrices, whose elements are `width` lanes wide."""

    def lanes(*elements: int) -> list[int]:
        """Elements from 4 on are those of the second operand."""
        starts = [element // 4 * LANES + element % 4 * width for element in elements]
        return [
            first + start + lane for first in range(0, LANES, 4 * width) for start in starts for lane in range(width)
        ]

    @instruction(types.UniTuple(FLOATS, 4))
    def transpose(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        pairs = (a, b), (c, d)
        halves = [[shuffled(builder, x, y, lanes(at, at + 1, at + 4, at + 5)) for x, y in pairs] for at in (0, 2)]
        columns = [shuffled(builder, x, y, lanes(at, at + 2, at + 4, at + 6)) for x, y in halves for at in (0, 1)]
        return cgutils.pack_array(builder, columns)

    return transpose


transpose_quarters, transpose_within_quarters = _transposer(4), _transposer(1)
