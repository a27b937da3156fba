"""The graph allocator: a pure function from lifetimes to offsets in one arena."""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple


class Lifetime(NamedTuple):
    """The size of a buffer, and the steps during which it is live."""

    size: int
    first: int  # the step that writes it
    last: int  # the last step that reads it
    overwrites: int | None = None  # an earlier lifetime that the writing step can safely overwrite as it reads it


def allocate(lifetimes: Sequence[Lifetime], alignment: int) -> tuple[list[int], int]:
    """Return offsets for lifetimes given in order of `first`, and the arena's size.

    No two that are live at the same step overlap, except that one takes exactly the place of the one it `overwrites`
    if that ends there and has the same size. Any other takes the lowest gap that holds it.
    """
    offsets: list[int] = []
    live: list[tuple[int, int]] = []  # offset and index, by offset
    arena = 0
    for index, (size, first, _, overwrites) in enumerate(lifetimes):
        live = [(offset, other) for offset, other in live if lifetimes[other].last >= first]
        if overwrites is not None and (lifetimes[overwrites].last, lifetimes[overwrites].size) == (first, size):
            place = offsets[overwrites]
        else:
            place = 0
            for offset, other in live:
                if place + size <= offset:
                    break
                place = -(-(offset + lifetimes[other].size) // alignment) * alignment
        offsets.append(place)
        insort(live, (place, index))
        arena = max(arena, place + size)
    return offsets, arena


def pack(sizes: Sequence[int], alignment: int) -> tuple[list[int], int]:
    """Return the offsets of buffers that are all live at once, and their total size."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(-(-end // alignment) * alignment)
        end = offsets[-1] + size
    return offsets, end
