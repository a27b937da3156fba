"""Split-K attention for decoding, token by token, and the merge of its splits.

This reads far more than it computes. So a task keeps to whole rows of the cache where it can, multiplies keys and
values as it loads them, and asks for the next block meanwhile. Query heads go in packs of up to four, whose scores
lie side by side: a vector has four keys of four heads. Scratch holds:

    | the offsets of a block's rows, and of the next block's | scores [block, 4] | fades |
    | quantized keys and values, widened | each pack's maxima, and its sums of weights |
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_cpu.arithmetic import exp_below_zero
from kernels_cpu.attention import NO_SCORE, block_stop, cap, gatherer, inverse, merged, splits_of
from kernels_cpu.memory import load, load_quarter, load_quarters, store
from kernels_cpu.native import Pointer, Task, as_floats, as_longs, inline, local_array, prefetch, share
from kernels_cpu.rows import within_row
from kernels_cpu.simd import (
    max_lanes,
    max_of_quarters,
    maximum,
    multiply_add,
    pin,
    splat,
    sum_of_quarters,
    transpose_within_quarters,
)
from kernels_cpu.sizes import BLOCK_KEYS, LANES, PACK, SPLITS, Recipe
from kernels_cpu.target import current_target

_new_products = local_array(PACK)


class _Block(NamedTuple):
    slots: Pointer
    keys: int
    left: int  # in the span, from this block on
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
def _locate(block: _Block, low: int, high: int, size: int) -> None:
    """Write the offsets of the block's rows, and then those of the next block's heads in the order of memory.

    Each head asks for an equal part of those, so the processor sees a stream and joins in.
    """
    for key in range(BLOCK_KEYS):
        block.offsets[key] = block.slots[min(key, block.keys - 1)] * block.heads * size
    coming = block.offsets + BLOCK_KEYS
    for key in range(BLOCK_KEYS):
        offset = (block.slots[min(block.keys + key, block.left - 1)] * block.heads + low) * size
        for head in range(high - low):
            coming[key * (high - low) + head] = offset + head * size


@inline
def _weigh(scores: Pointer, count: int, running: Pointer, fades: Pointer) -> None:
    """Turn a pack's scores into weights, and write the factors by which its earlier outputs shrink."""
    old_peaks = peaks = load(running, LANES)
    for at in range(0, PACK * count, LANES):
        peaks = maximum(peaks, within_row(load(scores + at, LANES), PACK * count - at))
    peaks = max_of_quarters(peaks)
    fade, sums = exp_below_zero(old_peaks - peaks), splat(0.0)
    for at in range(0, PACK * count, LANES):
        weights = exp_below_zero(within_row(load(scores + at, LANES), PACK * count - at) - peaks)
        store(scores + at, weights, LANES)
        sums += weights
    store(running, peaks, LANES)
    store(running + LANES, multiply_add(load(running + LANES, LANES), fade, sum_of_quarters(sums)), LANES)
    store(fades, fade, LANES)


