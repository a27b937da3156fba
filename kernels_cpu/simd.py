"""The SIMD vocabulary: vectors of 16 lanes, and one function for each instruction.

Nearly all of it is plain LLVM vector code, which becomes two AVX2 registers, four NEON ones, and so on. The few
functions that ask `current_target` name an x86 instruction that LLVM would not find, and have a portable twin.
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
Shorts: TypeAlias = Any
"""Two int16 in each lane. They have `+`."""

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class VectorType(types.Type):
    def __init__(self, name: str, element: Any, count: int) -> None:
        self.llvm = ir.VectorType(element, count)
        super().__init__(name)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS = VectorType("Floats", ir.FloatType(), LANES)
WORDS = VectorType("Words", INT32, LANES)
SHORTS = VectorType("Shorts", INT16, 2 * LANES)
BYTES = ir.VectorType(INT8, 4 * LANES)


def filled(vector: Any, value: float) -> Any:
    """A constant of an LLVM vector type."""
    return ir.Constant(vector, [value] * vector.count)


def shuffled(builder: Any, first: Any, second: Any, indexes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indexes)), list(indexes)))


def repeated(builder: Any, scalar: Any) -> Any:
    """A scalar in every lane. A vector stays as it is."""
    if isinstance(scalar.type, ir.VectorType):
        return scalar
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffled(builder, builder.insert_element(empty, scalar, INT32(0)), empty, [0] * LANES)


def _by_halves(builder: Any, emit: Callable[..., Any], *operands: Any) -> Any:
    """Apply something that takes 256 bits to both halves of its operands."""
    halves = []
    for side in range(2):
        lanes = [range(x.type.count * side // 2, x.type.count * (side + 1) // 2) for x in operands]
        halves.append(emit(*(shuffled(builder, x, x, chosen) for x, chosen in zip(operands, lanes, strict=True))))
    return shuffled(builder, halves[0], halves[1], range(2 * halves[0].type.count))


def avx2(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    half = ir.VectorType(result.element, result.count // 2)
    return _by_halves(builder, lambda *parts: call(builder, f"llvm.x86.avx2.{name}", half, *parts), *operands)


@instruction(lambda vector: vector)
def pinned(builder: Any, vector: Any) -> Any:
    """The same value, which must be in registers here and now. It costs no instruction.

    Integer sums may be reordered, and LLVM then computes all the products of a block before it adds any, and spills.
    A pin also keeps prefetches in their places. Gathered into one burst, they halve a mat-vec's speed on a Zen 2.
    """
    if not current_target().has("avx2"):
        return vector

    def pin(half: Any) -> Any:
        return builder.asm(ir.FunctionType(half.type, [half.type]), "", "=x,0", [half], side_effect=True)

    return _by_halves(builder, pin, vector)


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
    return repeated(builder, builder.trunc(scalar, INT32) if scalar.type == INT64 else scalar)


@instruction(SHORTS)
def zero_shorts(builder: Any) -> Any:
    return filled(SHORTS.llvm, 0)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (count := vector.type.count) > 1:
        low, high = (shuffled(builder, vector, vector, range(at, at + count // 2)) for at in (0, count // 2))
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


maximum = instruction(FLOATS)(_larger)


@instruction(types.float32)
def sum_lanes(builder: Any, x: Any) -> Any:
    return _reduce(builder, x, builder.fadd)


@instruction(types.float32)
def max_lanes(builder: Any, x: Any) -> Any:
    return _reduce(builder, x, lambda low, high: _larger(builder, low, high))


@instruction(types.float32)
def largest_magnitude(builder: Any, first: Any, second: Any) -> Any:
    """Compared as integers, so that a NaN wins and is not lost."""

    def larger(low: Any, high: Any) -> Any:
        return builder.select(builder.icmp_signed(">", low, high), low, high)

    low, high = (builder.and_(builder.bitcast(x, WORDS.llvm), filled(WORDS.llvm, 0x7FFFFFFF)) for x in (first, second))
    return builder.bitcast(_reduce(builder, larger(low, high), larger), ir.FloatType())


@instruction(FLOATS)
def where_less(builder: Any, left: Any, right: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if left < right else otherwise`, lane by lane. Any operand may be a scalar."""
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
    """A function of the C library, for ops that no model spends its time in."""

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
    return ir.Constant(WORDS.llvm, list(range(LANES)))


@instruction(FLOATS)
def to_floats(builder: Any, words: Any) -> Any:
    return builder.sitofp(words, FLOATS.llvm)


