"""What the matrix kernels share: where a tile's results go, and how weights are fetched."""

from kernels_cpu.arithmetic import Four
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, inline, prefetch
from kernels_cpu.simd import Floats
from kernels_cpu.sizes import LANES

Destination = tuple[Pointer, Pointer, int, int]
"""The output `[tokens, rows]`, a residual to add, the rows of that residual (0, 1 or `tokens`), and `rows`."""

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
def write_four(destination: Destination, token: int, left: int, tile: int, totals: Four) -> None:
    """For four tokens, or as many as are left."""
    write(destination, token, tile, totals[0])
    if left > 1:
        write(destination, token + 1, tile, totals[1])
    if left > 2:
        write(destination, token + 2, tile, totals[2])
    if left > 3:
        write(destination, token + 3, tile, totals[3])


@inline
def fetch_ahead(weights: Pointer, size: int) -> None:
    """Ask for the `size` bytes that a stream at `weights` will reach soon. Hardware stops at each page's end."""
    for offset in range(0, size, 64):
        prefetch(weights + _PREFETCH_DISTANCE + offset)
