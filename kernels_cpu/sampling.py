"""The kernel of the `sample` op. Nothing is sorted.

It first prepares a row: the adjusted logits, and after them the peak of each block, by which later passes skip most
blocks. Every filter keeps the best so many tokens, so together they are one `limit`: the largest of `sorting`'s keys
that is still in.

Usually a task does both for whole rows, and scratch holds a key for each token and then the prepared row. With many
more threads than rows, the kernel is called twice: all of them prepare blocks in `shared`, and then each row is drawn.
"""

import math

import numpy as np

from kernels_cpu.arithmetic import exp
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_longs, as_words, inline, share
from kernels_cpu.rows import within_row
from kernels_cpu.simd import max_lanes, maximum, splat, sum_lanes, where_less
from kernels_cpu.sizes import DRAW, LANES, LOGIT_BLOCK, PREPARE
from kernels_cpu.sorting import key_of, sink

_SETTINGS, _ADJUSTMENT = 8, 4  # floats in a row of each
_TOKEN = 0x7FFFFFFF  # the bits of a key that hold it
_NO_LIMIT = (1 << 63) - 1


@inline
def _key(logits: Pointer, token: int) -> int:
    """Return a token's sort key, which is smaller for a better token."""
    return key_of(as_words(logits)[token], token, -1)


@inline
def _adjust(logits: Pointer, low: int, high: int, adjustments: Pointer, count: int) -> None:
    for index in range(count):
        token, bias = int(adjustments[_ADJUSTMENT * index]), adjustments[_ADJUSTMENT * index + 1]
        repeat, subtracted = adjustments[_ADJUSTMENT * index + 2], adjustments[_ADJUSTMENT * index + 3]
        if low <= token < high:
            biased = logits[token] + bias
            logits[token] = (biased / repeat if biased > 0 else biased * repeat) - subtracted


@inline
def _mask(logits: Pointer, low: int, high: int, bitmask: Pointer) -> None:
    for start in range(low, high, 32):
        word = bitmask[start >> 5]
        for bit in range(0 if word == -1 else min(32, high - start)):
            if not word >> bit & 1:
                logits[start + bit] = -math.inf


@inline
def _peak(logits: Pointer, width: int) -> np.float32:
    """Return the largest logit, or NaN if any logit is NaN."""
    peaks, faults = splat(-math.inf), splat(0.0)
    for start in range(0, width, LANES):
        values = within_row(load(logits + start, width - start), width - start)
        peaks, faults = maximum(peaks, values), where_less(values, math.inf, faults, math.nan)
    return max_lanes(peaks) + sum_lanes(faults)


