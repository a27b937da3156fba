"""Kernels that quantize float32, by the method of `gpullm.quant.encoder`.

The format is data, in the tables of `encoding_tables`.

Sixteen blocks are encoded at once, one to a lane, so no step looks across lanes. The scratch memory holds vectors:

    | values | their weights | each group's step and offset | the numbers to pack (int32) | one byte (int32) |
"""

import math
from typing import Any, NamedTuple

from kernels_cpu import encoding_tables as at
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, instruction, share
from kernels_cpu.simd import FLOATS, WORDS, Floats, magnitude, maximum, round_to_words, splat, to_floats, where_less
from kernels_cpu.sizes import LANES
from kernels_cpu.small_floats import bit_field, to_e4m3, to_e8m0, to_half

Pair = tuple[Floats, Floats]
Sums = tuple[Floats, Floats, Floats, Floats, Floats]


class _Blocks(NamedTuple):
    settings: Pointer
    size: int  # of a group
    groups: int
    values: Pointer
    weights: Pointer
    lines: Pointer
    numbers: Pointer


def blocks(searches: bool) -> Any:
    """Return the kernel that quantizes to a block format. The tensor is `[length[0], blocks_in_entry]` blocks."""
    fit = _by_search if searches else _by_formula

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, length: Pointer, blocks_in_entry: int, settings: Pointer,
        packing: Pointer,
    ) -> None:  # fmt: skip
        width, size, block_bytes = int(settings[at.VALUES]), int(settings[at.GROUP]), int(settings[at.BYTES])
        total, groups, values = length[0] * blocks_in_entry, width // size, as_floats(task.scratch)
        weights, lines = values + width * LANES, values + 2 * width * LANES
        numbers = as_words(lines + 2 * groups * LANES)
        for batch in share(task, (total + LANES - 1) // LANES):
            first, count = batch * LANES, min(LANES, total - batch * LANES)
            for lane in range(LANES):
                block = x + (first + min(lane, count - 1)) * width
                for place in range(width):
                    values[place * LANES + lane] = block[place]
            fit(_Blocks(settings, size, groups, values, weights, lines, numbers))
            byte = numbers + (width + 2 * groups + 2) * LANES
            _pack(output + first * block_bytes, count, block_bytes, packing, numbers, byte)

    return kernel


@inline
def floats(task: Task, output: Pointer, x: Pointer, length: Pointer, values_in_entry: int) -> None:
    """Convert from one float type to another, as the pointers' types ask."""
    total = length[0] * values_in_entry
    for vector in share(task, (total + LANES - 1) // LANES):
        start = vector * LANES
        store(output + start, load(x + start, total - start), total - start)


@inline
def e4m3(task: Task, output: Pointer, x: Pointer, length: Pointer, values_in_entry: int) -> None:
    """Convert float32 to F8_E4M3, saturating."""
    total = length[0] * values_in_entry
    for vector in share(task, (total + LANES - 1) // LANES):
        start = vector * LANES
        store(output + start, round_to_words(to_e4m3(load(x + start, total - start))[0]), total - start)


@inline
def _by_formula(blocks: _Blocks) -> None:
    settings = blocks.settings
    for group in range(blocks.groups):
        offset, span, _, poison = _ends(blocks, group)
        step = span / settings[at.TARGETS + 1] - poison
        if settings[at.SCALE_TYPE] == at.E8M0:
            bits, step = to_e8m0(step)
        elif settings[at.SCALE_TYPE] == at.E4M3:
            bits, doubled = to_e4m3(step * 2.0)
            step = doubled * 0.5
        else:
            bits = to_half(step)[0]
        _settle(blocks, group, (step, offset), (bits, to_half(offset)[0]))


@inline
def _by_search(blocks: _Blocks) -> None:
    settings = blocks.settings
    largest_step = largest_minimum = poison = splat(0.0)
    for group in range(blocks.groups):
        origin, span, peak, group_poison = _ends(blocks, group)
        _weigh(blocks, group, peak)
        step, offset = _search(blocks, group, origin, span)
        _put(blocks.lines, 2 * group, step)
        _put(blocks.lines, 2 * group + 1, offset)
        largest_step, largest_minimum = _peak(largest_step, step), _peak(largest_minimum, offset * -1.0)
        poison += group_poison

    largest_sub_scale = settings[at.LARGEST_SUB_SCALE]
    if not largest_sub_scale:  # then a block is one group, with no offset
        bits, step = to_half(largest_step - poison)
        _settle(blocks, 0, (step, splat(0.0)), (bits, bits))
        return
    scale_bits, scale = _common_scale(largest_step / largest_sub_scale - poison)
    minimum_bits, minimum_scale = _common_scale(largest_minimum / largest_sub_scale)
    _put(blocks.numbers, (blocks.size + 2) * blocks.groups, round_to_words(scale_bits))
    _put(blocks.numbers, (blocks.size + 2) * blocks.groups + 1, round_to_words(minimum_bits))
    for group in range(blocks.groups):
        sub_scale, minimum = _choose_factors(blocks, group, scale, minimum_scale)
        line = scale * sub_scale, minimum_scale * minimum * -1.0
        _settle(blocks, group, line, (sub_scale + settings[at.SUB_SCALE_ZERO], minimum))


@inline
def _ends(blocks: _Blocks, group: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Return a group's first end, the distance to its second, its peak, and a poison.

    That is zero unless a value is not finite.
    """
    settings, zero = blocks.settings, splat(0.0)
    lowest = highest = peak = _get(blocks.values, group * blocks.size)
    total = zero
    for place in _places(blocks, group):
        value = _get(blocks.values, place)
        lowest, highest, peak = _minimum(value, lowest), maximum(value, highest), _peak(peak, value)
        total += magnitude(value)
    poison, anchor = total - total, settings[at.ANCHOR]
    if anchor == at.RANGE:
        if settings[at.LARGEST_SUB_SCALE]:  # a minimum can only be subtracted
            lowest = _minimum(lowest, zero)
        return lowest, highest - lowest, peak, poison
    span = peak if anchor == at.PEAK else total / blocks.size if anchor == at.MEAN else magnitude(peak)
    return zero, span, peak, poison


@inline
def _weigh(blocks: _Blocks, group: int, peak: Floats) -> None:
    factor = _reciprocal(peak)
    for place in _places(blocks, group):
        relative = _get(blocks.values, place) * factor
        _put(blocks.weights, place, relative * relative + 1.0)


@inline
def _search(blocks: _Blocks, group: int, origin: Floats, span: Floats) -> Pair:
    settings, zero = blocks.settings, splat(0.0)
    least_error, best = splat(math.inf), (span, origin)  # stands only if every error overflows, as this scale will
    for target in range(int(settings[at.TARGET_COUNT])):
        first, second = settings[at.TARGETS + 2 * target], settings[at.TARGETS + 2 * target + 1]
        step, offset = span / (second - first), zero
        sums = weight, total, levels, squares, products = _sums(blocks, group, step, origin - step * first)
        if settings[at.ANCHOR] == at.RANGE:
            # Where all the levels are equal, their spread is only rounding error.
            spread = weight * squares - levels * levels
            slope = where_less(levels * levels * 1e-4, spread, (weight * products - levels * total) / spread, 0.0)
            offset = _minimum((total - slope * levels) / weight, zero)
        step = (products - offset * levels) * _reciprocal(squares)
        least_error, best = _better(least_error, best, _error(sums, step, offset), (step, offset))
    return best


@inline
def _common_scale(scale: Floats) -> Pair:
    """Round a block's scale to a half.

    Half a subnormal half is added, so that a tiny scale is rounded up and its largest sub-scale is not cut off.
    """
    return to_half(scale + where_less(scale, 0.0, -(2.0**-25), 2.0**-25))


@inline
def _choose_factors(blocks: _Blocks, group: int, scale: Floats, minimum_scale: Floats) -> Pair:
    settings = blocks.settings
    lowest, highest = settings[at.LOWEST_SUB_SCALE], settings[at.HIGHEST_SUB_SCALE]
    wanted_sub_scale = _get(blocks.lines, 2 * group) * _reciprocal(scale)
    wanted_minimum = _get(blocks.lines, 2 * group + 1) * _reciprocal(minimum_scale) * -1.0
    least_error, best = splat(math.inf), (splat(0.0), splat(0.0))
    for trial in range(9 if settings[at.ANCHOR] == at.RANGE else 3):
        # Each moves by 0, 1 and -1.
        sub_scale = to_floats(round_to_words(_clamped(wanted_sub_scale + ((trial + 1) % 3 - 1), lowest, highest)))
        minimum = to_floats(round_to_words(_clamped(wanted_minimum + ((trial // 3 + 1) % 3 - 1), lowest, highest)))
        step, offset = scale * sub_scale, minimum_scale * minimum * -1.0
        error = _error(_sums(blocks, group, step, offset), step, offset)
        least_error, best = _better(least_error, best, error, (sub_scale, minimum))
    return best


@inline
def _sums(blocks: _Blocks, group: int, step: Floats, offset: Floats) -> Sums:
    """Return the weighted sums of 1, the values, their nearest levels, those squared, and those times the values."""
    factor = _reciprocal(step)
    weight = total = levels = squares = products = splat(0.0)
    for place in _places(blocks, group):
        value, own_weight = _get(blocks.values, place), _get(blocks.weights, place)
        level = _nearest((value - offset) * factor, blocks.settings, at.LEVELS)
        weighted = own_weight * level
        weight += own_weight
        total += own_weight * value
        levels += weighted
        squares += weighted * level
        products += weighted * value
    return weight, total, levels, squares, products


@inline
def _error(sums: Sums, step: Floats, offset: Floats) -> Floats:
    """Return the weighted squared error, less the weighted sum of the values' squares, which no choice changes."""
    weight, total, levels, squares, products = sums
    return step * (step * squares + (offset * levels - products) * 2.0) + offset * (offset * weight - total * 2.0)


@inline
def _better(least_error: Floats, best: Pair, error: Floats, candidate: Pair) -> tuple[Floats, Pair]:
    first = where_less(error, least_error, candidate[0], best[0])
    return _minimum(error, least_error), (first, where_less(error, least_error, candidate[1], best[1]))


@inline
def _settle(blocks: _Blocks, group: int, line: Pair, stored: Pair) -> None:
    """List a group's numbers: the codes that its step and offset give, and what is stored for those two."""
    factor, offset = _reciprocal(line[0]), line[1]
    for place in _places(blocks, group):
        code = _nearest((_get(blocks.values, place) - offset) * factor, blocks.settings, at.CODES)
        _put(blocks.numbers, place, round_to_words(code))
    _put(blocks.numbers, blocks.size * blocks.groups + group, round_to_words(stored[0]))
    _put(blocks.numbers, (blocks.size + 1) * blocks.groups + group, round_to_words(stored[1]))


@inline
def _nearest(position: Floats, settings: Pointer, table: int) -> Floats:
    """Return the entry of LEVELS or CODES for the nearest level."""
    if settings[at.THRESHOLD_COUNT]:
        entry = splat(settings[table])
        for index in range(int(settings[at.THRESHOLD_COUNT])):
            entry = where_less(position, settings[at.THRESHOLDS + index], entry, settings[table + index + 1])
        return entry
    lowest = settings[at.LOWEST_LEVEL]
    nudge = where_less(position, 0.0, settings[at.ROUND_BELOW], settings[at.ROUND_ABOVE])
    whole = _truncated(_clamped(position, lowest, settings[at.HIGHEST_LEVEL]) + nudge)
    return whole + (settings[table] - lowest - settings[at.LIFT])


@inline
def _pack(output: Pointer, count: int, block_bytes: int, packing: Pointer, numbers: Pointer, byte: Pointer) -> None:
    for index in range(block_bytes):
        total = splat(0.499)  # rounds up all that is further above a whole number than inexact thirds can be
        term = packing + 1
        for _ in range(packing[0]):
            total += (
                bit_field(_get(numbers, term[at.NUMBER]), term[at.SHIFT], term[at.MASK]) * as_floats(term)[at.WEIGHT]
            )
            term = term + at.TERM_CELLS
        packing = term
        _put(byte, 0, round_to_words(total))
        for lane in range(count):
            output[lane * block_bytes + index] = byte[lane]


@inline
def _places(blocks: _Blocks, group: int) -> range:
    return range(group * blocks.size, (group + 1) * blocks.size)


@inline
def _get(vectors: Pointer, index: int) -> Any:
    return load(vectors + index * LANES, LANES)


@inline
def _put(vectors: Pointer, index: int, vector: Any) -> None:
    store(vectors + index * LANES, vector, LANES)


@inline
def _minimum(first: Floats, second: Floats) -> Floats:
    return where_less(first, second, first, second)


@inline
def _peak(earlier: Floats, later: Floats) -> Floats:
    return where_less(magnitude(earlier), magnitude(later), later, earlier)


@inline
def _clamped(x: Floats, lowest: float, highest: float) -> Floats:
    """Clamp `x`, and let no NaN through."""
    return _minimum(maximum(x, splat(lowest)), splat(highest))


@inline
def _reciprocal(x: Floats) -> Floats:
    """Return `1 / x`, or zero where that would overflow."""
    return where_less(magnitude(x), 2.0**-126, 0.0, splat(1.0) / x)


@instruction(FLOATS)
def _truncated(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.fptosi(x, WORDS.llvm), FLOATS.llvm)
