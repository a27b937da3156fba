"""The kernel that quantizes a matrix with error feedback, by the method of `gpullm.quant.feedback`.

Sixteen rows are rounded at once, one to a lane. A place is a column's turn in the rounding order, and a unit is what
is rounded at once: one value, or the eight that a grid format's signs cover.
"""

import math
from typing import Any, NamedTuple

from kernels_cpu import encoding_tables as at
from kernels_cpu.encoding_steps import (
    Pair,
    better,
    clamped,
    common_scale,
    ends_of,
    fitted_line,
    get,
    larger_magnitude,
    lesser,
    line_error,
    nearest,
    pack,
    put,
    reciprocal,
)
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, share
from kernels_cpu.simd import Floats, magnitude, round_to_words, splat, to_floats, where_less
from kernels_cpu.sizes import LANES
from kernels_cpu.small_floats import bit_field, to_e8m0, to_half


class _Band(NamedTuple):
    settings: Pointer
    grid: Pointer
    size: int  # of a group
    columns: int
    costs: Pointer
    feedback: Pointer
    has_feedback: int
    # The rest are vectors. These two have one for each place.
    values: Pointer  # less the feedback of the groups that are done
    errors: Pointer
    # These have one for each place of a group.
    trial: Pointer
    levels: Pointer
    codes: Pointer
    distances: Pointer  # for the search of a grid