@inline
def _next_vector(logits: Pointer, width: int, start: int, least: float) -> int:
    """Return `start`, or if its block has no logit of `least` or more, the start of the next block that has one."""
    while start < width and logits[width + start // LOGIT_BLOCK] < least:
        start = (start // LOGIT_BLOCK + 1) * LOGIT_BLOCK
    return start


@inline
def _keep_best(heap: Pointer, count: int, logits: Pointer, width: int) -> None:
    """Fill the heap with the keys of the `count` best tokens, with the worst of them first."""
    for token in range(count - 1, -1, -1):
        sink(heap, count, token, _key(logits, token))
    start = count // LANES * LANES
    while start < width:
        if max_lanes(load(logits + start, width - start)) > logits[heap[0] & _TOKEN]:
            for token in range(max(count, start), min(width, start + LANES)):
                if _key(logits, token) < heap[0]:
                    sink(heap, count, 0, _key(logits, token))
        start = _next_vector(logits, width, start + LANES, logits[heap[0] & _TOKEN])


@inline
def _collect(keys: Pointer, logits: Pointer, width: int, least: float, limit: int) -> int:
    """List the keys within `limit` whose logit is at least `least`, in order of token, and return their number."""
    count, least = 0, least if limit == _NO_LIMIT else max(least, logits[limit & _TOKEN])
    start = _next_vector(logits, width, 0, least)
    while start < width:
        if max_lanes(load(logits + start, width - start)) >= least:
            for token in range(start, min(width, start + LANES)):
                keys[count] = _key(logits, token)
                count += logits[token] >= least and keys[count] <= limit
        start = _next_vector(logits, width, start + LANES, least)
    return count


@inline
def _mass(keys: Pointer, start: int, stop: int, logits: Pointer, peak: float) -> float:
    total = 0.0
    for index in range(start, stop):
        total += math.exp(logits[keys[index] & _TOKEN] - peak)
    return total


@inline
def _whole_mass(logits: Pointer, width: int, peak: float) -> float:
    total = 0.0
    for start in range(0, width, LANES):
        total += sum_lanes(exp(within_row(load(logits + start, width - start), width - start) - peak))
    return total


@inline
def _nucleus(keys: Pointer, count: int, logits: Pointer, peak: float, wanted: float, limit: int) -> int:
    """Return the first key in order at which the mass reaches `wanted`, or else `limit`. It is a quickselect."""
    start, stop = 0, count
    while start < stop:
        middle, through = (start + stop) // 2, start
        pivot, keys[middle] = keys[middle], keys[stop - 1]
        for index in range(start, stop - 1):
            if keys[index] < pivot:
                keys[index], keys[through] = keys[through], keys[index]
                through += 1
        keys[stop - 1], keys[through] = keys[through], pivot
        mass = _mass(keys, start, through + 1, logits, peak)
        if mass >= wanted:
            limit, stop = pivot, through
        else:
            start, wanted = through + 1, wanted - mass
    return limit


@inline
def _draw(keys: Pointer, count: int, logits: Pointer, peak: float, temperature: float, draw: float) -> int:
    """Draw one of the listed tokens.

    The weights take the place of the first logits. The keys are in order of token, so none is lost too early.
    """
    total, weights = 0.0, logits
    for index in range(count):
        weights[index] = math.exp((logits[keys[index] & _TOKEN] - peak) / temperature)
        total += weights[index]
    passed, wanted = 0.0, draw * total
    for index in range(count - 1):
        passed += weights[index]
        if passed > wanted:
            return int(keys[index] & _TOKEN)
    return int(keys[count - 1] & _TOKEN)


@inline
def _filter_and_draw(keys: Pointer, logits: Pointer, width: int, peak: float, settings: Pointer) -> int:
    top_k, top_p, min_p, temperature, draw = int(settings[0]), settings[1], settings[2], settings[3], settings[4]
    limit, least = _NO_LIMIT, peak + math.log(min_p)
    if temperature <= 0:
        top_k, top_p, temperature = 1, np.float32(1), np.float32(1)
    if 0 < top_k < width:
        _keep_best(keys, top_k, logits, width)
        limit = keys[0]
    if top_p < 1:
        total = _whole_mass(logits, width, peak) if limit == _NO_LIMIT else _mass(keys, 0, top_k, logits, peak)
        # Tokens that would not fill the rest even if all were as likely are outside the nucleus.
        least = max(least, peak + math.log(np.float32((1 - top_p) * total / (2 * width))))
        limit = _nucleus(keys, _collect(keys, logits, width, least, limit), logits, peak, top_p * total, limit)
    return _draw(keys, _collect(keys, logits, width, least, limit), logits, peak, temperature, draw)


@inline
def sample(
    task: Task,
    output: Pointer,
    shared: Pointer,
    x: Pointer,
    all_settings: Pointer,
    adjustments: Pointer,
    bitmasks: Pointer,
    length: Pointer,
    width: int,
    stages: int,
) -> None:
    """Write each row's token, and whether its best logit is finite."""
    keys, blocks = as_longs(task.scratch), (width + LOGIT_BLOCK - 1) // LOGIT_BLOCK
    is_split = stages == PREPARE
    own = share(task, blocks) if is_split else range(blocks)
    low, high = own.start * LOGIT_BLOCK, min(width, own.stop * LOGIT_BLOCK)
    for row in range(length[0]) if is_split else share(task, length[0]):
        settings = all_settings + row * _SETTINGS
        logits = as_floats(keys + width) if stages == PREPARE | DRAW else shared + row * (width + blocks)
        if stages & PREPARE:
            for start in range(low, high, LANES):
                store(logits + start, load(x + row * width + start, high - start), high - start)
            _adjust(logits, low, high, adjustments + int(settings[5]) * _ADJUSTMENT, int(settings[6]))
            if settings[7] >= 0:
                _mask(logits, low, high, bitmasks + int(settings[7]) * ((width + 31) // 32))
            for start in range(low, high, LOGIT_BLOCK):
                logits[width + start // LOGIT_BLOCK] = _peak(logits + start, min(LOGIT_BLOCK, width - start))
        if stages & DRAW:
            peak = _peak(logits + width, blocks)
            is_sound = math.isfinite(peak)
            output[2 * row] = _filter_and_draw(keys, logits, width, peak, settings) if is_sound else 0
            output[2 * row + 1] = is_sound
