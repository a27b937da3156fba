"""Flash attention for a prefill. A lane is a token, so the softmax needs no step across lanes.

Both matmuls are then one small GEMM on float32 scratch. Reading a block of keys and values costs as much as using it
once, so where few query heads share it, a task has several tiles of 16 tokens. Scratch holds:

    | keys [block, padded] | values [block, padded] | scores [block, 16] | each tile's and head's state | `_Lanes` |
"""

import math
from typing import Any, NamedTuple

from kernels_cpu.arithmetic import exp_below_zero
from kernels_cpu.attention import NO_SCORE, block_stop, cap, gatherer, inverse, merged, splits_of
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, local_array, share
from kernels_cpu.simd import (
    Floats,
    Words,
    max_lanes,
    maximum,
    multiply_add,
    splat,
    transpose_quarters,
    transpose_within_quarters,
    where_less,
)
from kernels_cpu.sizes import BLOCK_KEYS, LANES, Recipe
from kernels_cpu.target import current_target

_WIDTH = current_target().spare_vectors
_new_totals = local_array(_WIDTH)

_Rows = tuple[int, int, Pointer, int, int]
"""A block's KV head, the number of those, its slots, their number, and the number that are still to come."""


class _Lanes(NamedTuple):
    """The place of each of a task's tokens in the slot table. Each field points to a word for each lane."""

    starts: Pointer
    stops: Pointer
    split_stops: Pointer  # of the split that it is in
    split_keys: Pointer
    is_due: Pointer  # whether that split has just ended


@inline
def _add_products(totals: Pointer, vectors: Pointer, indexes: range, scalars: Pointer, step: int, apart: int) -> None:
    """Compute `totals[j] += vectors[i] * scalars[i * step + j * apart]`.

    Totals that nobody wants read spare scratch.
    """
    for index in indexes:
        vector = load(vectors + index * LANES, LANES)
        for member in range(_WIDTH):
            totals[member] += vector * scalars[index * step + member * apart]


@inline
def _transpose(tile: Pointer) -> None:
    """Transpose 16 by 16 floats in place."""
    for first in range(0, LANES * LANES, 4 * LANES):
        rows = tile + first
        a, b, c, d = load(rows, LANES), load(rows + 16, LANES), load(rows + 32, LANES), load(rows + 48, LANES)
        for at, vector in enumerate(transpose_within_quarters(a, b, c, d)):
            store(rows + at * LANES, vector, LANES)
    for first in range(0, 4 * LANES, LANES):
        rows = tile + first
        a, b, c, d = load(rows, LANES), load(rows + 64, LANES), load(rows + 128, LANES), load(rows + 192, LANES)
        for at, vector in enumerate(transpose_quarters(a, b, c, d)):
            store(rows + at * 4 * LANES, vector, LANES)


@inline
def _lanes_of(words: Pointer, width: int, spans: Pointer, tokens: int, row_length: int) -> _Lanes:
    lanes = _Lanes(words, words + width, words + 2 * width, words + 3 * width, words + 4 * width)
    for lane in range(width):
        lanes.starts[lane] = lanes.stops[lane] = lanes.is_due[lane] = 0
    for lane in range(tokens):
        lanes.starts[lane], lanes.stops[lane] = spans[2 * lane], spans[2 * lane + 1]
        start, keys, _ = splits_of(spans + 2 * lane, row_length)
        lanes.split_stops[lane], lanes.split_keys[lane] = start + keys, keys
    return lanes


@inline
def _from_lane(lanes: _Lanes, at: int) -> _Lanes:
    return _Lanes(lanes.starts + at, lanes.stops + at, lanes.split_stops + at, lanes.split_keys + at, lanes.is_due + at)


@inline
def _sees(lanes: _Lanes, cursor: int, count: int) -> Floats:
    """Return 1 for the tokens of a tile that see any of a block's keys, and 0 for the others."""
    starts, stops = load(lanes.starts, LANES), load(lanes.stops, LANES)
    return where_less(cursor, stops, where_less(starts, cursor + count, 1.0, 0.0), 0.0)


@inline
def _next_run(lanes: _Lanes, tokens: int, cursor: int) -> tuple[int, int]:
    """Return the first union of overlapping spans from `cursor` on. It is empty if there is none."""
    start = 1 << 62
    for lane in range(tokens):
        start = min(start, lanes.starts[lane]) if lanes.stops[lane] > cursor else start
    stop, reach = start, start + 1
    while reach > stop:
        stop = reach
        for lane in range(tokens):
            reach = max(reach, lanes.stops[lane]) if lanes.starts[lane] < stop else reach
    return (start, stop) if start < 1 << 62 else (0, 0)


