"""Flash attention through a slot table, compiled for one head size and one type of cache.

Both kernels gather a block of keys and values into float32 scratch, use it for every query head that shares the key
head, and keep a running maximum, so that no row of scores is ever whole. Scratch holds, in floats:

    | keys [block, padded] | values [block, padded] | scores [block, 16] | the state of each query head |

A softcap of zero means none. So does a bias with no heads; any other is `[tokens, its heads, bias_width]`. A head's
sink is the running maximum that it starts from, with a weight of one.
"""

import math
from typing import Any

import numpy as np

from kernels_cpu.arithmetic import exp, four_rows, four_zeros, lane_products, tanh
from kernels_cpu.decoder import row_decoder
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, pick, prefetch, share
from kernels_cpu.rows import exponentiate, within_row
from kernels_cpu.simd import max_lanes, maximum, splat, sum_lanes, where_less
from kernels_cpu.sizes import KEY_BLOCK, LANES, SLICE, Recipe

# The running maximum before any key. It is finite, since the difference of two infinities is NaN.
_NO_SCORE = -1e30
_SHORTEST_SPLIT = 128  # keys; a shorter one costs more to merge than it saves
_KEYS_AHEAD = 8


def _gatherer(size: int, padded: int, recipe: Recipe | None) -> Any:
    """Without a recipe, the cache's pointer has its float type."""
    if recipe:
        decode, block_bytes = row_decoder(recipe, is_tiled=False), sum(width for _, width in recipe.cells)
        head_stride = size // SLICE * block_bytes

        def widen(target: Pointer, row: Pointer, coming: Pointer) -> None:
            for index in range(size // SLICE):
                prefetch(coming + index * block_bytes)
                low, high = decode(row + index * block_bytes, 0, 0)
                store(target + index * SLICE, low, LANES)
                store(target + index * SLICE + LANES, high, LANES)
    else:
        head_stride = size

        def widen(target: Pointer, row: Pointer, coming: Pointer) -> None:
            for column in range(0, size, LANES):
                prefetch(coming + column)
                store(target + column, load(row + column, size - column), LANES)

    widen_row = inline(widen)

    @inline
    def gather(block: Pointer, cache: Pointer, head: int, heads: int, slots: Pointer, count: int, left: int) -> None:
        """Widen `count` rows of one head, of the `left` that are still to come."""
        first, stride = cache + head * head_stride, heads * head_stride
        for key in range(count):
            coming = first + slots[min(key + _KEYS_AHEAD, left - 1)] * stride
            widen_row(block + key * padded, first + slots[key] * stride, coming)

    return gather


@inline
def _cap(scores: Pointer, count: int, softcap: float) -> None:
    for at in range(0, count if softcap else 0, LANES):
        store(scores + at, tanh(load(scores + at, count - at) / softcap) * softcap, count - at)


@inline
def _inverse(total: np.float32) -> np.float32:
    """A token that sees no key gets zeros."""
    return np.float32(0) if total == 0 else np.float32(1) / total


@inline
def _next_run(spans: Pointer, tokens: int, cursor: int) -> tuple[int, int]:
    """The first run of the table from `cursor` on that any of the tokens sees. It is empty if there is none."""
    start = stop = 1 << 62
    for token in range(tokens):
        if spans[2 * token + 1] > cursor:
            first = max(spans[2 * token], cursor)
            if first < start or (first == start and spans[2 * token + 1] > stop):
                start, stop = first, spans[2 * token + 1]
    return start, stop


def many_tokens(size: int, recipe: Recipe | None) -> Any:
    """For prefill. A lane is a token, so the softmax needs no step across lanes and both products are one GEMM.

    A head's state is its queries `[padded, 16]`, its outputs `[padded, 16]`, its maxima and its sums of weights.
    """
    padded = -(-size // LANES) * LANES
    gather = _gatherer(size, padded, recipe)
    outputs_at, peaks_at, sums_at, state_size = (
        LANES * at for at in (padded, 2 * padded, 2 * padded + 1, 2 * padded + 2)
    )

    @inline
    def score(scores: Pointer, state: Pointer, keys: Pointer, count: int) -> None:
        for key in range(0, count, 4):
            products = lane_products(four_zeros(), state, size, four_rows(keys + key * padded, padded, count - key), 1)
            for member in range(4):
                store(scores + (key + member) * LANES, pick(products, member), LANES)

    @inline
    def add_bias(scores: Pointer, bias: Pointer, token_stride: int, bounds: Pointer, cursor: int, count: int) -> None:
        for lane in range(LANES):
            for key in range(max(cursor, bounds[lane]), min(cursor + count, bounds[LANES + lane])):
                scores[(key - cursor) * LANES + lane] += bias[lane * token_stride + key - bounds[lane]]

    @inline
    def attend(state: Pointer, scores: Pointer, values: Pointer, bounds: Pointer, cursor: int, count: int) -> None:
        starts, stops = load(bounds, LANES), load(bounds + LANES, LANES)
        old_peaks = peaks = load(state + peaks_at, LANES)
        for key in range(count):
            score = where_less(cursor + key, stops, load(scores + key * LANES, LANES), -math.inf)
            score = where_less(cursor + key, starts, -math.inf, score)
            store(scores + key * LANES, score, LANES)
            peaks = maximum(peaks, score)
        fade = exp(old_peaks - peaks)
        sums = load(state + sums_at, LANES) * fade
        for key in range(count):
            weights = exp(load(scores + key * LANES, LANES) - peaks)
            store(scores + key * LANES, weights, LANES)
            sums += weights
        store(state + peaks_at, peaks, LANES)
        store(state + sums_at, sums, LANES)
        # Zero times another sequence's NaN is NaN, so a token that sees none of this block takes nothing from it.
        sees = where_less(cursor, stops, where_less(starts, cursor + count, 1.0, 0.0), 0.0)
        for column in range(0, size, 4):
            products = lane_products(four_zeros(), scores, count, four_rows(values + column, 1, 4), padded)
            for member in range(4):
                outputs = state + outputs_at + (column + member) * LANES
                store(outputs, load(outputs, LANES) * fade + where_less(0.0, sees, pick(products, member), 0.0), LANES)

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, key_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int,
    ) -> None:  # fmt: skip
        key_block = as_floats(task.scratch)
        value_block, scores = key_block + KEY_BLOCK * padded, key_block + 2 * KEY_BLOCK * padded
        states = scores + KEY_BLOCK * LANES
        bounds = as_words(states + group * state_size)
        tiles = (length[0] + LANES - 1) // LANES
        for unit in share(task, tiles * key_heads):
            # The last tokens see the most keys. They go first, so that the short tasks even out the end.
            first, key_head = (tiles - 1 - unit // key_heads) * LANES, unit % key_heads
            tokens, token_stride = min(LANES, length[0] - first), key_heads * group * size
            origin = first * token_stride + key_head * group * size
            for at in range(0, group * state_size, LANES):
                store(states + at, splat(_NO_SCORE if at % state_size == peaks_at else 0.0), LANES)
            for head in range(group if has_sinks else 0):
                store(
                    states + head * state_size + peaks_at, splat(max(sinks[key_head * group + head], _NO_SCORE)), LANES
                )
                store(states + head * state_size + sums_at, splat(1.0), LANES)
            for lane in range(LANES):
                bounds[lane] = spans[2 * (first + lane)] if lane < tokens else 0
                bounds[LANES + lane] = spans[2 * (first + lane) + 1] if lane < tokens else 0
            for lane in range(tokens):
                for head in range(group):
                    row = q + origin + lane * token_stride + head * size
                    for column in range(size):
                        states[head * state_size + column * LANES + lane] = row[column] * scale

            cursor, stop = _next_run(spans + 2 * first, tokens, 0)
            while cursor < stop:
                count = min(KEY_BLOCK, stop - cursor)
                gather(key_block, keys, key_head, key_heads, table + cursor, count, stop - cursor)
                gather(value_block, values, key_head, key_heads, table + cursor, count, stop - cursor)
                for head in range(group):
                    score(scores, states + head * state_size, key_block, count)
                    _cap(scores, count * LANES, softcap)
                    if bias_heads:
                        bias_row = bias + (first * bias_heads + (key_head * group + head) % bias_heads) * bias_width
                        add_bias(scores, bias_row, bias_heads * bias_width, bounds, cursor, count)
                    attend(states + head * state_size, scores, value_block, bounds, cursor, count)
                cursor, stop = _next_run(spans + 2 * first, tokens, cursor + count)

            for lane in range(tokens):
                for head in range(group):
                    state, row = states + head * state_size + lane, output + origin + lane * token_stride + head * size
                    inverse = _inverse(state[sums_at])
                    for column in range(size):
                        row[column] = state[outputs_at + column * LANES] * inverse

    return kernel


def splits(size: int, recipe: Recipe | None) -> Any:
    """For decode. A lane is a column of the head, and a head's state is its row of the output.

    `output` is `[tokens, heads, split_count, size + 2]`: the weighted sum of values, the largest score, and the sum of
    weights. Where the splits fall depends only on the span, so the result is the same for any number of threads.
    """
    padded = -(-size // LANES) * LANES
    gather = _gatherer(size, padded, recipe)

    @inline
    def score(scores: Pointer, query: Pointer, keys: Pointer, count: int, scale: float) -> None:
        for key in range(count):
            products = splat(0.0)
            for column in range(0, size, LANES):
                products += load(keys + key * padded + column, LANES) * load(query + column, size - column)
            scores[key] = sum_lanes(products) * scale

    @inline
    def attend(state: Pointer, scores: Pointer, values: Pointer, count: int) -> None:
        peaks = splat(state[size])
        for key in range(0, count, LANES):
            peaks = maximum(peaks, within_row(load(scores + key, LANES), count - key))
        peak = max_lanes(peaks)
        fade = max_lanes(exp(splat(state[size] - peak)))
        state[size] = peak
        state[size + 1] = state[size + 1] * fade + exponentiate(scores, count, peak)
        for column in range(0, size, LANES):
            first, second, third, fourth = four_zeros()
            for key in range(0, count - 3, 4):
                here = values + key * padded + column
                first += load(here, LANES) * scores[key]
                second += load(here + padded, LANES) * scores[key + 1]
                third += load(here + 2 * padded, LANES) * scores[key + 2]
                fourth += load(here + 3 * padded, LANES) * scores[key + 3]
            for key in range(count // 4 * 4, count):
                first += load(values + key * padded + column, LANES) * scores[key]
            earlier = load(state + column, size - column) * fade
            store(state + column, earlier + (first + second) + (third + fourth), size - column)

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, key_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int, split_count: int,
    ) -> None:  # fmt: skip
        key_block, head_stride = as_floats(task.scratch), split_count * (size + 2)
        value_block, scores = key_block + KEY_BLOCK * padded, key_block + 2 * KEY_BLOCK * padded
        # Short contexts use only the first splits, so tasks take units in turn and not in runs.
        unit = task.number
        while unit < length[0] * split_count * key_heads:
            token, split, key_head = (
                unit // (split_count * key_heads),
                unit // key_heads % split_count,
                unit % key_heads,
            )
            start, stop = spans[2 * token], spans[2 * token + 1]
            split_keys = max(_SHORTEST_SPLIT, (stop - start + split_count - 1) // split_count)
            start, stop = start + split * split_keys, min(stop, start + (split + 1) * split_keys)
            first_head = (token * key_heads + key_head) * group
            states = output + first_head * head_stride + split * (size + 2)
            for head in range(group):
                for column in range(0, size, LANES):
                    store(states + head * head_stride + column, splat(0.0), size - column)
                has_sink = has_sinks and split == 0
                sink = sinks[key_head * group + head] if has_sink else _NO_SCORE
                states[head * head_stride + size] = max(sink, _NO_SCORE)
                states[head * head_stride + size + 1] = 1 if has_sink else 0
            for cursor in range(start, stop, KEY_BLOCK):
                count = min(KEY_BLOCK, stop - cursor)
                gather(key_block, keys, key_head, key_heads, table + cursor, count, stop - cursor)
                gather(value_block, values, key_head, key_heads, table + cursor, count, stop - cursor)
                for head in range(group):
                    score(scores, q + (first_head + head) * size, key_block, count, scale)
                    _cap(scores, count, softcap)
                    if bias_heads:
                        bias_row = bias + (token * bias_heads + (key_head * group + head) % bias_heads) * bias_width
                        for key in range(count):
                            scores[key] += bias_row[cursor + key - spans[2 * token]]
                    attend(states + head * head_stride, scores, value_block, count)
            unit += task.parts

    return kernel


@inline
def merge(
    task: Task, output: Pointer, parts: Pointer, split_count: int, length: Pointer, heads: int, size: int
) -> None:
    """Join what `splits` gave. There are at most 16 splits."""
    weights = as_floats(task.scratch)
    for row in share(task, length[0] * heads):
        states = parts + row * split_count * (size + 2)
        for split in range(split_count):
            weights[split] = states[split * (size + 2) + size]
        exponentiate(weights, split_count, max_lanes(within_row(load(weights, split_count), split_count)))
        total = np.float32(0)
        for split in range(split_count):
            total += weights[split] * states[split * (size + 2) + size + 1]
        for column in range(0, size, LANES):
            merged = splat(0.0)
            for split in range(split_count):
                merged += load(states + split * (size + 2) + column, size - column) * weights[split]
            store(output + row * size + column, merged * _inverse(total), size - column)
