"""Every weight format, described once. A new format is one function here; each kernel and test picks it up.

A description lists the fields of a block in file order. Its function gets one list of words for each field.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gguf
import numpy as np

from gpullm.quant.algebra import Word
from gpullm.quant.format import BlockFormat, Field, FloatFormat, Group, QuantFormat

Words = Sequence[Word]
Description = Callable[..., Iterator[Group]]

FORMATS: dict[str, QuantFormat] = {
    "F32": FloatFormat("F32", 4, Word.as_float),
    "F16": FloatFormat("F16", 2, Word.as_half),
    "BF16": FloatFormat("BF16", 2, lambda bits: (bits << 16).as_float()),
}

HALF = Field(width=2, cells=1)
EACH_BYTE = 0x01010101


def words(count: int) -> Field:
    return Field(width=4, cells=count)


def block_format(name: str, *fields: Field, codes: tuple[int, int]) -> Callable[[Description], Description]:
    def register(describe: Description) -> Description:
        FORMATS[name] = BlockFormat(name, fields, codes, describe)
        return describe

    return register


def bits(word: Word, start: int, count: int, *, to: int = 0) -> Word:
    """In every byte, `count` bits from bit `start`, moved to bit `to`."""
    moved = word >> (start - to) if start >= to else word << (to - start)
    return moved & (((1 << count) - 1 << to) * EACH_BYTE)


def nibbles(packed: Words) -> list[Word]:
    """The low nibbles of all the bytes, then the high ones."""
    return [bits(word, start, 4) for start in (0, 4) for word in packed]


def spread(word: Word, start: int, *, to: int = 0) -> Word:
    """The four bits from bit `start`, one to a byte, at bit `to`. The product holds four copies, 7 bits apart."""
    return ((word >> start & 0xF) * (0x00204081 << to)) & (EACH_BYTE << to)


@block_format("Q8_0", HALF, words(8), codes=(-128, 127))
def q8_0(scale: Words, codes: Words) -> Iterator[Group]:
    yield Group(codes, scale[0].as_half())


@block_format("Q4_0", HALF, words(4), codes=(0, 15))
def q4_0(scale: Words, packed: Words) -> Iterator[Group]:
    yield Group(nibbles(packed), scale[0].as_half(), zero=8)


@block_format("Q5_0", HALF, words(1), words(4), codes=(0, 31))
def q5_0(scale: Words, fifth_bits: Words, packed: Words) -> Iterator[Group]:
    codes = [low | spread(fifth_bits[0], 4 * index, to=4) for index, low in enumerate(nibbles(packed))]
    yield Group(codes, scale[0].as_half(), zero=16)


@block_format("IQ4_NL", HALF, words(4), codes=(-127, 113))
def iq4_nl(scale: Words, packed: Words) -> Iterator[Group]:
    yield Group([word.lookup(gguf.quants.IQ4_NL.kvalues) for word in nibbles(packed)], scale[0].as_half())


@block_format("Q4_K", HALF, HALF, words(3), words(32), codes=(0, 15))
def q4_k(scale: Words, minimum_scale: Words, six_bit: Words, packed: Words) -> Iterator[Group]:
    # Groups 0 to 3 have their six bits in one byte. Groups 4 to 7 have a nibble of the third word, and the two bits
    # that the earlier group left over.
    sub_scales = bits(six_bit[0], 0, 6), bits(six_bit[2], 0, 4) | bits(six_bit[0], 6, 2, to=4)
    minimums = bits(six_bit[1], 0, 6), bits(six_bit[2], 4, 4) | bits(six_bit[1], 6, 2, to=4)
    for group in range(8):
        pair, nibble = divmod(group, 2)
        yield Group(
            [bits(word, 4 * nibble, 4) for word in packed[8 * pair : 8 * pair + 8]],
            scale[0].as_half(),
            sub_scales[group // 4].byte(group % 4),
            minimum_scale=minimum_scale[0].as_half(),
            minimum=minimums[group // 4].byte(group % 4),
        )


@block_format("Q6_K", words(32), words(16), words(4), HALF, codes=(0, 63))
def q6_k(low: Words, high: Words, sub_scales: Words, scale: Words) -> Iterator[Group]:
    codes = []
    for half in range(2):
        for index, nibble in enumerate(nibbles(low[16 * half : 16 * half + 16])):
            quarter, word = divmod(index, 8)
            codes.append(nibble | bits(high[8 * half + word], 2 * quarter, 2, to=4))
    for group in range(16):
        sub_scale = sub_scales[group // 4].byte(group % 4, signed=True)
        yield Group(codes[4 * group : 4 * group + 4], scale[0].as_half(), sub_scale, zero=32)


@block_format("IQ2_XS", HALF, Field(width=2, cells=32), words(2), codes=(-43, 43))
def iq2_xs(scale: Words, points: Words, sub_scales: Words) -> Iterator[Group]:
    grid = _grid_words(gguf.quants.IQ2_XS)

    def eight_codes(point: Word) -> Iterator[Word]:
        # Nine bits pick the magnitudes and seven give signs. The eighth sign makes the number of minuses even.
        signs = point >> 9
        parity = signs ^ signs >> 4
        parity ^= parity >> 2
        signs |= (parity ^ parity >> 1) << 7
        for half in range(2):
            negative = spread(signs, 4 * half)
            # No magnitude is zero, so the two's complement never carries into the next byte.
            yield (((point & 511) << 1 | half).gather(grid) ^ negative * 0xFF) + negative

    for group in range(16):
        odd_sub_scales = bits(sub_scales[group // 8], 4 * (group % 2), 4, to=1) | EACH_BYTE
        codes = [*eight_codes(points[2 * group]), *eight_codes(points[2 * group + 1])]
        yield Group(codes, scale[0].as_half() * 0.125, odd_sub_scales.byte(group % 8 // 2))


@block_format("TQ1_0", words(8), words(4), words(1), HALF, codes=(0, 2))
def tq1_0(first: Words, second: Words, last: Words, scale: Words) -> Iterator[Group]:
    def digit(word: Word, place: int) -> Word:
        # A byte is a base-3 fraction of 256: multiplying drops the digits before `place`, then lifts that one out.
        # Alternate bytes take turns, so that each has 16 bits of room.
        even, odd = (((part & 0x00FF00FF) * 3**place & 0x00FF00FF) * 3 for part in (word, word >> 8))
        return (even >> 8 & 0x00030003) | (odd & 0x03000300)

    runs = (first, 5), (second, 5), (last, 4)
    codes = [digit(word, place) for run, places in runs for place in range(places) for word in run]
    for group in range(8):
        yield Group(codes[8 * group : 8 * group + 8], scale[0].as_half(), zero=1)


def _grid_words(quant: Any) -> tuple[int, ...]:
    """The `gguf` package's grid of magnitudes, four to a word."""
    quant.init_grid()
    return tuple(np.asarray(quant.grid).astype(np.uint8).reshape(-1).view("<u4").tolist())
