"""Every weight format, described once. A new format is one function here; each kernel and test picks it up.

A description lists the fields of a block in file order. Its function gets one list of words for each field.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import gguf
import numpy as np

from gpullm.quant.algebra import Real, Table, Word
from gpullm.quant.bit_fields import EACH_BYTE, Words, bits, byte_at, field, joined, planes, runs, spread
from gpullm.quant.format import BlockFormat, Field, FloatFormat, Group, QuantFormat

Description = Callable[..., Iterator[Group]]


def _e4m3_magnitude(seven_bits: Word) -> Real:
    """Return an E4M3's magnitude as a half with the same fields, which is 2**8 times too small, subnormals included."""
    return (seven_bits << 7).as_half()


def _e4m3(byte: Word) -> Real:
    # Only NaN, which is all ones, carries into the fifth bit of a half's exponent.
    magnitude = byte & 0x7F
    return _e4m3_magnitude(magnitude | (magnitude + 1 & 0x80) | (byte & 0x80) << 1) * 256


FORMATS: dict[str, QuantFormat] = {
    "F32": FloatFormat("F32", 4, Word.as_float),
    "F16": FloatFormat("F16", 2, Word.as_half),
    "BF16": FloatFormat("BF16", 2, lambda bits: (bits << 16).as_float()),
    "F8_E4M3": FloatFormat("F8_E4M3", 1, _e4m3),
}

HALF = Field(width=2, cells=1)


def words(count: int) -> Field:
    """Return a field of 32-bit cells."""
    return Field(width=4, cells=count)


def shorts(count: int) -> Field:
    """Return a field of 16-bit cells."""
    return Field(width=2, cells=count)


def block_format(name: str, *fields: Field, codes: tuple[int, int]) -> Callable[[Description], Description]:
    """Register the decorated description in `FORMATS`. `codes` is the inclusive range of its codes."""

    def register(describe: Description) -> Description:
        FORMATS[name] = BlockFormat(name, fields, codes, describe)
        return describe

    return register


# One scale to a block.


@block_format("Q8_0", HALF, words(8), codes=(-128, 127))
def q8_0(scale: Words, codes: Words) -> Iterator[Group]:
    yield Group(codes, scale[0].as_half())


@block_format("Q5_1", HALF, HALF, words(1), words(4), codes=(0, 31))
def q5_1(scale: Words, lowest: Words, fifth_bits: Words, packed: Words) -> Iterator[Group]:
    yield Group(_five_bits(packed, fifth_bits[0]), scale[0].as_half(), minimum_scale=lowest[0].as_half() * -1)


@block_format("Q5_0", HALF, words(1), words(4), codes=(0, 31))
def q5_0(scale: Words, fifth_bits: Words, packed: Words) -> Iterator[Group]:
    yield Group(_five_bits(packed, fifth_bits[0]), scale[0].as_half(), zero=16)


def _five_bits(packed: Words, fifth_bits: Word) -> list[Word]:
    return [low | spread(fifth_bits, 4 * index, to=4) for index, low in enumerate(planes(packed, 4))]


@block_format("Q4_1", HALF, HALF, words(4), codes=(0, 15))
def q4_1(scale: Words, lowest: Words, packed: Words) -> Iterator[Group]:
    yield Group(planes(packed, 4), scale[0].as_half(), minimum_scale=lowest[0].as_half() * -1)


@block_format("Q4_0", HALF, words(4), codes=(0, 15))
def q4_0(scale: Words, packed: Words) -> Iterator[Group]:
    yield Group(planes(packed, 4), scale[0].as_half(), zero=8)


@block_format("Q2_0", HALF, words(4), codes=(0, 3))
def q2_0(scale: Words, packed: Words) -> Iterator[Group]:
    def four_codes(byte: Word) -> Word:
        pairs = (byte | byte << 12) & 0x000F000F
        return (pairs | pairs << 6) & 0x03030303

    for codes in runs([four_codes(field(packed, index, 8)) for index in range(16)], 8):
        yield Group(codes, scale[0].as_half(), zero=1)


@block_format("Q1_0", HALF, words(4), codes=(0, 2))
def q1_0(scale: Words, signs: Words) -> Iterator[Group]:
    for word in signs:
        yield Group([spread(word, start, to=1) for start in range(0, 32, 4)], scale[0].as_half(), zero=1)


