"""Kernels that carry a state through runs of tokens. A row of `runs` is a first token, a stop, and a slot or -1.

A state's columns never meet, so a task takes its own columns through every run, however unequal the runs are.

In the ops whose state is a matrix for each head, a strip of columns goes through a whole run at a time. A token reads
the strip wherever the last one left it, and leaves it in the run's slot if it saves there, or else in scratch, which
stays in L1. So a run of one token reads its slot once and writes it once. A slot other than the run's own, such as a
draft token's, is written from scratch and past the cache, which halves the memory traffic.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kernels_cpu.arithmetic import exp
from kernels_cpu.memory import fence, load, store, store_past_cache
from kernels_cpu.native import Pointer, Task, as_floats, inline, local_array, prefetch, share
from kernels_cpu.simd import multiply_add, splat, sum_lanes
from kernels_cpu.sizes import LANES, strip_columns

_STRIP = strip_columns()
_VECTORS = _STRIP // LANES
_new_vectors = local_array(_VECTORS)
_TOKENS_AHEAD = 2


@inline
def _clear(floats: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store(floats + at, splat(0.0), LANES)


def ssm_conv(reach: int) -> Any:
    """Return the kernel of a causal convolution with `reach` taps. Its scratch holds a row of zeros."""
    new_window = local_array(reach)

    @inline
    def kernel(
        task: Task, output: Pointer, states: Pointer, runs: Pointer, saves: Pointer, run_count: Pointer, channels: int,
        x: Pointer, taps: Pointer,
    ) -> None:  # fmt: skip
        own, zeros = share(task, (channels + LANES - 1) // LANES), as_floats(task.scratch)
        low, high, window = own.start * LANES, min(channels, own.stop * LANES), new_window(x)
        _clear(zeros + low, high - low)
        for run in range(run_count[0]):
            slot = runs[3 * run + 2]
            for tap in range(1, reach):
                window[tap] = states + (slot * (reach - 1) + tap - 1) * channels if slot >= 0 else zeros
            for token in range(runs[3 * run], runs[3 * run + 1]):
                for tap in range(1, reach):
                    window[tap - 1] = window[tap]
                window[reach - 1], saved = x + token * channels, saves[token] * (reach - 1)
                for column in range(low, high, LANES):
                    total, left = splat(0.0), high - column
                    for tap in range(reach):
                        values = load(window[tap] + column, left)
                        total += values * load(taps + tap * channels + column, left)
                        if tap and saved >= 0:
                            store(states + (saved + tap - 1) * channels + column, values, left)
                    store(output + token * channels + column, total, left)

    return kernel


class _Strip(NamedTuple):
    """Some columns of one head's state, on their way through one token."""

    source: Pointer
    source_stride: int
    target: Pointer
    target_stride: int
    coming: Pointer  # as many floats in one piece, to ask for meanwhile
    rows: int
    left: int  # of the head's columns, from the strip's first
    head: int
    heads: int
    column: int
    columns: int


@inline
def _old(strip: _Strip, row: int, at: int) -> Any:
    return load(strip.source + row * strip.source_stride + at * LANES, strip.left - at * LANES)


@inline
def _first_look(strip: _Strip, row: int, at: int) -> Any:
    prefetch(strip.coming + row * _STRIP + at * LANES)
    return _old(strip, row, at)


@inline
def _renew(strip: _Strip, row: int, at: int, values: Any) -> None:
    store(strip.target + row * strip.target_stride + at * LANES, values, strip.left - at * LANES)


@inline
def _own(strip: _Strip, x: Pointer, entry: int, at: int) -> Any:
    """Load one vector of the strip's columns in `[entries, heads, columns]`."""
    start = (entry * strip.heads + strip.head) * strip.columns + strip.column
    return load(x + start + at * LANES, strip.left - at * LANES)


