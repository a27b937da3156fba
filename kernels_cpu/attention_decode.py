"""Attention token by token, with the context cut into splits, and their merge. A lane is a column of the head.

This reads far more than it computes. So a task keeps to whole rows of the cache where it can, multiplies keys and
values as it loads them, and asks for the next block meanwhile. Query heads go in bundles of up to four, whose scores
lie side by side: a vector has four keys of four heads. Scratch holds:

    | the offsets of a block's rows, and of the next block's | products [block, 4, 16] | scores [block, 4] | fades |
    | quantized keys and values, widened | each bundle's maxima, and its sums of weights |
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_cpu.arithmetic import exp_below_zero
from kernels_cpu.attention import NO_SCORE, cap, gatherer, inverse
from kernels_cpu.memory import load, store, store_sums
from kernels_cpu.native import Pointer, Task, as_floats, as_longs, inline, local_array, prefetch, share
from kernels_cpu.rows import exponentiate, within_row
from kernels_cpu.simd import max_lanes, max_of_quarters, maximum, pin, splat
from kernels_cpu.sizes import BUNDLE, DECODE_KEYS, LANES, Recipe
from kernels_cpu.target import current_target

_SHORTEST_SPLIT = 128  # keys; a shorter one costs more to merge than it saves
_new_products = local_array(BUNDLE)


class _Block(NamedTuple):
    slots: Pointer
    left: int  # in the split, from this block on
    offsets: Pointer  # of the rows in a cache of floats
    heads: int


class _Rows(NamedTuple):
    """One head's keys or values in a block, and as many to ask for meanwhile."""

    start: Pointer
    offsets: Pointer
    total: int
    cache: Pointer
    coming: Pointer