@block_format("TQ2_0", words(16), HALF, codes=(0, 3))
def tq2_0(packed: Words, scale: Words) -> Iterator[Group]:
    for codes in runs(planes(packed, 2), 8):
        yield Group(codes, scale[0].as_half(), zero=1)


@block_format("TQ1_0", words(8), words(4), words(1), HALF, codes=(0, 2))
def tq1_0(first: Words, second: Words, last: Words, scale: Words) -> Iterator[Group]:
    def digits(word: Word, place: int) -> Word:
        # A byte is a base-3 fraction of 256: tripling lifts out its first digit, and leaves the others.
        # Alternate bytes take turns, so that each has 16 bits of room.
        even, odd = word, word >> 8
        for _ in range(place + 1):
            even, odd = (even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3
        return (even >> 8 & 0x00030003) | (odd & 0x03000300)

    parts = (first, 5), (second, 5), (last, 4)
    for codes in runs([digits(word, place) for part, places in parts for place in range(places) for word in part], 8):
        yield Group(codes, scale[0].as_half(), zero=1)


# K-quants: 256 values, in groups with integer sub-scales.


@block_format("Q6_K", words(32), words(16), words(4), HALF, codes=(0, 63))
def q6_k(low: Words, high: Words, sub_scales: Words, scale: Words) -> Iterator[Group]:
    for group, codes in enumerate(runs(joined(planes(low, 4, run=16), planes(high, 2, to=4)), 4)):
        yield Group(codes, scale[0].as_half(), byte_at(sub_scales, group, signed=True), zero=32)


@block_format("Q5_K", HALF, HALF, words(3), words(8), words(32), codes=(0, 31))
def q5_k(scale: Words, minimum_scale: Words, six_bit: Words, high: Words, low: Words) -> Iterator[Group]:
    return _with_six_bit_factors(joined(planes(low, 4), planes(high, 1, to=4)), scale[0], minimum_scale[0], six_bit)


@block_format("Q4_K", HALF, HALF, words(3), words(32), codes=(0, 15))
def q4_k(scale: Words, minimum_scale: Words, six_bit: Words, packed: Words) -> Iterator[Group]:
    return _with_six_bit_factors(planes(packed, 4), scale[0], minimum_scale[0], six_bit)


def _with_six_bit_factors(all_codes: Words, scale: Word, minimum_scale: Word, six_bit: Words) -> Iterator[Group]:
    # Groups 0 to 3 have their six bits in one byte. Groups 4 to 7 have a nibble of the third word, and the two bits
    # that the earlier group left over.
    sub_scales = bits(six_bit[0], 0, 6), bits(six_bit[2], 0, 4) | bits(six_bit[0], 6, 2, to=4)
    minimums = bits(six_bit[1], 0, 6), bits(six_bit[2], 4, 4) | bits(six_bit[1], 6, 2, to=4)
    for group, codes in enumerate(runs(all_codes, 8)):
        sub_scale, minimum = byte_at(sub_scales, group), byte_at(minimums, group)
        yield Group(codes, scale.as_half(), sub_scale, minimum_scale=minimum_scale.as_half(), minimum=minimum)


@block_format("Q3_K", words(8), words(16), words(2), words(1), HALF, codes=(0, 7))
def q3_k(high: Words, low: Words, low_scales: Words, high_scales: Words, scale: Words) -> Iterator[Group]:
    sub_scales = joined(planes(low_scales, 4), planes(high_scales, 2, to=4))
    for group, codes in enumerate(runs(joined(planes(low, 2), planes(high, 1, to=2)), 4)):
        yield Group(codes, scale[0].as_half(), byte_at(sub_scales, group) - 32, zero=4)


@block_format("Q2_K", words(4), words(16), HALF, HALF, codes=(0, 3))
def q2_k(factors: Words, packed: Words, scale: Words, minimum_scale: Words) -> Iterator[Group]:
    sub_scales, minimums = runs(planes(factors, 4), 4)
    for group, codes in enumerate(runs(planes(packed, 2), 4)):
        sub_scale, minimum = byte_at(sub_scales, group), byte_at(minimums, group)
        yield Group(codes, scale[0].as_half(), sub_scale, minimum_scale=minimum_scale[0].as_half(), minimum=minimum)


# A nibble picks one of 16 levels.

# FP4's levels, doubled to whole numbers, and lifted by 12 since AVX2 multiplies unsigned codes faster.
_FP4_ZERO = 12
_FP4_LEVELS = tuple(level + _FP4_ZERO for level in gguf.quants.MXFP4.kvalues)


def _levels(packed: Words, table: Sequence[int]) -> list[Word]:
    return [word.lookup(table) for word in planes(packed, 4)]


@block_format("IQ4_NL", HALF, words(4), codes=(-127, 113))
def iq4_nl(scale: Words, packed: Words) -> Iterator[Group]:
    yield Group(_levels(packed, gguf.quants.IQ4_NL.kvalues), scale[0].as_half())


@block_format("IQ4_XS", HALF, shorts(1), words(1), words(32), codes=(-127, 113))
def iq4_xs(scale: Words, high_scales: Words, low_scales: Words, packed: Words) -> Iterator[Group]:
    for group, run in enumerate(runs(packed, 4)):
        sub_scale = field(low_scales, group, 4) | field(high_scales, group, 2) << 4
        yield Group(_levels(run, gguf.quants.IQ4_NL.kvalues), scale[0].as_half(), sub_scale.byte(0) - 32)


@block_format("MXFP4", Field(width=1, cells=1), words(4), codes=(0, 24))
def mxfp4(exponent: Words, packed: Words) -> Iterator[Group]:
    # 2**(exponent - 128) may be subnormal, but neither of these factors is.
    first, second = ((half + 63 << 23).as_float() for half in (exponent[0] >> 1, exponent[0] + 1 >> 1))
    yield Group(_levels(packed, _FP4_LEVELS), first * second, zero=_FP4_ZERO)


@block_format("NVFP4", words(1), words(8), codes=(0, 24))
def nvfp4(scales: Words, packed: Words) -> Iterator[Group]:
    for group, run in enumerate(runs(packed, 2)):
        # The scale is an E4M3 whose sign is ignored. 0x7F would be NaN, and stands for zero.
        byte = field(scales, group, 8)
        is_number = (byte ^ 0x7F) + 0xFF >> 8
        yield Group(_levels(run, _FP4_LEVELS), _e4m3_magnitude((byte & 0x7F) * is_number) * 128, zero=_FP4_ZERO)


# An index picks 4 or 8 values from a grid. Every sub-scale is odd.


@block_format("IQ3_S", HALF, words(16), words(2), words(8), words(1), codes=(-15, 15))
def iq3_s(scale: Words, low: Words, high: Words, signs: Words, sub_scales: Words) -> Iterator[Group]:
    grid = _grid(gguf.quants.IQ3_S)
    magnitudes = [(field(low, index, 8) | field(high, index, 1) << 8).gather(grid) for index in range(64)]
    for group, run in enumerate(runs(magnitudes, 8)):
        yield Group(_signed(run, signs[group]), scale[0].as_half(), _odd(field(sub_scales, group, 4)))


@block_format("IQ3_XXS", HALF, words(16), words(8), codes=(-62, 62))
def iq3_xxs(scale: Words, indexes: Words, details: Words) -> Iterator[Group]:
    grid = _grid(gguf.quants.IQ3_XXS)
    for run, detail in zip(runs([field(indexes, at, 8).gather(grid) for at in range(64)], 8), details, strict=True):
        yield Group(_signed_by_sevens(run, detail), scale[0].as_half() * 0.25, _odd(detail >> 28))


@block_format("IQ2_S", HALF, words(8), words(8), words(2), words(2), codes=(-43, 43))
def iq2_s(scale: Words, low: Words, signs: Words, high: Words, sub_scales: Words) -> Iterator[Group]:
    indexes = [field(low, at, 8) | field(high, at, 2) << 8 for at in range(32)]
    signed = map(_signed, runs(_points(indexes, _grid(gguf.quants.IQ2_S)), 8), signs)
    for group, codes in enumerate(runs([word for run in signed for word in run], 4)):
        yield Group(codes, scale[0].as_half() * 0.125, _odd(field(sub_scales, group, 4)))


@block_format("IQ2_XS", HALF, words(16), words(2), codes=(-43, 43))
def iq2_xs(scale: Words, points: Words, sub_scales: Words) -> Iterator[Group]:
    # A point is 9 bits of index and 7 of signs. The signs of two groups are completed at once, in alternate bytes.
    grid = _grid(gguf.quants.IQ2_XS)
    for pair, (first, second) in enumerate(runs(points, 2)):
        signs = _with_parity(first >> 9 & 0x007F007F | second >> 1 & 0x7F007F00)
        for side, word in enumerate((first, second)):
            parts = zip(_points([word & 511, word >> 16 & 511], grid), (0, 4, 16, 20), strict=True)
            codes = [magnitudes.negated(signs, 8 * side + start) for magnitudes, start in parts]
            yield Group(codes, scale[0].as_half() * 0.125, _odd(field(sub_scales, 2 * pair + side, 4)))


@block_format("IQ2_XXS", HALF, words(16), codes=(-43, 43))
def iq2_xxs(scale: Words, pairs: Words) -> Iterator[Group]:
    grid = _grid(gguf.quants.IQ2_XXS)
    for indexes, detail in runs(pairs, 2):
        magnitudes = _points([field([indexes], at, 8) for at in range(4)], grid)
        yield Group(_signed_by_sevens(magnitudes, detail), scale[0].as_half() * 0.125, _odd(detail >> 28))


@block_format("IQ1_M", words(8), words(4), shorts(4), codes=(0, 18))
def iq1_m(low: Words, high: Words, sub_scales: Words) -> Iterator[Group]:
    scale = reduce(or_, (short >> 12 << 4 * index for index, short in enumerate(sub_scales)))
    nibbles = [field(high, at, 4) for at in range(32)]
    codes = [_nudged(field(low, at, 8) | (nibble & 7) << 8, nibble >> 3) for at, nibble in enumerate(nibbles)]
    for group, (first, second) in enumerate(runs(codes, 2)):
        sub_scale = _odd(field([sub_scales[group // 4]], group % 4, 3))
        yield Group([*first, *second], scale.as_half() * 0.125, sub_scale, zero=9)


@block_format("IQ1_S", HALF, words(8), shorts(8), codes=(0, 18))
def iq1_s(scale: Words, low: Words, details: Words) -> Iterator[Group]:
    for group, detail in enumerate(details):
        indexes = (field(low, 4 * group + at, 8) | field([detail], at, 3) << 8 for at in range(4))
        codes = [word for index in indexes for word in _nudged(index, detail >> 15)]
        yield Group(codes, scale[0].as_half() * 0.125, _odd(detail >> 12 & 7), zero=9)


@cache
def _grid(quant: Any, factor: int = 1, lift: int = 0) -> Table:
    """Return the `gguf` package's grid: the words of each point, with four values to a word."""
    quant.init_grid()
    points = (np.asarray(quant.grid) * factor + lift).astype(np.uint8).reshape(quant.grid_shape)
    return Table(map(tuple, points.view("<u4").tolist()))


def _points(indexes: Words, grid: Table) -> list[Word]:
    """Return two words for each index, from a grid whose points have 8 values."""
    return [index.gather(grid, part) for index in indexes for part in range(2)]


def _nudged(index: Word, is_down: Word) -> list[Word]:
    """Return the codes of an IQ1 grid point.

    IQ1's values are -1, 0 or 1, moved up or down by an eighth. These codes are 9 more than 8 times that.
    """
    return [word ^ is_down * (2 * EACH_BYTE) for word in _points([index], _grid(gguf.quants.IQ1_S, 8, 10))]


def _odd(number: Word) -> Real:
    return (number << 1 | 1).byte(0)


def _signed(magnitudes: Words, signs: Word) -> list[Word]:
    """Apply one sign bit to each value."""
    return [word.negated(signs, 4 * index) for index, word in enumerate(magnitudes)]


def _signed_by_sevens(magnitudes: Words, signs: Word) -> list[Word]:
    """Apply signs that are stored as four runs of seven bits, each for 8 values."""
    halves = signs & 0x3FFF | signs << 2 & 0x3FFF0000
    return _signed(magnitudes, _with_parity(halves & 0x007F007F | halves << 1 & 0x7F007F00))


def _with_parity(sevens: Word) -> Word:
    """Complete each byte's seven signs with an eighth that makes the number of minuses even."""
    parity = sevens ^ sevens << 4
    parity ^= parity << 2
    return sevens | (parity ^ parity << 1) & 0x80808080