@inline
def _of_token(strip: _Strip, x: Pointer, token: int, at: int) -> Any:
    """Load as `_own` does, and prefetch a later token's. They lie too far apart for the processor to see a stream."""
    prefetch(x + ((token + _TOKENS_AHEAD) * strip.heads + strip.head) * strip.columns + strip.column + at * LANES)
    return _own(strip, x, token, at)


@inline
def _head_of(strip: _Strip, x: Pointer, token: int, head: int, heads: int) -> Pointer:
    """Return a head's start in `[tokens, heads, rows]`, and prefetch a later token's."""
    start = x + (token * heads + head) * strip.rows
    for row in range(0, strip.rows, LANES):
        prefetch(start + _TOKENS_AHEAD * heads * strip.rows + row)
    return start


def _by_strips(advance: Any, is_ragged: bool) -> Any:
    """Return a kernel that advances states strip by strip.

    States are `[slots, heads, rows, columns]`. `advance(results, strip, token, *inputs)` adds to zeroed results.
    """

    @inline
    def kernel(
        task: Task, output: Pointer, states: Pointer, runs: Pointer, saves: Pointer, run_count: Pointer, heads: int,
        rows: int, columns: int, *inputs: Any,
    ) -> None:  # fmt: skip
        spare, strips, size = as_floats(task.scratch), (columns + _STRIP - 1) // _STRIP, rows * columns
        for run in range(run_count[0]):
            slot = runs[3 * run + 2]
            for unit in share(task, heads * strips):
                head, column = unit // strips, unit % strips * _STRIP
                origin, left = states + head * size + column, columns - column if is_ragged else _STRIP
                source, stride, coming = spare, _STRIP, spare
                if slot >= 0:
                    source, stride = origin + slot * heads * size, columns
                    coming = states + (slot * heads + head + 1) * size + column * rows
                else:
                    _clear(spare, rows * _STRIP)
                for token in range(runs[3 * run], runs[3 * run + 1]):
                    saved, results = saves[token], _new_vectors(splat(0.0))
                    saved_strip, is_direct = origin + saved * heads * size, saved >= 0 and (is_ragged or saved == slot)
                    target, step = (saved_strip, columns) if is_direct else (spare, _STRIP)
                    strip = _Strip(source, stride, target, step, coming, rows, left, head, heads, column, columns)
                    advance(results, strip, token, *inputs)
                    for at in range(_VECTORS):
                        place = (token * heads + head) * columns + column + at * LANES
                        prefetch(output + place + _TOKENS_AHEAD * heads * columns)
                        store(output + place, results[at], left - at * LANES)
                    for row in range(rows if saved >= 0 and not is_direct else 0):
                        for at in range(0, _STRIP, LANES):
                            store_past_cache(saved_strip + row * columns + at, load(spare + row * _STRIP + at, LANES))
                    source, stride, coming = target, step, spare
        fence()

    return kernel


@inline
def _scan(
    results: Pointer, strip: _Strip, token: int, x: Pointer, steps: Pointer, a: Pointer, b: Pointer, c: Pointer
) -> None:
    for at in range(_VECTORS):
        step = _of_token(strip, steps, token, at)
        gain = step * _of_token(strip, x, token, at)
        for row in range(strip.rows):
            values = _old(strip, row, at) * exp(step * _own(strip, a, row, at)) + gain * b[token * strip.rows + row]
            _renew(strip, row, at, values)
            results[at] += values * c[token * strip.rows + row]


