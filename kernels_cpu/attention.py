"""The parts that the decode and prefill attention kernels share.

Each is compiled for one head size, one type of keys and one type of values. With a `latent_size` (MLA), a value is the
first so many columns of its key, and a row of the cache is read once for both.

Both walk a slot table in blocks, use each block for every query head that shares the KV head, and keep a running
maximum, so that no row of scores is ever whole.

Both also round alike, so a token's result is the same bit for bit whichever kernel computes it, and beside whichever
other tokens. They follow one order of operations:

1. A score is four FMA chains, over the columns that are equal modulo 4. They are scaled and added in order.
2. Blocks lie at fixed distances from the start of the token's sequence (`block_stop`). In a block, the weighted values
   are one FMA chain over the keys, and the weights are four sums that are added as `(a + c) + (b + d)`. That is the
   same whichever of them comes first, and a masked key adds an exact zero.
3. Splits depend only on the token's span (`splits_of`), and are merged one after another (`merged`).

Where there are too few KV heads for the threads, a GQA group is cut into `copies` smaller ones, each of which counts
as having a KV head of its own. So a kernel's KV head `h` is the cache's `h // copies`.

A softcap of zero means none. So does a bias with no heads; any other is `[tokens, its heads, bias_width]`. A head's
sink is the running maximum that it starts from, with a weight of one.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_cpu.arithmetic import exp_below_zero, tanh
from kernels_cpu.decoder import row_decoder
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, inline, prefetch
from kernels_cpu.simd import Floats, maximum, multiply_add
from kernels_cpu.sizes import BLOCK_KEYS, LANES, SLICE, SPLITS, Recipe, block_bytes

NO_SCORE = -1e30
"""The running maximum before any key. It is finite, since the difference of two infinities is NaN."""

_KEYS_AHEAD = 8
_SHORTEST_SPLIT = 4  # blocks; a shorter one costs more to merge than it saves


class Splits(NamedTuple):
    """The split-K division of one token's span of the slot table. The first and the last split may reach beyond it."""

    start: int
    keys: int  # in each split, which is a whole number of blocks
    used: int


class Merged(NamedTuple):
    """The softmax statistics of two runs of keys together, and the factors for each run's weighted values."""

    peaks: Floats
    sums: Floats
    first_factor: Floats
    second_factor: Floats


@inline
def block_stop(index: int, span_start: int, row_length: int) -> int:
    """Return the end of the block that holds an index of the slot table.

    Blocks are counted from the start of the sequence's row in the table, or without rows from the start of the span.
    """
    return index + BLOCK_KEYS - (index % row_length if row_length else index - span_start) % BLOCK_KEYS


@inline
def splits_of(span: Pointer, row_length: int) -> Splits:
    """Return the splits of a token's span, which depend on no other token."""
    start = block_stop(span[0], span[0], row_length) - BLOCK_KEYS
    blocks = max(1, -((start - span[1]) // BLOCK_KEYS))
    each = max(_SHORTEST_SPLIT, -(-blocks // SPLITS))
    return Splits(start, each * BLOCK_KEYS, -(-blocks // each))


@inline
def merged(first_peaks: Floats, first_sums: Floats, second_peaks: Floats, second_sums: Floats) -> Merged:
    """Merge the online softmax statistics of two runs of keys."""
    peaks = maximum(first_peaks, second_peaks)
    first, second = exp_below_zero(first_peaks - peaks), exp_below_zero(second_peaks - peaks)
    return Merged(peaks, multiply_add(first_sums, first, second_sums * second), first, second)


def gatherer(size: int, padded: int, recipe: Recipe | None) -> Any:
    """Return a function that widens one head's rows of the KV cache to float32.

    Without a recipe, the cache's pointer has its float type.
    """
    if recipe:
        decode, slice_bytes = row_decoder(recipe, is_tiled=False), block_bytes(recipe)
        head_stride = size // SLICE * slice_bytes

        def widen(target: Pointer, row: Pointer, coming: Pointer) -> None:
            for index in range(size // SLICE):
                prefetch(coming + index * slice_bytes)
                low, high = decode(row + index * slice_bytes, 0, 0)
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
def cap(scores: Pointer, count: int, softcap: float) -> None:
    """Apply the softcap to scores in place, unless it is zero."""
    for at in range(0, count if softcap else 0, LANES):
        store(scores + at, tanh(load(scores + at, count - at) / softcap) * softcap, count - at)


@inline
def inverse(total: np.float32) -> np.float32:
    """Return `1 / total`, or zero, so that a token that sees no key gets zeros."""
    return np.float32(0) if total == 0 else np.float32(1) / total