@inline
def _split_keys(keys: int, split_count: int) -> int:
    return max(_SHORTEST_SPLIT, (keys + split_count - 1) // split_count)


@inline
def _used_splits(keys: int, split_count: int) -> int:
    return max(1, -(-keys // _split_keys(keys, split_count)))


@inline
def _locate(block: _Block, left: int, low: int, high: int, size: int) -> None:
    """Write the offsets of the block's rows, and then those of the next block's heads in the order of memory.

    Each head asks for an equal part of those, so the processor sees a stream and joins in.
    """
    for key in range(min(DECODE_KEYS, left)):
        block.offsets[key] = block.slots[key] * block.heads * size
    coming = block.offsets + DECODE_KEYS
    for key in range(DECODE_KEYS):
        offset = (block.slots[min(DECODE_KEYS + key, left - 1)] * block.heads + low) * size
        for head in range(high - low):
            coming[key * (high - low) + head] = offset + head * size


@inline
def _weigh(scores: Pointer, count: int, running: Pointer, fades: Pointer) -> None:
    """Turn a bundle's scores into weights, and give the factors by which its earlier outputs shrink."""
    old_peaks = peaks = load(running, LANES)
    for at in range(0, BUNDLE * count, LANES):
        peaks = maximum(peaks, within_row(load(scores + at, LANES), BUNDLE * count - at))
    peaks = max_of_quarters(peaks)
    fade = exp_below_zero(old_peaks - peaks)
    sums = load(running + LANES, LANES) * fade
    for at in range(0, BUNDLE * count, LANES):
        weights = exp_below_zero(within_row(load(scores + at, LANES), BUNDLE * count - at) - peaks)
        store(scores + at, weights, LANES)
        sums += weights
    store(running, peaks, LANES)
    store(running + LANES, sums, LANES)
    store(fades, fade, LANES)


def _products(size: int, bundle: int) -> tuple[Any, Any]:
    """Where a bundle has fewer than `bundle` heads, its `last` stands in for the others."""
    vectors = min(-(-size // LANES), 1 << max(1, current_target().spare_vectors // bundle).bit_length() - 1)
    new_totals, is_ragged = local_array(bundle * vectors), size % (vectors * LANES) != 0

    @inline
    def score(scores: Pointer, lanes: Pointer, queries: Pointer, last: int, keys: _Rows, scale: float) -> None:
        for key in range(keys.total):
            row, products = keys.start + keys.offsets[key], _new_products(splat(0.0))
            for column in range(0, size, LANES):
                if column % (2 * LANES) == 0:
                    prefetch(keys.cache + keys.coming[key] + column)
                part = load(row + column, size - column)
                for head in range(bundle):
                    products[head] += part * load(queries + min(head, last) * size + column, size - column)
            for head in range(bundle):
                store(lanes + (key * bundle + head) * LANES, products[head], LANES)
        for key in range(keys.total):  # by itself, since one long chain for each key would stall the processor
            products = _new_products(splat(0.0))
            for head in range(bundle):
                products[head] = load(lanes + (key * bundle + head) * LANES, LANES)
            store_sums(scores + key * BUNDLE, products, scale)

    @inline
    def add_values(outputs: Pointer, stride: int, last: int, fades: Pointer, weights: Pointer, values: _Rows) -> None:
        for column in range(0, size, vectors * LANES):
            totals, left = new_totals(splat(0.0)), size - column if is_ragged else vectors * LANES
            for key in range(values.total):
                row = values.start + values.offsets[key] + column
                for at in range(vectors):
                    if at % 2 == 0:
                        prefetch(values.cache + values.coming[key] + column + at * LANES)
                    part = load(row + at * LANES, left - at * LANES)
                    for head in range(bundle):
                        place = head * vectors + at
                        totals[place] = pin(totals[place] + part * weights[key * BUNDLE + head])
            for head in range(bundle):
                for at in range(vectors if head <= last else 0):
                    output = outputs + head * stride + column + at * LANES
                    earlier = load(output, left - at * LANES) * fades[head]
                    store(output, earlier + totals[head * vectors + at], left - at * LANES)

    return score, add_values


def _row_finder(size: int, recipe: Recipe | None) -> Any:
    """Floats are read where they lie, and blocks are widened first."""
    padded = -(-size // LANES) * LANES
    gather = gatherer(size, padded, recipe)

    def in_place(cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> _Rows:
        return _Rows(cache + head * size, block.offsets, min(DECODE_KEYS, block.left), cache, coming)

    def widened(cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> _Rows:
        gather(spare, cache, head, block.heads, block.slots, min(DECODE_KEYS, block.left), block.left)
        for key in range(DECODE_KEYS):
            block.offsets[key] = key * padded
        return _Rows(spare, block.offsets, min(DECODE_KEYS, block.left), spare, block.offsets)

    return inline(widened if recipe else in_place)


def splits(size: int, recipe: Recipe | None, bundle: int) -> Any:
    """`output` is `[tokens, heads, split_count, size + 2]`: weighted values, the largest score, the weights' sum.

    Where the splits fall depends only on the span, so the result is the same for any number of threads.
    """
    (score, add_values), rows_of = _products(size, bundle), _row_finder(size, recipe)
    widened_floats = DECODE_KEYS * -(-size // LANES) * LANES

    @inline
    def running_of(runnings: Pointer, head: int, group: int) -> tuple[Pointer, int]:
        """Its bundle's maxima and sums, and its first lane in them."""
        member = head % group % bundle
        return runnings + (head - member) * 2 * LANES, member

    @inline
    def begin(states: Pointer, running: Pointer, member: int, sink: float, weight: float) -> None:
        for column in range(0, size, LANES):
            store(states + column, splat(0.0), size - column)
        for lane in range(member, LANES, BUNDLE):
            running[lane], running[LANES + lane] = max(sink, NO_SCORE), weight if lane == member else 0

    @inline
    def end(states: Pointer, running: Pointer, member: int, unused_splits: int) -> None:
        states[size], states[size + 1] = running[member], 0
        for lane in range(member, LANES, BUNDLE):
            states[size + 1] += running[LANES + lane]
        for split in range(1, 1 + unused_splits):
            states[split * (size + 2) + size], states[split * (size + 2) + size + 1] = NO_SCORE, 0

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, key_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int, split_count: int,
    ) -> None:  # fmt: skip
        offsets = as_longs(task.scratch)
        lanes = as_floats(offsets + (1 + key_heads) * DECODE_KEYS)
        scores = lanes + BUNDLE * DECODE_KEYS * LANES
        fades, spare = scores + BUNDLE * DECODE_KEYS, scores + BUNDLE * DECODE_KEYS + LANES
        runnings, heads, stride = spare + 2 * widened_floats, key_heads * group, split_count * (size + 2)
        units = 0  # a unit is one key head in one split that has keys
        for token in range(length[0]):
            units += key_heads * _used_splits(spans[2 * token + 1] - spans[2 * token], split_count)
        own, unit = share(task, units), 0
        for token in range(length[0]):
            first, final = spans[2 * token], spans[2 * token + 1]
            split_keys, used = _split_keys(final - first, split_count), _used_splits(final - first, split_count)
            for split in range(used):
                low, high = max(0, own.start - unit), min(key_heads, own.stop - unit)
                unit += key_heads
                if low >= high:
                    continue
                states, has_sink = output + token * heads * stride + split * (size + 2), has_sinks and split == 0
                for head in range(low * group, high * group):
                    running, member = running_of(runnings, head, group)
                    sink = sinks[head] if has_sink else np.float32(NO_SCORE)
                    begin(states + head * stride, running, member, sink, 1.0 if has_sink else 0.0)
                stop = min(final, first + (split + 1) * split_keys)
                for cursor in range(first + split * split_keys, stop, DECODE_KEYS):
                    block = _Block(table + cursor, stop - cursor, offsets, key_heads)
                    _locate(block, final - cursor, low, high, size)
                    for key_head in range(low, high):
                        coming = offsets + (1 + key_head - low) * DECODE_KEYS
                        key_rows = rows_of(keys, key_head, block, coming, spare)
                        value_rows = rows_of(values, key_head, block, coming, spare + widened_floats)
                        for head in range(key_head * group, (key_head + 1) * group, bundle):
                            last = min(bundle, (key_head + 1) * group - head) - 1
                            score(scores, lanes, q + (token * heads + head) * size, last, key_rows, scale)
                            cap(scores, BUNDLE * key_rows.total, softcap)
                            for member in range(last + 1 if bias_heads else 0):
                                row = bias + (token * bias_heads + (head + member) % bias_heads) * bias_width
                                for key in range(key_rows.total):
                                    scores[key * BUNDLE + member] += row[cursor + key - first]
                            _weigh(scores, key_rows.total, runnings + head * 2 * LANES, fades)
                            add_values(states + head * stride, stride, last, fades, scores, value_rows)
                for head in range(low * group, high * group):
                    running, member = running_of(runnings, head, group)
                    end(states + head * stride, running, member, split_count - used if split == used - 1 else 0)

    return kernel


@inline
def merge(
    task: Task, output: Pointer, parts: Pointer, split_count: int, length: Pointer, heads: int, size: int
) -> None:
    """Join what `splits` gave. There are at most 16 splits, and one without weights may have no values either."""
    weights = as_floats(task.scratch)
    for row in share(task, length[0] * heads):
        states = parts + row * split_count * (size + 2)
        for split in range(split_count):
            weights[split] = states[split * (size + 2) + size]
        exponentiate(weights, LANES, max_lanes(within_row(load(weights, LANES), split_count)))
        total, used = np.float32(0), 0
        for split in range(split_count):
            total += weights[split] * states[split * (size + 2) + size + 1]
            used = split + 1 if states[split * (size + 2) + size + 1] != 0 else used
        for column in range(0, size, LANES):
            merged = splat(0.0)
            for split in range(used):
                merged += load(states + split * (size + 2) + column, size - column) * weights[split]
            store(output + row * size + column, merged * inverse(total), size - column)
