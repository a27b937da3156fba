"""Vector loads and stores. The pointer's type says what is converted: any float type loads as `Floats`.

Each takes the number of values left in the row. From 16 up it moves a whole vector, and below that it touches only
that many (and loads zeros for the rest), so that kernels need no separate loop for a row's end.
"""

from typing import Any

from llvmlite import ir
from numba import types

from kernels_cpu.native import call, instruction
from kernels_cpu.simd import FLOATS, INT16, INT32, INT64, WORDS, filled, repeated
from kernels_cpu.sizes import LANES
from kernels_cpu.target import current_target

_SIXTEEN_BITS = ir.VectorType(INT16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


@instruction(lambda pointer, left: WORDS if pointer.element == "int32" else FLOATS, needs_types=True)
def load(operand_types: Any, builder: Any, pointer: Any, left: Any) -> Any:
    vector = ir.VectorType(pointer.type.pointee, LANES)
    address = builder.bitcast(pointer, vector.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", left, INT64(LANES)), likely=True) as (whole, ragged):
        with whole:
            all_lanes = builder.load(address, align=1), builder.block
        with ragged:
            operands = address, INT32(1), _first_lanes(builder, left), filled(vector, 0)
            some_lanes = call(builder, f"llvm.masked.load.{_suffix(vector)}", vector, *operands), builder.block
    loaded = builder.phi(vector)
    loaded.add_incoming(*all_lanes)
    loaded.add_incoming(*some_lanes)
    if vector != _SIXTEEN_BITS:
        return loaded
    words = builder.zext(loaded, WORDS.llvm)
    if operand_types[0].element == "float16":
        return widen_halves(builder, words)
    return _floats(builder, builder.shl(words, _word(16)))


@instruction(types.void, needs_types=True)
def store(operand_types: Any, builder: Any, pointer: Any, values: Any, left: Any) -> None:
    """Floats are rounded to nearest. Words that are stored through a byte pointer keep their low byte."""
    vector = ir.VectorType(pointer.type.pointee, LANES)
    if vector == _SIXTEEN_BITS:
        values = (_to_halves if operand_types[0].element == "float16" else _to_bfloats)(builder, values)
    if values.type != vector:
        values = builder.trunc(values, vector)
    address = builder.bitcast(pointer, vector.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", left, INT64(LANES)), likely=True) as (whole, ragged):
        with whole:
            builder.store(values, address, align=1)
        with ragged:
            operands = values, address, INT32(1), _first_lanes(builder, left)
            call(builder, f"llvm.masked.store.{_suffix(vector)}", ir.VoidType(), *operands)


def widen_halves(builder: Any, words: Any) -> Any:
    """The low 16 bits of each word, read as an IEEE half."""
    if _converts_halves():
        return builder.fpext(builder.bitcast(builder.trunc(words, _SIXTEEN_BITS), _HALVES), FLOATS.llvm)
    # Moved into a float's fields, a half is 2**112 times too small. That holds for subnormals too.
    magnitude = builder.shl(builder.and_(words, _word(0x7FFF)), _word(13))
    finite = _words(builder, builder.fmul(_floats(builder, magnitude), filled(FLOATS.llvm, 2.0**112)))
    is_special = builder.icmp_signed(">=", magnitude, _word(0x7C00 << 13))
    widened = builder.select(is_special, builder.or_(magnitude, _word(0x7F800000)), finite)
    return _floats(builder, builder.or_(widened, builder.shl(builder.and_(words, _word(0x8000)), _word(16))))


def _to_halves(builder: Any, values: Any) -> Any:
    if _converts_halves():
        return builder.bitcast(builder.fptrunc(values, _HALVES), _SIXTEEN_BITS)
    words = _words(builder, values)
    magnitude = builder.and_(words, _word(0x7FFFFFFF))
    normal = _round_off(builder, builder.sub(magnitude, _word(112 << 23)), 13)
    # Floats just above 0.5 are 2**-24 apart, as subnormal halves are, so the addition does the rounding.
    lifted = builder.fadd(_floats(builder, magnitude), filled(FLOATS.llvm, 0.5))
    half = builder.sub(_words(builder, lifted), _word(0x3F000000))
    for start, beyond in ((113 << 23, normal), (143 << 23, _word(0x7C00)), (0x7F800001, _word(0x7E00))):
        half = builder.select(builder.icmp_signed(">=", magnitude, _word(start)), beyond, half)
    return builder.or_(half, builder.and_(builder.lshr(words, _word(16)), _word(0x8000)))


def _to_bfloats(builder: Any, values: Any) -> Any:
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.select(is_nan, _word(0x7FC0), _round_off(builder, _words(builder, values), 16))


def _round_off(builder: Any, words: Any, bits: int) -> Any:
    """Shift right, rounding to nearest and ties to even."""
    is_odd = builder.and_(builder.lshr(words, _word(bits)), _word(1))
    return builder.lshr(builder.add(builder.add(words, _word((1 << bits - 1) - 1)), is_odd), _word(bits))


def _converts_halves() -> bool:
    """Elsewhere LLVM would call a helper for each value, which the process may not even have."""
    target = current_target()
    return target.has("f16c") or target.triple.startswith(("aarch64", "arm64"))


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(WORDS.llvm, list(range(LANES)))
    return builder.icmp_signed("<", lanes, repeated(builder, builder.trunc(count, INT32)))


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}.p0"


def _word(value: int) -> Any:
    return filled(WORDS.llvm, value)


def _words(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, WORDS.llvm)


def _floats(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, FLOATS.llvm)
