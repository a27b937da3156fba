"""Helpers that unpack the bit fields in which formats store small numbers."""

from collections.abc import Sequence
from typing import TypeVar

from gpullm.quant.algebra import Real, Word

Item = TypeVar("Item")
Words = Sequence[Word]

EACH_BYTE = 0x01010101


def runs(items: Sequence[Item], length: int) -> list[Sequence[Item]]:
    """Split items into consecutive runs of this length."""
    return [items[start : start + length] for start in range(0, len(items), length)]


def bits(word: Word, start: int, count: int, *, to: int = 0) -> Word:
    """Extract, in every byte, `count` bits from bit `start`, and move them to bit `to`."""
    moved = word >> (start - to) if start >= to else word << (to - start)
    return moved & (((1 << count) - 1 << to) * EACH_BYTE)


def planes(packed: Words, width: int, *, to: int = 0, run: int = 8) -> list[Word]:
    """Unpack each run of words into bit planes: the lowest `width` bits of all its bytes, then the next, and so on."""
    return [bits(word, at, width, to=to) for part in runs(packed, run) for at in range(0, 8, width) for word in part]


def joined(low: Words, high: Words) -> list[Word]:
    """Combine low and high bits, word by word."""
    return [first | second for first, second in zip(low, high, strict=True)]


def spread(word: Word, start: int, *, to: int = 0) -> Word:
    """Spread the four bits from bit `start`, one to a byte, at bit `to`.

    The product holds four copies, 7 bits apart.
    """
    return ((word >> start & 0xF) * (0x00204081 << to)) & (EACH_BYTE << to)


def field(packed: Words, index: int, width: int) -> Word:
    """Return field `index` of those that lie side by side, `width` bits each."""
    word, start = divmod(index * width, 32)
    return packed[word] >> start & (1 << width) - 1


def byte_at(packed: Words, index: int, *, signed: bool = False) -> Real:
    """Return byte `index` of a list of words, as a real."""
    return packed[index // 4].byte(index % 4, signed=signed)
