"""Kernels that work on one row at a time.

Their tensors are `[length[0] * inner, width]`. A second operand has `period` rows, which repeat.
"""

import math
from typing import Any

import numpy as np

from kernels_cpu.arithmetic import exp
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, inline, share
from kernels_cpu.simd import Floats, lane_numbers, max_lanes, maximum, splat, sum_lanes, where_less
from kernels_cpu.sizes import LANES

_RUN = 256 * LANES  # values that are summed in float32 before a float64 takes over, since a row may have millions


def _summer(squares: bool) -> Any:
    @inline
    def sum_row(row: Pointer, width: int, center: float) -> float:
        total = 0.0
        for start in range(0, width, _RUN):
            totals = splat(0.0)
            for column in range(start, min(width, start + _RUN), LANES):
                values = where_less(lane_numbers(), width - column, load(row + column, width - column) - center, 0.0)
                totals += values * values if squares else values
            total += sum_lanes(totals)
        return total

    return sum_row


_sum, _sum_of_squares = _summer(squares=False), _summer(squares=True)


def normalize(op: str) -> Any:
    """Return the kernel of `norm`, `rms_norm` or `l2_norm`, with an optional weight."""
    is_centered, is_unit = op == "norm", op == "l2_norm"

    @inline
    def kernel(
        task: Task, output: Pointer, x: Pointer, weight: Pointer, period: int, length: Pointer, inner: int, width: int,
        epsilon: float,
    ) -> None:  # fmt: skip
        """A period of zero means that there is no weight."""
        for row in share(task, length[0] * inner):
            center = np.float32(_sum(x + row * width, width, 0.0) / width if is_centered else 0.0)
            squares = _sum_of_squares(x + row * width, width, center)
            scale = 1 / (max(math.sqrt(squares), epsilon) if is_unit else math.sqrt(squares / width + epsilon))
            weight_row = weight + row % max(period, 1) * width
            for column in range(0, width, LANES):
                at, left = row * width + column, width - column
                values = (load(x + at, left) - center) * scale
                store(output + at, values * load(weight_row + column, left) if period else values, left)

    return kernel


@inline
def sum_rows(task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int, width: int, factor: float) -> None:
    """Write each row's sum, times a factor."""
    for row in share(task, length[0] * inner):
        output[row] = _sum(x + row * width, width, 0.0) * factor


@inline
def max_rows(task: Task, output: Pointer, x: Pointer, length: Pointer, inner: int, width: int) -> None:
    """Write each row's largest value, or NaN if it has one."""
    for row in share(task, length[0] * inner):
        peak = x[row * width]
        for column in range(1, width):
            value = x[row * width + column]
            peak = value if value > peak or value != value else peak
        output[row] = peak


@inline
def soft_max(
    task: Task, output: Pointer, x: Pointer, mask: Pointer, period: int, length: Pointer, inner: int, width: int,
    scale: float,
) -> None:  # fmt: skip
    """Write the softmax of each row of `x * scale + mask`. A period of zero means that there is no mask."""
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
def relative_bias(
    task: Task, output: Pointer, x: Pointer, table: Pointer, sinks: Pointer, positions: Pointer, length: Pointer,
    heads: int, size: int, width: int,
) -> None:  # fmt: skip
    """Write attention's bias for the last keys of each token's span, and then zeros."""
    for row in share(task, length[0] * heads):
        keys = min(width, positions[row // heads] + 1)
        for column in range(0, width, LANES):
            total, left = splat(0.0), keys - column
            if left > 0:
                for at in range(size):
                    total += load(table + ((at + 1) * width - left), left) * x[row * size + at]
                total = where_less(lane_numbers(), left, total - sinks[row], 0.0)
            store(output + row * width + column, total, width - column)


@inline
def depth_attention(
    task: Task, output: Pointer, x: Pointer, blocks: Pointer, query: Pointer, length: Pointer, count: int, width: int,
    epsilon: float,
) -> None:  # fmt: skip
    """Write the attention of one query over each token's normalized `blocks` and `x`."""
    weights = as_floats(task.scratch)
    scales = weights + count + 1
    for token in share(task, length[0]):
        own, last, peak = blocks + token * count * width, x + token * width, np.float32(-math.inf)
        for index in range(count + 1):
            source, products = own + index * width if index < count else last, splat(0.0)
            for column in range(0, width, LANES):
                terms = load(source + column, width - column) * load(query + column, width - column)
                products += where_less(lane_numbers(), width - column, terms, 0.0)
            scales[index] = 1 / math.sqrt(_sum_of_squares(source, width, 0.0) / width + epsilon)
            weights[index] = sum_lanes(products) * scales[index] / math.sqrt(width)
            peak = max(peak, weights[index])
        factor = 1 / exponentiate(weights, count + 1, peak)
        for index in range(count + 1):
            weights[index] *= scales[index] * factor
        for column in range(0, width, LANES):
            total = load(last + column, width - column) * weights[count]
            for index in range(count):
                total += load(own + index * width + column, width - column) * weights[index]
            store(output + token * width + column, total, width - column)


@inline
def within_row(scores: Floats, left: int) -> Floats:
    """Return the scores with minus infinity in the lanes past the row's end."""
    return where_less(lane_numbers(), left, scores, -math.inf)


@inline
def exponentiate(scores: Pointer, width: int, peak: float) -> float:
    """Replace each score by `exp(score - peak)`, and return their sum."""
    totals = splat(0.0)
    for column in range(0, width, LANES):
        left = width - column
        weights = exp(within_row(load(scores + column, left), left) - peak)
        store(scores + column, weights, left)
        totals += weights
    return sum_lanes(totals)