@instruction(WORDS)
def round_to_words(builder: Any, x: Any) -> Any:
    """To nearest, for magnitudes under 2**22: adding 1.5 * 2**23 leaves the integer in the low bits."""
    shifted = builder.fadd(x, filled(FLOATS.llvm, 1.5 * 2**23))
    return builder.sub(builder.bitcast(shifted, WORDS.llvm), filled(WORDS.llvm, 0x4B400000))


@instruction(FLOATS)
def power_of_two(builder: Any, exponents: Any) -> Any:
    """For exponents from -126 to 127."""
    biased = builder.add(exponents, filled(WORDS.llvm, 127))
    return builder.bitcast(builder.shl(biased, filled(WORDS.llvm, 23)), FLOATS.llvm)


@instruction(types.UniTuple(FLOATS, 2))
def unzip(builder: Any, low: Any, high: Any) -> Any:
    """The even and the odd ones of 32 values."""
    return cgutils.pack_array(builder, [shuffled(builder, low, high, range(side, 2 * LANES, 2)) for side in range(2)])


@instruction(types.UniTuple(FLOATS, 2))
def interleave(builder: Any, even: Any, odd: Any) -> Any:
    """The reverse of `unzip`."""
    order = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return cgutils.pack_array(builder, [shuffled(builder, even, odd, half) for half in (order[:LANES], order[LANES:])])


def _pair_sums(builder: Any, first: Any, second: Any, result: Any, extend_first: Any) -> Any:
    """The portable form of x86's multiply-and-add instructions: products, widened, summed in neighbouring pairs."""
    wide = ir.VectorType(result.element, 2 * result.count)
    products = builder.mul(extend_first(first, wide), builder.sext(second, wide))
    return builder.add(*(shuffled(builder, products, products, range(side, wide.count, 2)) for side in range(2)))


@instruction(SHORTS)
def unsigned_products(builder: Any, codes: Any, activations: Any) -> Any:
    """Unsigned bytes times signed bytes, summed in pairs. The sums must fit in 16 bits."""
    codes, activations = builder.bitcast(codes, BYTES), builder.bitcast(activations, BYTES)
    if current_target().has("avx2"):
        return avx2(builder, "pmadd.ub.sw", SHORTS.llvm, codes, activations)
    return _pair_sums(builder, codes, activations, SHORTS.llvm, builder.zext)


@instruction(SHORTS)
def signed_products(builder: Any, codes: Any, activations: Any) -> Any:
    """The same for signed codes. AVX2 has no such instruction, so the signs move to the activations (never -128)."""
    codes, activations = builder.bitcast(codes, BYTES), builder.bitcast(activations, BYTES)
    if current_target().has("avx2"):
        magnitudes = call(builder, f"llvm.abs.v{BYTES.count}i8", BYTES, codes, ir.IntType(1)(0))
        return avx2(
            builder, "pmadd.ub.sw", SHORTS.llvm, magnitudes, avx2(builder, "psign.b", BYTES, activations, codes)
        )
    return _pair_sums(builder, codes, activations, SHORTS.llvm, builder.sext)


@instruction(WORDS)
def sum_shorts(builder: Any, shorts: Any) -> Any:
    """The two halves of each lane, added."""
    if current_target().has("avx2"):
        return avx2(builder, "pmadd.wd", WORDS.llvm, shorts, filled(SHORTS.llvm, 1))
    return _pair_sums(builder, shorts, filled(SHORTS.llvm, 1), WORDS.llvm, builder.sext)


def look_up_bytes(builder: Any, indexes: Any, table: tuple[int, ...]) -> Any:
    """Each byte of `indexes`, 0 to 15, picks a byte of the table."""
    indexes = builder.bitcast(indexes, BYTES)
    if current_target().has("avx2"):
        found = avx2(builder, "pshuf.b", BYTES, ir.Constant(BYTES, list(table) * (BYTES.count // 16)), indexes)
    else:
        found = filled(BYTES, table[0])
        for index, entry in enumerate(table[1:], start=1):
            matches = builder.icmp_unsigned("==", indexes, filled(BYTES, index))
            found = builder.select(matches, filled(BYTES, entry), found)
    return builder.bitcast(found, WORDS.llvm)


def negate_bytes(builder: Any, words: Any, signs: Any, start: int) -> Any:
    """Each lane's four bytes are negated where its four bits of `signs`, from `start`, are set."""
    codes, signs = builder.bitcast(words, BYTES), builder.bitcast(signs, BYTES)
    copies = shuffled(builder, signs, signs, [at // 4 * 4 + start // 8 for at in range(BYTES.count)])
    bits = ir.Constant(BYTES, [1 << start % 8 + at % 4 for at in range(BYTES.count)])
    is_negative = builder.icmp_unsigned("==", builder.and_(copies, bits), bits)
    return builder.bitcast(builder.select(is_negative, builder.neg(codes), codes), WORDS.llvm)
