"""What the two attention kernels share. Each is compiled for one head size and one type of cache.

Both walk a slot table in blocks, use each block for every query head that shares the key head, and keep a running
maximum, so that no row of scores is ever whole.

A softcap of zero means none. So does a bias with no heads; any other is `[tokens, its heads, bias_width]`. A head's
sink is the running maximum that it starts from, with a weight of one.
"""

from typing import Any

import numpy as np

from kernels_cpu.arithmetic import tanh
from kernels_cpu.decoder import row_decoder
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, inline, prefetch
from kernels_cpu.sizes import LANES, SLICE, Recipe, block_bytes

NO_SCORE = -1e30
"""The running maximum before any key. It is finite, since the difference of two infinities is NaN."""

_KEYS_AHEAD = 8


def gatherer(size: int, padded: int, recipe: Recipe | None) -> Any:
    """Without a recipe, the cache's pointer has its float type."""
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
    for at in range(0, count if softcap else 0, LANES):
        store(scores + at, tanh(load(scores + at, count - at) / softcap) * softcap, count - at)


@inline
def inverse(total: np.float32) -> np.float32:
    """A token that sees no key gets zeros."""
    return np.float32(0) if total == 0 else np.float32(1) / total
