"""The packing of a block's integers into its bytes, as plain data: a byte is a sum of terms, rounded up."""

from collections.abc import Sequence
from typing import NamedTuple

from gpullm.quant.bit_fields import runs


class Term(NamedTuple):
    """One term of a byte: `(numbers[number] >> shift & mask) * weight`."""

    number: int
    shift: int
    mask: int
    weight: float


Bytes = list[list[Term]]


class Numbers(NamedTuple):
    """The indexes of a block's integers, which every encoder lists in this order."""

    codes: range
    steps: range  # for each group: its sub-scale, or the bits of its scale in a format that has no sub-scales
    minimums: range  # the same for its minimum
    scale: int  # the bits of the half that multiplies the sub-scales
    minimum_scale: int

    @classmethod
    def of(cls, values: int, groups: int) -> "Numbers":
        """Return the indexes for a block of so many values and groups."""
        middle, end = values + groups, values + 2 * groups
        return cls(range(values), range(values, middle), range(middle, end), end, end + 1)


def halves(*numbers: int) -> Bytes:
    """Pack 16-bit numbers, little-endian."""
    return [[Term(number, shift, 0xFF, 1)] for number in numbers for shift in (0, 8)]


def planes(numbers: Sequence[int], width: int, *, run: int = 1, shift: int = 0) -> Bytes:
    """Pack `width` bits of each number, from bit `shift`.

    They fill the lowest bits of a run of bytes, then the next.
    """
    return [
        [Term(number, shift, (1 << width) - 1, 1 << width * place) for place, number in enumerate(part[byte::run])]
        for part in runs(numbers, run * 8 // width)
        for byte in range(run)
    ]


def bit_stream(fields: Sequence[tuple[int, int, int]]) -> Bytes:
    """Pack bit fields end to end, little-endian. Each is a number, its first bit, and how many bits."""
    bits = [(number, shift + bit) for number, shift, width in fields for bit in range(width)]
    return [[Term(*bit, 1, 1 << place) for place, bit in enumerate(byte)] for byte in runs(bits, 8)]


def base_three(numbers: Sequence[int], *, run: int) -> Bytes:
    """Pack ternary digits. Each of `run` bytes is a fraction of 256, whose digits are every `run`th number."""
    return [
        [Term(number, 0, 3, 256 / 3**place) for place, number in enumerate(numbers[byte::run], start=1)]
        for byte in range(run)
    ]


def six_bit_factors(block: Numbers) -> Bytes:
    """Pack the 6-bit sub-scales and minimums of Q4_K and Q5_K.

    Groups 0 to 3 have a byte for each factor. Groups 4 to 7 have a nibble, and the two bits that those left over.
    """
    firsts = [
        [Term(factors[group], 0, 63, 1), Term(factors[group + 4], 4, 3, 64)]
        for factors in (block.steps, block.minimums)
        for group in range(4)
    ]
    return firsts + planes([*block.steps[4:], *block.minimums[4:]], 4, run=4)
