"""Rounding to the floats of 16 bits and less in which formats keep their scales, with their bits as whole `Floats`."""

from typing import Any

from kernels_cpu.native import inline, instruction
from kernels_cpu.simd import (
    FLOATS,
    INT32,
    WORDS,
    Floats,
    magnitude,
    maximum,
    power_of_two,
    repeated,
    round_to_words,
    splat,
    to_floats,
    where_less,
)


@instruction(FLOATS)
def bit_field(builder: Any, vector: Any, shift: Any, mask: Any) -> Any:
    """Return `vector >> shift & mask`, of words or of the bits of floats."""
    shift, mask = (repeated(builder, builder.trunc(scalar, INT32)) for scalar in (shift, mask))
    return builder.sitofp(builder.and_(builder.lshr(builder.bitcast(vector, WORDS.llvm), shift), mask), FLOATS.llvm)


@inline
def to_half(x: Floats) -> tuple[Floats, Floats]:
    """Round to a half, and return its bits and its value. What is too large, or NaN, gets the bits of infinity."""
    return _rounded(x, 10, -14, 65536.0, 0x8000)


@inline
def to_e4m3(x: Floats) -> tuple[Floats, Floats]:
    """Round to E4M3, saturating, and return its bits and its value."""
    bits, value = _rounded(x, 3, -6, 448.0, 0x80)
    return where_less(-1.0, magnitude(x), bits, 127.0), value  # only NaN fails the comparison


@inline
def to_e8m0(x: Floats) -> tuple[Floats, Floats]:
    """Round a magnitude down to a power of two, and return the bits of twice that, and its value."""
    exponent = bit_field(x, 23, 0xFF)
    return where_less(0.0, exponent, exponent + 1.0, 0.0), power_of_two(round_to_words(exponent - 127.0))


@inline
def _rounded(
    x: Floats, mantissa_bits: int, least_exponent: int, largest: float, sign_bit: int
) -> tuple[Floats, Floats]:
    """Round to nearest, ties to even. Counting in units of the last place carries into the exponent by itself."""
    size, is_negative = magnitude(x), bit_field(x, 31, 1)
    size = where_less(size, largest, size, largest)
    exponent = maximum(bit_field(size, 23, 0xFF) - 127.0, splat(float(least_exponent)))
    unit = power_of_two(round_to_words(exponent - mantissa_bits))
    units = to_floats(round_to_words(size / unit))
    bits = (exponent - least_exponent) * (1 << mantissa_bits) + units + is_negative * sign_bit
    return bits, units * unit * (is_negative * -2.0 + 1.0)
