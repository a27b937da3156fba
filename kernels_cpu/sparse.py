"""The kernels that choose what a token reads: blocks of keys for sparse attention, and rows of an n-gram table."""

import numpy as np

from kernels_cpu.memory import load
from kernels_cpu.native import Pointer, Task, as_longs, inline, local_array, prefetch, share
from kernels_cpu.simd import splat, sum_lanes
from kernels_cpu.sizes import LANES, PACK
from kernels_cpu.sorting import key_of, sink

_BLOCKS_AHEAD = 4
_new_products = local_array(PACK)


@inline
def score_blocks(
    task: Task, output: Pointer, q: Pointer, keys: Pointer, table: Pointer, spans: Pointer, length: Pointer, heads: int,
    size: int, max_blocks: int, block_size: int, kept: int,
) -> None:  # fmt: skip
    """Score the blocks of each token that has more than it keeps.

    A task takes the same share of every token's blocks, so the tokens of a prompt find their keys in its cache.
    """
    for token in range(length[0]):
        blocks = (spans[2 * token + 1] - spans[2 * token]) // block_size
        queries, ends = q + token * heads * size, table + (spans[2 * token] + block_size - 1)
        for block in share(task, blocks if blocks > kept else 0):
            key = keys + ends[block * block_size] * size
            coming, score = keys + ends[min(block + _BLOCKS_AHEAD, blocks - 1) * block_size] * size, np.float32(0)
            for first in range(0, heads, PACK):
                products = _new_products(splat(0.0))
                for column in range(0, size, LANES):
                    prefetch(coming + column)
                    part = load(key + column, size - column)
                    for head in range(PACK):
                        query = queries + min(first + head, heads - 1) * size
                        products[head] += part * load(query + column, size - column)
                for head in range(PACK):
                    product = sum_lanes(products[head])
                    if first + head < heads and product > 0:
                        score += product
            output[token * max_blocks + block] = score


@inline
def select_blocks(
    task: Task, output: Pointer, scores: Pointer, table: Pointer, spans: Pointer, length: Pointer, max_blocks: int,
    width: int, block_size: int, kept: int,
) -> None:  # fmt: skip
    """Write the slots of each token's best blocks, and of its keys after the last whole block.

    `scores` points at the floats' bits. The heap in scratch is as in `sorting`, so its top is the last to be kept.
    """
    heap = as_longs(task.scratch)
    for token in share(task, length[0]):
        slots, keys, own = (
            table + spans[2 * token],
            spans[2 * token + 1] - spans[2 * token],
            scores + token * max_blocks,
        )
        blocks, written = keys // block_size, token * width
        if blocks > kept:
            for block in range(kept - 1, -1, -1):
                sink(heap, kept, block, key_of(own[block], block, -1))
            for block in range(kept, blocks):
                key = key_of(own[block], block, -1)
                if key < heap[0]:
                    sink(heap, kept, 0, key)
        for block in range(blocks + 1):
            if blocks <= kept or block == blocks or key_of(own[block], block, -1) <= heap[0]:
                for index in range(block * block_size, min(keys, (block + 1) * block_size)):
                    output[written] = slots[index]
                    written += 1


@inline
def hash_ngrams(
    task: Task, output: Pointer, ngrams: Pointer, multipliers: Pointer, ranges: Pointer, length: Pointer, heads: int,
    n: int, boundary: int,
) -> None:  # fmt: skip
    """Write each token's row for each head."""
    for row in share(task, length[0] * heads):
        tokens, head, mixed, is_cut = ngrams + row // heads * n, row % heads, 0, False
        for back in range(n):
            is_cut = is_cut or (back > 0 and tokens[back] == 0)
            mixed ^= (boundary if is_cut else boundary + int(tokens[back])) * as_longs(multipliers)[head * n + back]
        output[row] = ranges[2 * head] + np.int64(np.uint64(mixed) % np.uint64(ranges[2 * head + 1]))
