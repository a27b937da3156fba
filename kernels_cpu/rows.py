"""Kernels that work on one row at a time.

Their tensors are `[length[0] * inner, width]`. A second operand has `period` rows, which repeat.
"""

import math
from typing import Any

from kernels_cpu.arithmetic import exp
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, inline, share
from kernels_cpu.simd import Floats, lane_numbers, max_lanes, maximum, splat, sum_lanes, where_less
from kernels_cpu.sizes import LANES

_ELEMENTWISE = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "swiglu": lambda gate, up: gate / (exp(gate * -1.0) + 1.0) * up,
}


def elementwise(op: str) -> Any:
    combine = inline(_ELEMENTWISE[op])

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, other: Pointer, period: int, length: Pointer, inner: int, width: int
    ) -> None:
        for row in share(task, length[0] * inner):
            other_row = other + row % period * width
            for column in range(0, width, LANES):
                at, left = row * width + column, width - column
                store(output + at, combine(load(x + at, left), load(other_row + column, left)), left)

    return kernel


def copy(indexed: str) -> Any:
    """Copies rows, and converts them as the pointers' types ask. `indexed` is "source", "output" or "neither"."""
    gathers, scatters = indexed == "source", indexed == "output"

    @inline
    def kernel(task: Task, output: Pointer, source: Pointer, indexes: Pointer, length: Pointer, width: int) -> None:
        for row in share(task, length[0]):
            source_row = source + (indexes[row] if gathers else row) * width
            output_row = output + (indexes[row] if scatters else row) * width
            for column in range(0, width, LANES):
                store(output_row + column, load(source_row + column, width - column), width - column)

    return kernel


@inline
def rms_norm(
    task: Task, output: Pointer, x: Pointer, weight: Pointer, period: int, length: Pointer, inner: int, width: int,
    epsilon: float,
) -> None:  # fmt: skip
    """A period of zero means that there is no weight."""
    for row in share(task, length[0] * inner):
        squares = splat(0.0)
        for column in range(0, width, LANES):
            values = load(x + row * width + column, width - column)
            squares += values * values
        scale = 1 / math.sqrt(sum_lanes(squares) / width + epsilon)
        weight_row = weight + row % max(period, 1) * width
        for column in range(0, width, LANES):
            at, left = row * width + column, width - column
            values = load(x + at, left) * scale
            store(output + at, values * load(weight_row + column, left) if period else values, left)


@inline
def soft_max(
    task: Task, output: Pointer, x: Pointer, mask: Pointer, period: int, length: Pointer, inner: int, width: int,
    scale: float,
) -> None:  # fmt: skip
    """A period of zero means that there is no mask."""
    for row in share(task, length[0] * inner):
        result, mask_row = output + row * width, mask + row % max(period, 1) * width
        peaks = splat(-math.inf)
        for column in range(0, width, LANES):
            left = width - column
            scores = load(x + row * width + column, left) * scale
            if period:
                scores += load(mask_row + column, left)
            store(result + column, scores, left)
            peaks = maximum(peaks, within_row(scores, left))
        total = exponentiate(result, width, max_lanes(peaks))
        for column in range(0, width, LANES):
            store(result + column, load(result + column, width - column) / total, width - column)


@inline
def within_row(scores: Floats, left: int) -> Floats:
    """Lanes past the row's end get a score that counts for nothing."""
    return where_less(lane_numbers(), left, scores, -math.inf)


@inline
def exponentiate(scores: Pointer, width: int, peak: float) -> float:
    """Replace each score by `exp(score - peak)`, and give their sum."""
    totals = splat(0.0)
    for column in range(0, width, LANES):
        left = width - column
        weights = exp(within_row(load(scores + column, left), left) - peak)
        store(scores + column, weights, left)
        totals += weights
    return sum_lanes(totals)