@inline
def _mark_ended_splits(lanes: _Lanes, tokens: int, cursor: int) -> bool:
    """Mark the tokens that go on in another split from `cursor`, and return whether there are any."""
    is_any = False
    for lane in range(tokens):
        is_due = lanes.split_stops[lane] <= cursor < lanes.stops[lane]
        lanes.is_due[lane], is_any = is_due, is_any or is_due
        lanes.split_stops[lane] += lanes.split_keys[lane] if is_due else 0
    return is_any


def many_tokens(size: int, latent_size: int, key_recipe: Recipe | None, value_recipe: Recipe | None) -> Any:
    """Return the prefill kernel.

    A head's state is its queries `[padded, 16]`, and then two results: the present split's, and the earlier ones'. A
    result is the weighted values `[padded, 16]`, the maxima, and the sums of weights.
    """
    padded, value_size = -(-size // LANES) * LANES, latent_size or size
    gatherers = {recipe: gatherer(size, padded, recipe) for recipe in {key_recipe, value_recipe}}
    gather_keys, gather_values = gatherers[key_recipe], gatherers[value_recipe]
    peaks_at, sums_at, result_size = (LANES * at for at in (padded, padded + 1, padded + 2))
    split_at, total_at, state_size = (LANES * padded + results * result_size for results in range(3))

    @inline
    def read_apart(block: Pointer, keys: Pointer, values: Pointer, rows: _Rows) -> Pointer:
        """Widen a block's keys and after them its values, and return where those start."""
        head, heads, slots, count, left = rows
        gather_keys(block, keys, head, heads, slots, count, left)
        gather_values(block + BLOCK_KEYS * padded, values, head, heads, slots, count, left)
        return block + BLOCK_KEYS * padded

    @inline
    def read_latents(block: Pointer, keys: Pointer, values: Pointer, rows: _Rows) -> Pointer:
        head, heads, slots, count, left = rows
        gather_keys(block, keys, head, heads, slots, count, left)
        return block

    read_block = read_latents if latent_size else read_apart

    @inline
    def score(scores: Pointer, queries: Pointer, keys: Pointer, count: int, scale: float) -> None:
        for key in range(BLOCK_KEYS):
            store(scores + key * LANES, splat(0.0), LANES)
        for chain in range(4):
            for key in range(0, count, _WIDTH):
                totals = _new_totals(splat(0.0))
                _add_products(
                    totals, queries + chain * LANES, range(0, size, 4), keys + key * padded + chain, 1, padded
                )
                for member in range(_WIDTH):
                    place = scores + (key + member) * LANES
                    store(place, multiply_add(totals[member], scale, load(place, LANES)), LANES)

    @inline
    def add_bias(
        scores: Pointer, bias: Pointer, heads: int, width: int, lanes: _Lanes, cursor: int, count: int
    ) -> None:
        for lane in range(LANES):
            row, origin = bias + lane * heads * width, max(lanes.starts[lane], lanes.stops[lane] - width)
            for key in range(max(cursor, lanes.starts[lane]), min(cursor + count, lanes.stops[lane])):
                scores[(key - cursor) * LANES + lane] += row[max(0, key - origin)]

    @inline
    def attend(split: Pointer, scores: Pointer, values: Pointer, lanes: _Lanes, cursor: int, count: int) -> None:
        starts, stops = load(lanes.starts, LANES), load(lanes.stops, LANES)
        old_peaks = peaks = load(split + peaks_at, LANES)
        is_partly_seen = max_lanes(where_less(cursor, starts, 1.0, where_less(stops, cursor + count, 1.0, 0.0))) > 0
        for key in range(count if is_partly_seen else 0):
            score = where_less(cursor + key, stops, load(scores + key * LANES, LANES), -math.inf)
            store(scores + key * LANES, where_less(cursor + key, starts, -math.inf, score), LANES)
        for key in range(count):
            peaks = maximum(peaks, load(scores + key * LANES, LANES))
        fade = exp_below_zero(old_peaks - peaks)
        for key in range(count):
            store(scores + key * LANES, exp_below_zero(load(scores + key * LANES, LANES) - peaks), LANES)
        a = b = c = d = splat(0.0)
        for key in range(count):  # by itself, since the exponential needs all of AVX2's registers
            a, b, c, d = b, c, d, a + load(scores + key * LANES, LANES)
        store(split + peaks_at, peaks, LANES)
        store(split + sums_at, multiply_add(load(split + sums_at, LANES), fade, (a + c) + (b + d)), LANES)
        # Zero times another sequence's NaN is NaN, so a token that sees none of this block takes nothing from it.
        sees = _sees(lanes, cursor, count)
        for column in range(0, value_size, _WIDTH):
            totals = _new_totals(splat(0.0))
            _add_products(totals, scores, range(count), values + column, padded, 1)
            for member in range(_WIDTH):
                if column + member < value_size:
                    outputs, added = split + (column + member) * LANES, where_less(0.0, sees, totals[member], 0.0)
                    store(outputs, multiply_add(load(outputs, LANES), fade, added), LANES)

    @inline
    def merge_split(state: Pointer, is_due: Words) -> None:
        """In the lanes that are due, merge the present split's result into the earlier ones', and empty it."""
        split, total = state + split_at, state + total_at
        peaks, sums = load(split + peaks_at, LANES), load(split + sums_at, LANES)
        due_peaks, due_sums = where_less(0, is_due, peaks, NO_SCORE), where_less(0, is_due, sums, 0.0)
        both = merged(load(total + peaks_at, LANES), load(total + sums_at, LANES), due_peaks, due_sums)
        store(total + peaks_at, both.peaks, LANES)
        store(total + sums_at, both.sums, LANES)
        store(split + peaks_at, where_less(0, is_due, NO_SCORE, peaks), LANES)
        store(split + sums_at, where_less(0, is_due, 0.0, sums), LANES)
        for at in range(0, value_size * LANES, LANES):
            values = load(split + at, LANES)
            added = where_less(0, is_due, values * both.second_factor, 0.0)
            store(total + at, multiply_add(load(total + at, LANES), both.first_factor, added), LANES)
            store(split + at, where_less(0, is_due, 0.0, values), LANES)

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, kv_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int, row_length: int, copies: int, width: int,
    ) -> None:  # fmt: skip
        key_block = as_floats(task.scratch)
        scores = key_block + 2 * BLOCK_KEYS * padded
        states = scores + BLOCK_KEYS * LANES
        parts, heads = (length[0] + width - 1) // width, kv_heads * group
        for unit in share(task, parts * kv_heads):
            # The last tokens see the most keys. They go first, so that the short tasks even out the end.
            first, kv_head = (parts - 1 - unit // kv_heads) * width, unit % kv_heads
            tokens, origin = min(width, length[0] - first), first * heads + kv_head * group
            members, spare = (tokens + LANES - 1) // LANES * group, states + width // LANES * group * state_size
            lanes = _lanes_of(as_words(spare), width, spans + 2 * first, tokens, row_length)
            for at in range(0, members * state_size, LANES):
                store(states + at, splat(0.0), LANES)
            for member in range(members):
                state, tile, head = states + member * state_size, member // group * LANES, member % group
                sink = sinks[kv_head * group + head] if has_sinks else NO_SCORE
                store(state + total_at + peaks_at, splat(NO_SCORE), LANES)
                store(state + split_at + peaks_at, splat(max(sink, NO_SCORE)), LANES)
                store(state + split_at + sums_at, splat(1.0 if has_sinks else 0.0), LANES)
                for column in range(0, size, LANES):
                    for lane in range(min(LANES, tokens - tile)):
                        row = q + (origin + (tile + lane) * heads + head) * size
                        store(state + (column + lane) * LANES, load(row + column, size - column), LANES)
                    _transpose(state + column * LANES)

            start, stop = _next_run(lanes, tokens, 0)
            cursor, stored, stored_heads = start, kv_head // copies, kv_heads // copies
            while cursor < stop:
                count = min(stop, block_stop(cursor, start, row_length)) - cursor
                has_ended_splits = _mark_ended_splits(lanes, tokens, cursor)
                rows = stored, stored_heads, table + cursor, count, stop - cursor
                value_block = read_block(key_block, keys, values, rows)
                for member in range(members):
                    state, tile, head = states + member * state_size, member // group * LANES, member % group
                    own = _from_lane(lanes, tile)
                    if has_ended_splits:
                        merge_split(state, load(own.is_due, LANES))
                    if max_lanes(_sees(own, cursor, count)) == 0:
                        continue
                    score(scores, state, key_block, count, scale)
                    cap(scores, count * LANES, softcap)
                    if bias_heads:
                        bias_row = (first + tile) * bias_heads + (kv_head * group + head) % bias_heads
                        add_bias(scores, bias + bias_row * bias_width, bias_heads, bias_width, own, cursor, count)
                    attend(state + split_at, scores, value_block, own, cursor, count)
                if (cursor := cursor + count) == stop:
                    start, stop = _next_run(lanes, tokens, cursor)
                    cursor = start

            for member in range(members):
                state, tile, head = states + member * state_size, member // group * LANES, member % group
                merge_split(state, splat(1))
                total, results = state + total_at, output + (origin + tile * heads + head) * value_size
                for column in range(0, value_size, LANES):
                    _transpose(total + column * LANES)
                    for lane in range(min(LANES, tokens - tile)):
                        attended = load(total + (column + lane) * LANES, LANES) * inverse(total[sums_at + lane])
                        store(results + lane * heads * value_size + column, attended, value_size - column)

    return kernel
