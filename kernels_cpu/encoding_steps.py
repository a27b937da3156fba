"""The steps that the quantizing kernels share. Each works on 16 blocks at once, one to a lane."""

from typing import Any

from kernels_cpu import encoding_tables as at
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, as_floats, inline, instruction
from kernels_cpu.simd import FLOATS, WORDS, Floats, magnitude, maximum, round_to_words, splat, where_less
from kernels_cpu.sizes import LANES
from kernels_cpu.small_floats import bit_field, to_half

Pair = tuple[Floats, Floats]
Sums = tuple[Floats, Floats, Floats, Floats, Floats]
"""The weighted sums of 1, a group's values, their levels, those squared, and those times the values."""


@inline
def ends_of(values: Pointer, size: int, settings: Pointer) -> tuple[Floats, Floats, Floats, Floats]:
    """Return a group's first end, the distance to its second, its peak, and a poison.

    That is zero unless a value is not finite.
    """
    lowest = highest = peak = get(values, 0)
    total = zero = splat(0.0)
    for place in range(size):
        value = get(values, place)
        lowest, highest, peak = lesser(value, lowest), maximum(value, highest), larger_magnitude(peak, value)
        total += magnitude(value)
    poison, anchor = total - total, settings[at.ANCHOR]
    if anchor == at.RANGE:
        if settings[at.LARGEST_SUB_SCALE]:  # a minimum can only be subtracted
            lowest = lesser(lowest, zero)
        return lowest, highest - lowest, peak, poison
    span = peak if anchor == at.PEAK else total / size if anchor == at.MEAN else magnitude(peak)
    return zero, span, peak, poison


@inline
def fitted_line(sums: Sums, settings: Pointer) -> Pair:
    """Return the step and the offset that fit a group's levels to its values by least squares."""
    weight, total, levels, squares, products = sums
    offset = splat(0.0)
    if settings[at.ANCHOR] == at.RANGE:
        # Where all the levels are equal, their spread is only rounding error.
        spread = weight * squares - levels * levels
        slope = where_less(levels * levels * 1e-4, spread, (weight * products - levels * total) / spread, 0.0)
        offset = (total - slope * levels) / weight
        if settings[at.LARGEST_SUB_SCALE]:  # a minimum can only be subtracted
            offset = lesser(offset, splat(0.0))
    return (products - offset * levels) * reciprocal(squares), offset


@inline
def common_scale(scale: Floats) -> Pair:
    """Round a block's scale to a half.

    Half a subnormal half is added, so that a tiny scale is rounded up and its largest sub-scale is not cut off.
    """
    return to_half(scale + where_less(scale, 0.0, -(2.0**-25), 2.0**-25))


@inline
def line_error(sums: Sums, step: Floats, offset: Floats) -> Floats:
    """Return the weighted squared error, less the weighted sum of the values' squares, which no choice changes."""
    weight, total, levels, squares, products = sums
    return step * (step * squares + (offset * levels - products) * 2.0) + offset * (offset * weight - total * 2.0)


@inline
def better(least_error: Floats, best: Pair, error: Floats, candidate: Pair) -> tuple[Floats, Pair]:
    """Return the least error and the best pair so far, after one more candidate."""
    first = where_less(error, least_error, candidate[0], best[0])
    return lesser(error, least_error), (first, where_less(error, least_error, candidate[1], best[1]))


@inline
def nearest(position: Floats, settings: Pointer, table: int) -> Floats:
    """Return the entry of LEVELS or CODES for the nearest level."""
    if settings[at.THRESHOLD_COUNT]:
        entry = splat(settings[table])
        for index in range(int(settings[at.THRESHOLD_COUNT])):
            entry = where_less(position, settings[at.THRESHOLDS + index], entry, settings[table + index + 1])
        return entry
    lowest = settings[at.LOWEST_LEVEL]
    nudge = where_less(position, 0.0, settings[at.ROUND_BELOW], settings[at.ROUND_ABOVE])
    whole = _truncated(clamped(position, lowest, settings[at.HIGHEST_LEVEL]) + nudge)
    return whole + (settings[table] - lowest - settings[at.LIFT])


@inline
def pack(output: Pointer, stride: int, count: int, settings: Pointer, packing: Pointer, numbers: Pointer) -> None:
    """Write the blocks of the first `count` lanes, `stride` bytes apart. The vector after the numbers is scratch."""
    width = int(settings[at.VALUES])
    byte = numbers + (width + 2 * (width // int(settings[at.GROUP])) + 2) * LANES
    for index in range(int(settings[at.BYTES])):
        total = splat(0.499)  # rounds up all that is further above a whole number than inexact thirds can be
        term = packing + 1
        for _ in range(packing[0]):
            total += (
                bit_field(get(numbers, term[at.NUMBER]), term[at.SHIFT], term[at.MASK]) * as_floats(term)[at.WEIGHT]
            )
            term = term + at.TERM_CELLS
        packing = term
        put(byte, 0, round_to_words(total))
        for lane in range(count):
            output[lane * stride + index] = byte[lane]


@inline
def get(vectors: Pointer, index: int) -> Any:
    return load(vectors + index * LANES, LANES)


@inline
def put(vectors: Pointer, index: int, vector: Any) -> None:
    store(vectors + index * LANES, vector, LANES)


@inline
def lesser(first: Floats, second: Floats) -> Floats:
    return where_less(first, second, first, second)


@inline
def larger_magnitude(earlier: Floats, later: Floats) -> Floats:
    return where_less(magnitude(earlier), magnitude(later), later, earlier)


@inline
def clamped(x: Floats, lowest: float, highest: float) -> Floats:
    """Clamp `x`, and let no NaN through."""
    return lesser(maximum(x, splat(lowest)), splat(highest))


@inline
def reciprocal(x: Floats) -> Floats:
    """Return `1 / x`, or zero where that would overflow."""
    return where_less(magnitude(x), 2.0**-126, 0.0, splat(1.0) / x)


@instruction(FLOATS)
def _truncated(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.fptosi(x, WORDS.llvm), FLOATS.llvm)
