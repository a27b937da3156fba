"""What generated decoders call. A word is a uint32 tile of `[rows, 4 blocks]`."""

import triton
import triton.language as tl


@triton.jit
def load_quad(pieces: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four words of a 16-byte piece."""
    starts = pieces.to(tl.pointer_type(tl.uint32)) + 4 * lanes
    words = tl.load(starts[:, :, None] + tl.arange(0, 4)[None, None, :], mask[:, :, None], other=0)
    even, odd = tl.split(tl.reshape(words, (words.shape[0], 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_word(pieces: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pieces.to(tl.pointer_type(tl.uint32)) + lanes, mask, other=0)


@triton.jit
def load_short(pieces: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """With the neighbouring row's, since Triton pipelines no load under four bytes.

    An unpipelined load also fixes its own layout, and every value then reaches that through shared memory.
    """
    return load_word(pieces, lanes // 2, mask) >> (lanes % 2 * 16).to(tl.uint32)


@triton.jit
def load_byte(pieces: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_word(pieces, lanes // 4, mask) >> (lanes % 4 * 8).to(tl.uint32)


@triton.jit
def look_up(
    indexes: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr
) -> tl.tensor:
    """Each byte of `indexes`, 0 to 15, picks one of the 16 bytes of the four constants."""
    found = tl.zeros_like(indexes)
    for byte in tl.static_range(4):
        index = indexes >> 8 * byte
        low = tl.where(index & 4 == 0, tl.full((1, 1), FIRST, tl.uint32), tl.full((1, 1), SECOND, tl.uint32))
        high = tl.where(index & 4 == 0, tl.full((1, 1), THIRD, tl.uint32), tl.full((1, 1), FOURTH, tl.uint32))
        found |= (tl.where(index & 8 == 0, low, high) >> (index & 3) * 8 & 0xFF) << 8 * byte
    return found
