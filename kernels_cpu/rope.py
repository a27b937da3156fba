"""The RoPE kernels: one table of angles for each step, and a rotation by it for each layer."""

import math
from typing import Any

import numpy as np

from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, share
from kernels_cpu.simd import interleave, unzip
from kernels_cpu.sizes import LANES


@inline
def table(
    task: Task, output: Pointer, positions: Pointer, frequencies: Pointer, length: Pointer, pairs: int,
    magnitude: float, is_per_pair: int,
) -> None:  # fmt: skip
    """Write each token's cosines and then its sines to `output`, which is `[tokens, 2, pairs]`.

    There is a position for each token, or with `is_per_pair` for each of its pairs.
    """
    for token in share(task, length[0]):
        for pair in range(pairs):
            position = positions[token * pairs + pair if is_per_pair else token]
            angle = np.float64(np.float32(position) * frequencies[pair])
            output[2 * token * pairs + pair] = math.cos(angle) * magnitude
            output[(2 * token + 1) * pairs + pair] = math.sin(angle) * magnitude


def rotate(neox: bool) -> Any:
    """Return the kernel that rotates each head by the table. With `neox`, a pair's values lie `pairs` apart."""

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, table: Pointer, pairs: int, length: Pointer, heads: int, size: int
    ) -> None:
        for row in share(task, length[0] * heads):
            source, result, cosines = x + row * size, output + row * size, table + row // heads * 2 * pairs
            for start in range(0, pairs, LANES):
                left = pairs - start
                if neox:
                    first, second = load(source + start, left), load(source + pairs + start, left)
                else:
                    low, high = load(source + 2 * start, 2 * left), load(source + 2 * start + LANES, 2 * left - LANES)
                    first, second = unzip(low, high)
                cosine, sine = load(cosines + start, left), load(cosines + pairs + start, left)
                first, second = first * cosine - second * sine, first * sine + second * cosine
                if neox:
                    store(result + start, first, left)
                    store(result + pairs + start, second, left)
                else:
                    low, high = interleave(first, second)
                    store(result + 2 * start, low, 2 * left)
                    store(result + 2 * start + LANES, high, 2 * left - LANES)
            for column in range(2 * pairs, size, LANES):
                store(result + column, load(source + column, size - column), size - column)

    return kernel
