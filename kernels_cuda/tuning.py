"""Tile sizes for each chip.

None has been timed on a GPU. They were chosen from the compiled code: each fits its chip's shared memory, and keeps
its accumulators in registers.
"""

from typing import NamedTuple

OLDEST_CHIP = 80  # compute capability, times ten. Triton does not use the tensor cores of older ones.

MOST_TOKENS_IN_MAT_VEC = 4


class Tile(NamedTuple):
    tokens: int
    other: int  # rows of the matrix for mmq, and keys for attention
    warps: int
    stages: int


def shared_memory_bytes(chip: int) -> int:
    """The most that one block may use. Consumer cards, and any chip that is not listed, have 99 KiB."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(chip, 99) * 1024


def mmq_tile(chip: int, tokens: int, block_bytes_per_slice: int) -> Tile:
    stages = 3 if shared_memory_bytes(chip) > 100 * 1024 else 2
    if tokens <= 64:
        return Tile(max(16, tokens), 64, warps=4, stages=stages)
    if block_bytes_per_slice >= 64:  # float weights take as much shared memory as the activations
        return Tile(128, 64, warps=4, stages=2)
    return Tile(128, 128, warps=8, stages=stages)


def attention_tile(chip: int, tokens: int, row_bytes: int) -> Tile:
    """`row_bytes` is the size of one key of one head, padded to a power of two."""
    keys = max(16, min(64, 16 * 1024 // row_bytes))
    return Tile(16 if tokens <= 16 else 64, keys, warps=4, stages=3 if shared_memory_bytes(chip) > 100 * 1024 else 2)
