"""Kernels that quantize float32, by the method of `gpullm.quant.encoder`.

The format is data, in the tables of `encoding_tables`.

Sixteen blocks are encoded at once, one to a lane, so no step looks across lanes. The scratch memory holds vectors:

    | values | their weights | each group's step and offset | the numbers to pack (int32) | one byte (int32) |
"""

import math
from typing import Any, NamedTuple

from kernels_cpu import encoding_tables as at
from kernels_cpu.encoding_steps import (
    Pair,
    Sums,
    better,
    clamped,
    common_scale,
    ends_of,
    fitted_line,
    get,
    larger_magnitude,
    line_error,
    nearest,
    pack,
    put,
    reciprocal,
)
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, share
from kernels_cpu.simd import Floats, round_to_words, splat, to_floats
from kernels_cpu.sizes import LANES
from kernels_cpu.small_floats import to_e4m3, to_e8m0, to_half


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
            pack(output + first * block_bytes, block_bytes, count, settings, packing, numbers)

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
        offset, span, _, poison = ends_of(blocks.values + group * blocks.size * LANES, blocks.size, settings)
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
        origin, span, peak, group_poison = ends_of(blocks.values + group * blocks.size * LANES, blocks.size, settings)
        _weigh(blocks, group, peak)
        step, offset = _search(blocks, group, origin, span)
        put(blocks.lines, 2 * group, step)
        put(blocks.lines, 2 * group + 1, offset)
        largest_step = larger_magnitude(largest_step, step)
        largest_minimum = larger_magnitude(largest_minimum, offset * -1.0)
        poison += group_poison

    largest_sub_scale = settings[at.LARGEST_SUB_SCALE]
    if not largest_sub_scale:  # then a block is one group, with no offset
        bits, step = to_half(largest_step - poison)
        _settle(blocks, 0, (step, splat(0.0)), (bits, bits))
        return
    scale_bits, scale = common_scale(largest_step / largest_sub_scale - poison)
    minimum_bits, minimum_scale = common_scale(largest_minimum / largest_sub_scale)
    put(blocks.numbers, (blocks.size + 2) * blocks.groups, round_to_words(scale_bits))
    put(blocks.numbers, (blocks.size + 2) * blocks.groups + 1, round_to_words(minimum_bits))
    for group in range(blocks.groups):
        sub_scale, minimum = _choose_factors(blocks, group, scale, minimum_scale)
        line = scale * sub_scale, minimum_scale * minimum * -1.0
        _settle(blocks, group, line, (sub_scale + settings[at.SUB_SCALE_ZERO], minimum))


@inline
def _weigh(blocks: _Blocks, group: int, peak: Floats) -> None:
    factor = reciprocal(peak)
    for place in _places(blocks, group):
        relative = get(blocks.values, place) * factor
        put(blocks.weights, place, relative * relative + 1.0)


@inline
def _search(blocks: _Blocks, group: int, origin: Floats, span: Floats) -> Pair:
    settings = blocks.settings
    least_error, best = splat(math.inf), (span, origin)  # stands only if every error overflows, as this scale will
    for target in range(int(settings[at.TARGET_COUNT])):
        first, second = settings[at.TARGETS + 2 * target], settings[at.TARGETS + 2 * target + 1]
        step = span / (second - first)
        sums = _sums(blocks, group, step, origin - step * first)
        step, offset = fitted_line(sums, settings)
        least_error, best = better(least_error, best, line_error(sums, step, offset), (step, offset))
    return best


@inline
def _choose_factors(blocks: _Blocks, group: int, scale: Floats, minimum_scale: Floats) -> Pair:
    settings = blocks.settings
    lowest, highest = settings[at.LOWEST_SUB_SCALE], settings[at.HIGHEST_SUB_SCALE]
    wanted_sub_scale = get(blocks.lines, 2 * group) * reciprocal(scale)
    wanted_minimum = get(blocks.lines, 2 * group + 1) * reciprocal(minimum_scale) * -1.0
    least_error, best = splat(math.inf), (splat(0.0), splat(0.0))
    for trial in range(9 if settings[at.ANCHOR] == at.RANGE else 3):
        # Each moves by 0, 1 and -1.
        sub_scale = to_floats(round_to_words(clamped(wanted_sub_scale + ((trial + 1) % 3 - 1), lowest, highest)))
        minimum = to_floats(round_to_words(clamped(wanted_minimum + ((trial // 3 + 1) % 3 - 1), lowest, highest)))
        step, offset = scale * sub_scale, minimum_scale * minimum * -1.0
        error = line_error(_sums(blocks, group, step, offset), step, offset)
        least_error, best = better(least_error, best, error, (sub_scale, minimum))
    return best


@inline
def _sums(blocks: _Blocks, group: int, step: Floats, offset: Floats) -> Sums:
    """Return a group's `Sums`, with the nearest levels."""
    factor = reciprocal(step)
    weight = total = levels = squares = products = splat(0.0)
    for place in _places(blocks, group):
        value, own_weight = get(blocks.values, place), get(blocks.weights, place)
        level = nearest((value - offset) * factor, blocks.settings, at.LEVELS)
        weighted = own_weight * level
        weight += own_weight
        total += own_weight * value
        levels += weighted
        squares += weighted * level
        products += weighted * value
    return weight, total, levels, squares, products


@inline
def _settle(blocks: _Blocks, group: int, line: Pair, stored: Pair) -> None:
    """List a group's numbers: the codes that its step and offset give, and what is stored for those two."""
    factor, offset = reciprocal(line[0]), line[1]
    for place in _places(blocks, group):
        code = nearest((get(blocks.values, place) - offset) * factor, blocks.settings, at.CODES)
        put(blocks.numbers, place, round_to_words(code))
    put(blocks.numbers, blocks.size * blocks.groups + group, round_to_words(stored[0]))
    put(blocks.numbers, (blocks.size + 1) * blocks.groups + group, round_to_words(stored[1]))


@inline
def _places(blocks: _Blocks, group: int) -> range:
    return range(group * blocks.size, (group + 1) * blocks.size)
