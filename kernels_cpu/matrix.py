"""What the matrix kernels share: which tokens meet which expert, where results go, and how weights are fetched.

A plain matrix and a stack of experts run the same kernels. A pair is one token with one of its experts, and has one
row of the output. A mat-vec reads each pair's expert from `ids`. A mat-mat reads a route, in int32:

    | where each expert's pairs start, and where the last one's end | the row of x and of the output for each pair |
"""

from typing import NamedTuple

from kernels_cpu.arithmetic import Four
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, prefetch
from kernels_cpu.simd import Floats
from kernels_cpu.sizes import LANES

Destination = tuple[Pointer, Pointer, int, int]
"""The output `[pairs, rows]`, a residual to add, the rows of that residual (0, 1 or `pairs`), and `rows`."""


class Members(NamedTuple):
    """The pairs of one expert. Without a route, they are simply the tokens."""

    places: Pointer
    total: int
    is_routed: bool


_PREFETCH_DISTANCE = 4096  # bytes: more than a tile's largest block, and better than 2048 on a Zen 2


@inline
def tile_count(rows: int) -> int:
    return (rows + LANES - 1) // LANES


@inline
def write(destination: Destination, token: int, tile: int, totals: Floats) -> None:
    output, residual, period, rows = destination
    left = rows - tile * LANES
    if period:
        totals += load(residual + min(token, period - 1) * rows + tile * LANES, left)
    store(output + token * rows + tile * LANES, totals, left)


@inline
def write_four(destination: Destination, members: Members, first: int, tile: int, totals: Four) -> None:
    """For four members, or as many as are left."""
    write(destination, _place(members, first, 1), tile, totals[0])
    if first + 1 < members.total:
        write(destination, _place(members, first + 1, 1), tile, totals[1])
    if first + 2 < members.total:
        write(destination, _place(members, first + 2, 1), tile, totals[2])
    if first + 3 < members.total:
        write(destination, _place(members, first + 3, 1), tile, totals[3])


@inline
def four_inputs(x: Pointer, stride: int, members: Members, first: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Where fewer than four members are left, the last stands in for the others."""
    last = members.total - 1
    return (
        x + _place(members, first, 0) * stride,
        x + _place(members, min(first + 1, last), 0) * stride,
        x + _place(members, min(first + 2, last), 0) * stride,
        x + _place(members, min(first + 3, last), 0) * stride,
    )


@inline
def _place(members: Members, member: int, side: int) -> int:
    return members.places[2 * member + side] if members.is_routed else member


@inline
def members_of(route: Pointer, experts: int, expert: int, tokens: int) -> Members:
    """No experts mean a plain matrix, and that the route is not read."""
    start, stop = (route[expert], route[expert + 1]) if experts else (0, tokens)
    return Members(route + experts + 1 + 2 * start, stop - start, experts > 0)


@inline
def route(task: Task, output: Pointer, ids: Pointer, length: Pointer, used: int, sharing: int, experts: int) -> None:
    """A counting sort of the pairs by expert, in one task. `sharing` pairs have the same row of x."""
    pairs, places = length[0] * used, output + experts + 1
    for expert in range(experts + 1):
        output[expert] = 0
    for pair in range(pairs):
        output[ids[pair]] += 1
    for expert in range(experts):
        output[expert + 1] += output[expert]
    for pair in range(pairs - 1, -1, -1):  # each end moves down to its start
        output[ids[pair]] -= 1
        places[2 * output[ids[pair]]] = pair // sharing
        places[2 * output[ids[pair]] + 1] = pair


@inline
def fetch_ahead(weights: Pointer, size: int) -> None:
    """Ask for the `size` bytes that a stream at `weights` will reach soon. Hardware stops at each page's end."""
    for offset in range(0, size, 64):
        prefetch(weights + _PREFETCH_DISTANCE + offset)
