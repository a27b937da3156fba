"""Attention for many tokens of a sequence. A lane is a token, so the softmax needs no step across lanes.

Both products are then one small GEMM on float32 scratch, which holds:

    | keys [block, padded] | values [block, padded] | scores [block, 16] | the state of each query head | the spans |
"""

import math
from typing import Any

from kernels_cpu.arithmetic import exp_below_zero
from kernels_cpu.attention import NO_SCORE, cap, gatherer, inverse
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_words, inline, local_array, share
from kernels_cpu.simd import maximum, splat, where_less
from kernels_cpu.sizes import LANES, PREFILL_KEYS, Recipe
from kernels_cpu.target import current_target

_WIDTH = current_target().spare_vectors
_new_totals = local_array(_WIDTH)


@inline
def _add_products(totals: Pointer, vectors: Pointer, count: int, scalars: Pointer, step: int, apart: int) -> None:
    """`totals[j] += vectors[i] * scalars[i * step + j * apart]`. Totals that nobody wants read spare scratch."""
    for index in range(count):
        vector = load(vectors + index * LANES, LANES)
        for member in range(_WIDTH):
            totals[member] += vector * scalars[index * step + member * apart]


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
    """A head's state is its queries `[padded, 16]`, its outputs `[padded, 16]`, its maxima and its sums of weights."""
    padded = -(-size // LANES) * LANES
    gather = gatherer(size, padded, recipe)
    outputs_at, peaks_at, sums_at, state_size = (
        LANES * at for at in (padded, 2 * padded, 2 * padded + 1, 2 * padded + 2)
    )

    @inline
    def score(scores: Pointer, state: Pointer, keys: Pointer, count: int) -> None:
        for key in range(0, count, _WIDTH):
            totals = _new_totals(splat(0.0))
            _add_products(totals, state, size, keys + key * padded, 1, padded)
            for member in range(_WIDTH):
                store(scores + (key + member) * LANES, totals[member], LANES)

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
        fade = exp_below_zero(old_peaks - peaks)
        sums = load(state + sums_at, LANES) * fade
        for key in range(count):
            weights = exp_below_zero(load(scores + key * LANES, LANES) - peaks)
            store(scores + key * LANES, weights, LANES)
            sums += weights
        store(state + peaks_at, peaks, LANES)
        store(state + sums_at, sums, LANES)
        # Zero times another sequence's NaN is NaN, so a token that sees none of this block takes nothing from it.
        sees = where_less(cursor, stops, where_less(starts, cursor + count, 1.0, 0.0), 0.0)
        for column in range(0, size, _WIDTH):
            totals = _new_totals(splat(0.0))
            _add_products(totals, scores, count, values + column, padded, 1)
            for member in range(_WIDTH):
                if column + member < size:
                    outputs = state + outputs_at + (column + member) * LANES
                    store(outputs, load(outputs, LANES) * fade + where_less(0.0, sees, totals[member], 0.0), LANES)

    @inline
    def kernel(
        task: Task, output: Pointer, q: Pointer, keys: Pointer, values: Pointer, table: Pointer, spans: Pointer,
        length: Pointer, key_heads: int, group: int, scale: float, softcap: float, sinks: Pointer, has_sinks: int,
        bias: Pointer, bias_heads: int, bias_width: int,
    ) -> None:  # fmt: skip
        key_block = as_floats(task.scratch)
        value_block, scores = key_block + PREFILL_KEYS * padded, key_block + 2 * PREFILL_KEYS * padded
        states = scores + PREFILL_KEYS * LANES
        bounds = as_words(states + group * state_size)
        tiles = (length[0] + LANES - 1) // LANES
        for unit in share(task, tiles * key_heads):
            # The last tokens see the most keys. They go first, so that the short tasks even out the end.
            first, key_head = (tiles - 1 - unit // key_heads) * LANES, unit % key_heads
            tokens, token_stride = min(LANES, length[0] - first), key_heads * group * size
            origin = first * token_stride + key_head * group * size
            for at in range(0, group * state_size, LANES):
                store(states + at, splat(NO_SCORE if at % state_size == peaks_at else 0.0), LANES)
            for head in range(group if has_sinks else 0):
                store(
                    states + head * state_size + peaks_at, splat(max(sinks[key_head * group + head], NO_SCORE)), LANES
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
                count = min(PREFILL_KEYS, stop - cursor)
                gather(key_block, keys, key_head, key_heads, table + cursor, count, stop - cursor)
                gather(value_block, values, key_head, key_heads, table + cursor, count, stop - cursor)
                for head in range(group):
                    score(scores, states + head * state_size, key_block, count)
                    cap(scores, count * LANES, softcap)
                    if bias_heads:
                        bias_row = bias + (first * bias_heads + (key_head * group + head) % bias_heads) * bias_width
                        add_bias(scores, bias_row, bias_heads * bias_width, bounds, cursor, count)
                    attend(states + head * state_size, scores, value_block, bounds, cursor, count)
                cursor, stop = _next_run(spans + 2 * first, tokens, cursor + count)

            for lane in range(tokens):
                for head in range(group):
                    state, row = states + head * state_size + lane, output + origin + lane * token_stride + head * size
                    factor = inverse(state[sums_at])
                    for column in range(size):
                        row[column] = state[outputs_at + column * LANES] * factor

    return kernel