@inline
def _ssd(
    results: Pointer, strip: _Strip, token: int, xbc: Pointer, steps: Pointer, a: Pointer, d: Pointer, groups: int
) -> None:
    """Advance a strip by one token. Vectors past a head's end are skipped, since masked stores are slow."""
    head, channels, group_values = strip.head, strip.heads * strip.columns, groups * strip.rows
    width, step, gains = channels + 2 * group_values, steps[token * strip.heads + head], _new_vectors(splat(0.0))
    x = xbc + token * width + head * strip.columns + strip.column
    b = xbc + token * width + channels + head * groups // strip.heads * strip.rows
    c, fade = b + group_values, exp(splat(step * a[head]))
    for row in range(0, strip.rows, LANES):
        prefetch(b + _TOKENS_AHEAD * width + row)
        prefetch(c + _TOKENS_AHEAD * width + row)
    for at in range(_VECTORS):
        prefetch(x + _TOKENS_AHEAD * width + at * LANES)
        values = load(x + at * LANES, strip.left - at * LANES)
        gains[at], results[at] = values * step, values * d[head]
    for row in range(strip.rows):
        written, read = b[row], c[row]
        for at in range(_VECTORS):
            if at * LANES < strip.left:
                values = multiply_add(gains[at], written, _first_look(strip, row, at) * fade)
                _renew(strip, row, at, values)
                results[at] = multiply_add(values, read, results[at])


@inline
def _delta_rule(
    results: Pointer, strip: _Strip, token: int, q: Pointer, k: Pointer, v: Pointer, decay: Pointer, rate: Pointer,
    kv_heads: int, group: int,
) -> None:  # fmt: skip
    """Advance a strip by one token.

    The query meets the old state while the key does, which keeps twice as many sums in flight.
    """
    key_head, gate = strip.head // group % kv_heads, token * strip.heads + strip.head
    query, key = _head_of(strip, q, token, key_head, kv_heads), _head_of(strip, k, token, key_head, kv_heads)
    changes, overlaps = _new_vectors(splat(0.0)), splat(0.0)
    for row in range(0, strip.rows, LANES):
        overlaps += load(query + row, strip.rows - row) * load(key + row, strip.rows - row)
    for row in range(strip.rows):
        for at in range(_VECTORS):
            values = _first_look(strip, row, at)
            changes[at] += values * key[row]
            results[at] += values * query[row]
    fade, overlap, scale = exp(splat(decay[gate])), sum_lanes(overlaps), np.float32(1 / math.sqrt(strip.rows))
    for at in range(_VECTORS):
        changes[at] = (_of_token(strip, v, token, at) - changes[at] * fade) * rate[gate]
        results[at] = (results[at] * fade + changes[at] * overlap) * scale
    for row in range(strip.rows):
        weight = key[row]
        for at in range(_VECTORS):
            _renew(strip, row, at, _old(strip, row, at) * fade + changes[at] * weight)


@inline
def _wkv6(
    results: Pointer, strip: _Strip, token: int, r: Pointer, k: Pointer, v: Pointer, bonus: Pointer, decay: Pointer
) -> None:
    head, heads, own = strip.head, strip.heads, _new_vectors(splat(0.0))
    weights, keys = _head_of(strip, r, token, head, heads), _head_of(strip, k, token, head, heads)
    fades, boosts = _head_of(strip, decay, token, head, heads), bonus + head * strip.rows
    for at in range(_VECTORS):
        own[at] = _of_token(strip, v, token, at)
    for row in range(strip.rows):
        weight, key, fade, boost = weights[row], keys[row], fades[row], boosts[row]
        for at in range(_VECTORS):
            values, gain = _first_look(strip, row, at), own[at] * key
            results[at] += (values + gain * boost) * weight
            _renew(strip, row, at, values * fade + gain)


def ssm_scan(is_ragged: bool) -> Any:
    """Return the kernel of Mamba's selective scan. `is_ragged` says that a state's last strip is not whole."""
    return _by_strips(_scan, is_ragged)


def ssd_scan(is_ragged: bool) -> Any:
    """Return the kernel of Mamba-2's scan. `is_ragged` is as for `ssm_scan`."""
    return _by_strips(_ssd, is_ragged)


def gated_delta_net(is_ragged: bool) -> Any:
    """Return the kernel of the gated delta rule. `is_ragged` is as for `ssm_scan`."""
    return _by_strips(_delta_rule, is_ragged)


def rwkv_wkv6(is_ragged: bool) -> Any:
    """Return the kernel of RWKV 6's attention. `is_ragged` is as for `ssm_scan`."""
    return _by_strips(_wkv6, is_ragged)