def _products(size: int, value_size: int, pack: int) -> tuple[Any, Any]:
    """Return the functions that score keys and sum values for a pack of heads.

    Where a pack has fewer than `pack` heads, its `last` stands in for the others.
    """
    vectors = min(-(-value_size // LANES), 1 << max(1, current_target().spare_vectors // pack).bit_length() - 1)
    new_totals, is_ragged = local_array(pack * vectors), value_size % (vectors * LANES) != 0
    lines = -(-size // (2 * LANES))  # the prefetches for a row

    @inline
    def score(scores: Pointer, queries: Pointer, last: int, keys: _Rows, scale: float) -> None:
        """Score four keys at a time. A head's vector of products has the four chains of each of them."""
        for key in range(0, keys.total, 4):
            products, offsets = _new_products(splat(0.0)), keys.offsets + key
            for column in range(0, size, LANES):
                for line in range(column // 8, column // 8 + 2):  # row after row, which is the order of memory
                    prefetch(keys.cache + keys.coming[key + line // lines] + line % lines * 2 * LANES)
                for at in range(column, column + LANES, 4):
                    part = load_quarters(keys.start + at, offsets, size - at)
                    for head in range(pack):
                        products[head] += part * load_quarter(queries + min(head, last) * size + at, size - at)
            total = splat(0.0)
            for chain in transpose_within_quarters(products[0], products[1], products[2], products[3]):
                total = multiply_add(chain, scale, total)
            store(scores + key * PACK, total, LANES)

    @inline
    def add_values(outputs: Pointer, stride: int, last: int, fades: Pointer, weights: Pointer, values: _Rows) -> None:
        for column in range(0, value_size, vectors * LANES):
            totals, left = new_totals(splat(0.0)), value_size - column if is_ragged else vectors * LANES
            for key in range(values.total):
                row = values.start + values.offsets[key] + column
                for at in range(vectors):
                    if at % 2 == 0:
                        prefetch(values.cache + values.coming[key] + column + at * LANES)
                    part = load(row + at * LANES, left - at * LANES)
                    for head in range(pack):
                        place = head * vectors + at
                        totals[place] = pin(totals[place] + part * weights[key * PACK + head])
            for head in range(pack):
                for at in range(vectors if head <= last else 0):
                    output = outputs + head * stride + column + at * LANES
                    earlier = load(output, left - at * LANES)
                    store(output, multiply_add(earlier, fades[head], totals[head * vectors + at]), left - at * LANES)

    return score, add_values


def _row_finder(size: int, recipe: Recipe | None, widens: bool) -> Any:
    """Return a function that locates a block's rows. They are read where they lie, or widened first."""
    padded = -(-size // LANES) * LANES
    gather = gatherer(size, padded, recipe)

    def in_place(cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> _Rows:
        return _Rows(cache + head * size, block.offsets, block.keys, cache, coming)

    def widened(cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> _Rows:
        gather(spare, cache, head, block.heads, block.slots, block.keys, block.left)
        for key in range(BLOCK_KEYS):
            block.offsets[key] = min(key, block.keys - 1) * padded
        return _Rows(spare, block.offsets, block.keys, spare, block.offsets)

    return inline(widened if widens else in_place)


def splits(size: int, latent_size: int, key_recipe: Recipe | None, value_recipe: Recipe | None, pack: int) -> Any:
    """Return the kernel that attends within each split.

    `output` is `[tokens, heads, SPLITS, value size + 2]`: weighted values, the largest score, and the weights' sum.
    """
    value_size = latent_size or size
    score, add_values = _products(size, value_size, pack)
    # Keys and values share their offsets, so floats are widened too if the others are blocks.
    finders = {x: _row_finder(size, x, bool(key_recipe or value_recipe)) for x in {key_recipe, value_recipe}}
    keys_of, values_of = finders[key_recipe], finders[value_recipe]
    widened_floats = BLOCK_KEYS * -(-size // LANES) * LANES

    @inline
    def own_rows(key_rows: _Rows, cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> Any:
        return values_of(cache, head, block, coming, spare + widened_floats)

    @inline
    def same_rows(key_rows: _Rows, cache: Pointer, head: int, block: _Block, coming: Pointer, spare: Pointer) -> _Rows:
        return key_rows

    values_beside = same_rows if latent_size else own_rows

    @inline
    def running_of(runnings: Pointer, head: int, group: int) -> tuple[Pointer, int]:
        """Its pack's maxima and sums, and its first lane in them."""
        member = head % group % pack
        return runnings + (head - member) * 2 * LANES, member

    @inline
    def begin(states: Pointer, running: Pointer, member: int, sink: float, weight: float) -> None:
        for column in range(0, value_size, LANES):
            store(states + column, splat(0.0), value_size - column)
        for lane in range(member, LANES, PACK):
            running[lane], running[LANES + lane] = max(sink, NO_SCORE), weight

    @inline
    def end(states: Pointer, running: Pointer, member: int, unused_splits: int) -> None:
        states[value_size], states[value_size + 1] = running[member], running[LANES + member]
        for split in range(1, 1 + unused_splits):
            states[split * (value_size + 2) + value_size + 1] = 0

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, kv_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int, row_length: int, copies: int,
    ) -> None:  # fmt: skip
        offsets = as_longs(task.scratch)
        scores = as_floats(offsets + (1 + kv_heads) * BLOCK_KEYS)
        fades, spare = scores + PACK * BLOCK_KEYS, scores + PACK * BLOCK_KEYS + LANES
        runnings, heads, stride = spare + 2 * widened_floats, kv_heads * group, SPLITS * (value_size + 2)
        units = 0  # a unit is one KV head in one split that has keys
        for token in range(length[0]):
            units += kv_heads * splits_of(spans + 2 * token, row_length).used
        own, unit = share(task, units), 0
        for token in range(length[0]):
            first, final = spans[2 * token], spans[2 * token + 1]
            origin, split_keys, used = splits_of(spans + 2 * token, row_length)
            for split in range(used):
                low, high = max(0, own.start - unit), min(kv_heads, own.stop - unit)
                unit += kv_heads
                if low >= high:
                    continue
                states = output + token * heads * stride + split * (value_size + 2)
                has_sink = has_sinks and split == 0
                for head in range(low * group, high * group):
                    running, member = running_of(runnings, head, group)
                    sink = sinks[head] if has_sink else np.float32(NO_SCORE)
                    begin(states + head * stride, running, member, sink, 1.0 if has_sink else 0.0)
                lowest = low // copies
                cursor, stop = max(first, origin + split * split_keys), min(final, origin + (split + 1) * split_keys)
                while cursor < stop:
                    count = min(stop, block_stop(cursor, first, row_length)) - cursor
                    block = _Block(table + cursor, count, final - cursor, offsets, kv_heads // copies)
                    _locate(block, lowest, (high - 1) // copies + 1, size)
                    for kv_head in range(low, high):
                        stored = kv_head // copies
                        coming = offsets + (1 + stored - lowest) * BLOCK_KEYS
                        key_rows = keys_of(keys, stored, block, coming, spare)
                        value_rows = values_beside(key_rows, values, stored, block, coming, spare)
                        for head in range(kv_head * group, (kv_head + 1) * group, pack):
                            last = min(pack, (kv_head + 1) * group - head) - 1
                            score(scores, q + (token * heads + head) * size, last, key_rows, scale)
                            cap(scores, PACK * count, softcap)
                            for member in range(last + 1 if bias_heads else 0):
                                row = bias + (token * bias_heads + (head + member) % bias_heads) * bias_width
                                for key in range(count):
                                    scores[key * PACK + member] += row[
                                        max(0, cursor + key - max(first, final - bias_width))
                                    ]
                            _weigh(scores, count, runnings + head * 2 * LANES, fades)
                            add_values(states + head * stride, stride, last, fades, scores, value_rows)
                    cursor += count
                for head in range(low * group, high * group):
                    running, member = running_of(runnings, head, group)
                    end(states + head * stride, running, member, SPLITS - used if split == used - 1 else 0)

    return kernel


@inline
def merge(task: Task, output: Pointer, parts: Pointer, length: Pointer, heads: int, size: int) -> None:
    """Merge what `splits` gave, in order. A split without weights may have no values either."""
    for row in share(task, length[0] * heads):
        totals, peaks, sums = output + row * size, splat(NO_SCORE), splat(0.0)
        for column in range(0, size, LANES):
            store(totals + column, splat(0.0), size - column)
        for split in range(SPLITS):
            state = parts + (row * SPLITS + split) * (size + 2)
            if state[size + 1] == 0:
                continue
            peaks, sums, old_factor, factor = merged(peaks, sums, splat(state[size]), splat(state[size + 1]))
            for column in range(0, size, LANES):
                old, new = load(totals + column, size - column), load(state + column, size - column)
                store(totals + column, multiply_add(old, old_factor, new * factor), size - column)
        scale = inverse(max_lanes(sums))
        for column in range(0, size, LANES):
            store(totals + column, load(totals + column, size - column) * scale, size - column)
