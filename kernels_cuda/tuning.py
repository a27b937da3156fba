"""Tile sizes for each chip.

None has been timed on a GPU. They were chosen from the compiled code: each fits its chip's shared memory, and keeps
its accumulators in registers.
"""

from typing import NamedTuple

OLDEST_CHIP = 80  # compute capability, times ten. Triton does not use the tensor cores of older ones.

MOST_TOKENS_IN_MAT_VEC = 4
MAX_HEAD_SIZE = 512  # beyond it, a head does not fit in a warp's registers
MAX_EXPERTS = 4096  # routing counts them in shared memory
MAX_ROWS = 16 * 65535  # of a matrix, whose tiles are a grid's second axis


class Tile(NamedTuple):
    tokens: int
    other: int  # rows of the matrix for mmq, and keys for attention
    warps: int
    stages: int


def shared_memory_bytes(chip: int) -> int:
    """The most that one block may use. Consumer cards, and any chip that is not listed, have 99 KiB."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(chip, 99) * 1024


def mmq_tile(chip: int, tokens: int, block_bytes: int, slices: int, is_routed: bool) -> Tile:
    if tokens <= 64:
        return Tile(max(16, 1 << (tokens - 1).bit_length()), 64, warps=4, stages=_stages(chip))
    if block_bytes // slices >= 64:  # float weights take as much shared memory as the activations
        return Tile(128, 64, warps=4, stages=2)
    # Without wgmma the activations pass through registers too, which leaves too few for decoding a large block.
    # So does keeping each token's place, for experts.
    return Tile(128, 128 if (chip == 90 and not is_routed) or slices == 1 else 64, warps=8, stages=_stages(chip))


def attention_tile(chip: int, tokens: int, size: int, is_float16: bool, is_biased: bool) -> Tile:
    """`size` is the head's, padded to a power of two. Any other cache passes through registers to become float16.

    So does a bias, with an address for each score.
    """
    keys = (64 if chip == 90 else 32) * 128 // max(size, 128) if is_float16 and not is_biased else 16
    if size > 256:
        return Tile(16, 16, warps=8, stages=1)
    has_room = size <= (128 if is_float16 or chip == 90 else 64)
    return Tile(64 if has_room and tokens > 16 else 16, keys, warps=4, stages=_stages(chip))


def _stages(chip: int) -> int:
    return 3 if shared_memory_bytes(chip) > 100 * 1024 else 2
