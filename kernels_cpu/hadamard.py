"""The fast Walsh-Hadamard transform. Its tensors are `[length[0] * inner, width]`."""

import math

from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, share
from kernels_cpu.simd import unzip
from kernels_cpu.sizes import LANES


@inline
def transform(
    task: Task, output: Pointer, x: Pointer, signs: Pointer, length: Pointer, inner: int, width: int, block_size: int
) -> None:
    """Transform each block of `x * signs`: 32 values at a time in registers, and then between those in the cache."""
    scale = 1 / math.sqrt(block_size)
    for block in share(task, length[0] * inner * (width // block_size)):
        start = block * block_size
        source, result, own_signs = x + start, output + start, signs + start % width
        for at in range(0, block_size, 2 * LANES):
            low = load(source + at, LANES) * load(own_signs + at, LANES)
            high = load(source + at + LANES, LANES) * load(own_signs + at + LANES, LANES)
            # Each round also rotates the five bits of a value's index, so that they end where they began.
            for _ in range(5):
                even, odd = unzip(low, high)
                low, high = even + odd, even - odd
            store(result + at, low * scale, LANES)
            store(result + at + LANES, high * scale, LANES)
        distance = 2 * LANES
        while distance < block_size:
            for pair in range(0, block_size // 2, LANES):
                place = result + pair + (pair & -distance)
                low, high = load(place, LANES), load(place + distance, LANES)
                store(place, low + high, LANES)
                store(place + distance, low - high, LANES)
            distance *= 2