def band(has_grid: bool) -> Any:
    """Return the kernel that quantizes a band of columns. `output` and `x` start at its first column."""
    unit, round_unit = (at.GRID_UNIT, _round_to_grid) if has_grid else (1, _round_to_levels)

    @inline
    def refitted(band: _Band, first: int, origin: Floats, span: Floats, target: int) -> tuple[Floats, Pair]:
        """Round a group with its ends on a target, and return the error and the line that fits those levels best."""
        low, high = band.settings[at.TARGETS + 2 * target], band.settings[at.TARGETS + 2 * target + 1]
        step, values = span / (high - low), band.values + first * LANES
        factor, offset = reciprocal(step), origin - step * low
        for place in range(0, band.size, unit):
            round_unit(band, values, band.costs + first, place, (factor, offset), False)
        weight = total = levels = squares = products = splat(0.0)
        for place in range(band.size):
            cost, value, level = splat(band.costs[first + place]), get(values, place), get(band.levels, place)
            weight += cost
            total += cost * value
            levels += cost * level
            squares += cost * level * level
            products += cost * level * value
        sums = weight, total, levels, squares, products
        step, offset = fitted_line(sums, band.settings)
        return line_error(sums, step, offset), (step, offset)

    @inline
    def common_scales(band: _Band, start: int) -> tuple[Pair, Pair]:
        """Return the bits and the value of a block's scale, and those of its minimums' scale."""
        settings = band.settings
        largest_step = largest_minimum = splat(0.0)
        if not settings[at.LARGEST_SUB_SCALE]:
            return (largest_step, largest_step), (largest_step, largest_step)
        for group in range(int(settings[at.VALUES]) // band.size):
            first = start + group * band.size
            origin, span, _, _ = ends_of(band.values + first * LANES, band.size, settings)
            least_error, best = splat(math.inf), (span, origin)
            for target in range(int(settings[at.TARGET_COUNT])):
                error, line = refitted(band, first, origin, span, target)
                least_error, best = better(least_error, best, error, line)
            largest_step = larger_magnitude(largest_step, best[0])
            largest_minimum = larger_magnitude(largest_minimum, best[1] * -1.0)
        largest = settings[at.LARGEST_SUB_SCALE]
        return common_scale(largest_step / largest), common_scale(largest_minimum / largest)

    @inline
    def rounded(band: _Band, first: int, line: Pair, wants_codes: bool) -> Floats:
        """Round a group with the feedback within it, keep its errors, and return their cost."""
        (step, offset), total, factor = line, splat(0.0), reciprocal(line[0])
        for place in range(band.size):
            put(band.trial, place, get(band.values, first + place))
        for place in range(band.size):
            if place % unit == 0:
                round_unit(band, band.trial, band.costs + first, place, (factor, offset), wants_codes)
            error = get(band.trial, place) - (get(band.levels, place) * step + offset)
            put(band.errors, first + place, error)
            total += error * error * band.costs[first + place]
            shares = band.feedback + (first + place) * band.columns + first
            for later in range(place + 1, band.size * band.has_feedback):
                put(band.trial, later, get(band.trial, later) - error * shares[later])
        return total

    @inline
    def round_group(band: _Band, first: int, scales: Pair) -> Pair:
        """Round a group with the best of the targets' lines, and return what is stored for its step and offset."""
        origin, span, _, _ = ends_of(band.values + first * LANES, band.size, band.settings)
        least_error, best = splat(math.inf), (span, origin)
        for target in range(int(band.settings[at.TARGET_COUNT])):
            wanted = refitted(band, first, origin, span, target)[1]
            error = rounded(band, first, _storable(band.settings, wanted, scales, has_grid)[0], False)
            least_error, best = better(least_error, best, error, wanted)
        line, stored = _storable(band.settings, best, scales, has_grid)
        rounded(band, first, line, True)
        return stored

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, rows: int, row_length: int, columns: int, order: Pointer,
        costs: Pointer, feedback: Pointer, has_feedback: int, settings: Pointer, packing: Pointer, grid: Pointer,
    ) -> None:  # fmt: skip
        width, size, block_bytes = int(settings[at.VALUES]), int(settings[at.GROUP]), int(settings[at.BYTES])
        groups, row_bytes = width // size, row_length // width * block_bytes
        values, numbers = as_floats(task.scratch), as_words(task.scratch) + 2 * columns * LANES
        trial, run = as_floats(numbers) + (width + 2 * groups + 3) * LANES, size * LANES
        vectors = values, values + columns * LANES, trial, trial + run, trial + 2 * run, trial + 3 * run
        band = _Band(settings, grid, size, columns, costs, feedback, has_feedback, *vectors)
        for batch in share(task, (rows + LANES - 1) // LANES):
            top, count = batch * LANES, min(LANES, rows - batch * LANES)
            for lane in range(LANES):
                row = x + (top + min(lane, count - 1)) * row_length
                for place in range(columns):
                    values[place * LANES + lane] = row[order[place]]
            for block in range(columns // width):
                start = block * width
                _feed(band, range(start), start, width)
                scale, minimum_scale = common_scales(band, start)
                put(numbers, width + 2 * groups, round_to_words(scale[0]))
                put(numbers, width + 2 * groups + 1, round_to_words(minimum_scale[0]))
                for group in range(groups):
                    first = start + group * size
                    _feed(band, range(start, first), first, size)
                    step, minimum = round_group(band, first, (scale[1], minimum_scale[1]))
                    put(numbers, width + order[first] % width // size, round_to_words(step))
                    put(numbers, width + groups + order[first] % width // size, round_to_words(minimum))
                    for place in range(size):
                        put(numbers, order[first + place] % width, round_to_words(get(band.codes, place)))
                blocks = output + top * row_bytes + order[start] // width * block_bytes
                pack(blocks, row_bytes, count, settings, packing, numbers)

    return kernel


@inline
def _feed(band: _Band, done: range, first: int, count: int) -> None:
    """Subtract from so many values their shares of the errors at the places that are `done`."""
    for place in range(first, first + count * band.has_feedback, 4):
        values, shares, row = band.values + place * LANES, band.feedback + place * band.columns, band.columns
        a, b, c, d = get(values, 0), get(values, 1), get(values, 2), get(values, 3)
        for earlier in done:
            error = get(band.errors, earlier)
            a -= error * shares[earlier]
            b -= error * shares[earlier + row]
            c -= error * shares[earlier + 2 * row]
            d -= error * shares[earlier + 3 * row]
        put(values, 0, a)
        put(values, 1, b)
        put(values, 2, c)
        put(values, 3, d)


@inline
def _storable(settings: Pointer, wanted: Pair, scales: Pair, is_odd: bool) -> tuple[Pair, Pair]:
    """Return the nearest step and offset that the format has, and the numbers that it stores for them."""
    if not settings[at.LARGEST_SUB_SCALE]:
        step = to_e8m0(wanted[0] * math.sqrt(2)) if settings[at.SCALE_TYPE] == at.E8M0 else to_half(wanted[0])
        offset = to_half(wanted[1])
        return (step[1], offset[1]), (step[0], offset[0])
    lowest, highest = settings[at.LOWEST_SUB_SCALE], settings[at.HIGHEST_SUB_SCALE]
    sub_scale = clamped(wanted[0] * reciprocal(scales[0]), lowest, highest)
    if is_odd:
        half = _whole(sub_scale * 0.5 - 0.5)
        return (scales[0] * (half * 2.0 + 1.0), splat(0.0)), (half, splat(0.0))
    sub_scale, minimum = _whole(sub_scale), _whole(clamped(wanted[1] * reciprocal(scales[1]) * -1.0, lowest, highest))
    return (scales[0] * sub_scale, scales[1] * minimum * -1.0), (sub_scale + settings[at.SUB_SCALE_ZERO], minimum)


@inline
def _round_to_levels(
    band: _Band, values: Pointer, costs: Pointer, place: int, inverse: Pair, wants_codes: bool
) -> None:
    position = (get(values, place) - inverse[1]) * inverse[0]
    put(band.levels, place, nearest(position, band.settings, at.LEVELS))
    if wants_codes:
        put(band.codes, place, nearest(position, band.settings, at.CODES))


@inline
def _round_to_grid(band: _Band, values: Pointer, costs: Pointer, first: int, inverse: Pair, wants_codes: bool) -> None:
    """Round a unit to its nearest points. A value's code is twice its point's index, plus one if it is negative."""
    grid, zero = band.grid, splat(0.0)
    minuses, cheapest, least_cost = zero, zero, splat(math.inf)
    for place in range(first, first + at.GRID_UNIT):
        minuses += where_less(get(values, place), 0.0, 1.0, 0.0)
        cost = magnitude(get(values, place)) * costs[place]
        cheapest, least_cost = where_less(cost, least_cost, float(place), cheapest), lesser(cost, least_cost)
    # Where the number of minuses must be even and is not, the value that loses least by it gets the wrong sign.
    flipped = where_less(bit_field(round_to_words(minuses), 0, grid[at.HAS_PARITY]), 0.5, -1.0, cheapest)
    for place in range(first, first + at.GRID_UNIT):
        sign = where_less(get(values, place), 0.0, -1.0, 1.0)
        sign = where_less(magnitude(flipped - place), 0.5, sign * -1.0, sign)
        put(band.levels, place, get(values, place) * sign * inverse[0])
        put(band.codes, place, sign)
    size, magnitudes = grid[at.POINT_SIZE], as_floats(grid + grid[at.MAGNITUDES])
    for part in range(at.GRID_UNIT // size):
        start = first + part * size
        index = _nearest_point(band, band.levels + start * LANES, costs + start)
        put(band.distances, 0, index)
        for lane in range(LANES):
            point = magnitudes + int(band.distances[lane]) * size
            for place in range(size):
                band.levels[(start + place) * LANES + lane] = point[place]
        for place in range(start, start + size):
            sign = get(band.codes, place)
            put(band.levels, place, get(band.levels, place) * sign)
            put(band.codes, place, index * 2.0 + where_less(sign, 0.0, 1.0, 0.0))


@inline
def _nearest_point(band: _Band, positions: Pointer, costs: Pointer) -> Floats:
    """Return the index of the nearest point. Points share their halves, so each half's distance is computed once."""
    grid = band.grid
    size, count = grid[at.POINT_SIZE] // 2, grid[at.HALF_COUNT]
    halves, pairs = as_floats(grid + grid[at.HALVES]), grid + grid[at.PAIRS]
    for side in range(2):
        for half in range(count):
            total = splat(0.0)
            for place in range(size):
                difference = get(positions, side * size + place) - halves[half * size + place]
                total += difference * difference * costs[side * size + place]
            put(band.distances, side * count + half, total)
    least, best = splat(math.inf), splat(0.0)
    for point in range(grid[at.POINT_COUNT]):
        distance = get(band.distances, pairs[2 * point]) + get(band.distances, count + pairs[2 * point + 1])
        least, best = lesser(distance, least), where_less(distance, least, float(point), best)
    return best


@inline
def _whole(x: Floats) -> Floats:
    return to_floats(round_to_words(x))
