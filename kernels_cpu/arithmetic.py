"""Pieces of float arithmetic that several kernels share."""

import math

from kernels_cpu.memory import load
from kernels_cpu.native import Pointer, inline
from kernels_cpu.simd import Floats, power_of_two, round_to_words, splat, to_floats, where_less
from kernels_cpu.sizes import LANES

Four = tuple[Floats, Floats, Floats, Floats]

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


@inline
def exp(x: Floats) -> Floats:
    """Within 3e-7, relatively. It is zero below -80, so that no slow subnormal follows from it, and stops at e**88."""
    bounded = where_less(88.0, x, 88.0, x)
    exponents = round_to_words(bounded * (1 / math.log(2)))
    whole = to_floats(exponents)
    rest = bounded - whole * _LN2_HIGH - whole * _LN2_LOW
    series = (((((rest * (1 / 720) + 1 / 120) * rest + 1 / 24) * rest + 1 / 6) * rest + 0.5) * rest + 1.0) * rest + 1.0
    return where_less(x, -80.0, 0.0, series * power_of_two(exponents))


@inline
def four_zeros() -> Four:
    zero = splat(0.0)
    return zero, zero, zero, zero


@inline
def four_rows(first: Pointer, stride: int, left: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Four consecutive rows. Where fewer are left, the last stands in for the others."""
    last = left - 1
    return first, first + min(1, last) * stride, first + min(2, last) * stride, first + min(3, last) * stride


@inline
def lane_products(totals: Four, vectors: Pointer, count: int, rows: tuple[Pointer, ...], step: int) -> Four:
    """The float GEMM's core: add `sum(vectors[i] * row[i * step])` to the total of each of four rows of scalars."""
    first, second, third, fourth = totals
    for index in range(count):
        vector = load(vectors + index * LANES, LANES)
        first += vector * rows[0][index * step]
        second += vector * rows[1][index * step]
        third += vector * rows[2][index * step]
        fourth += vector * rows[3][index * step]
    return first, second, third, fourth
