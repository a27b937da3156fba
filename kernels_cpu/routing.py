"""The kernels that choose each token's experts, and that sum their results."""

import math

import numpy as np

from kernels_cpu.arithmetic import sigmoid
from kernels_cpu.memory import load, store
from kernels_cpu.native import Pointer, Task, as_floats, as_longs, as_words, inline, share
from kernels_cpu.rows import exponentiate
from kernels_cpu.simd import splat
from kernels_cpu.sizes import LANES
from kernels_cpu.sorting import order_row


@inline
def select_experts(
    task: Task, output: Pointer, scores: Pointer, bias: Pointer, is_biased: int, length: Pointer, experts: int,
    used: int, is_sigmoid: int, groups: int, used_groups: int,
) -> None:  # fmt: skip
    """Write the experts with the largest keys, among those of the groups with the largest keys."""
    heap = as_longs(task.scratch)
    keys = as_floats(heap + experts)
    group_keys, size = keys + experts, experts // groups
    best_groups = as_words(group_keys + groups)
    for token in share(task, length[0]):
        for expert in range(0, experts, LANES):
            left = experts - expert
            values = load(scores + token * experts + expert, left)
            values = sigmoid(values) if is_sigmoid else values
            store(keys + expert, values + load(bias + expert, left) if is_biased else values, left)
        if used_groups < groups:
            for group in range(groups):
                best = second = np.float32(-math.inf)
                for expert in range(group * size, (group + 1) * size):
                    best, second = max(best, keys[expert]), max(second, min(best, keys[expert]))
                group_keys[group] = best + second if is_biased else best
            order_row(best_groups, as_words(group_keys), groups, groups, -1, heap)
            for place in range(used_groups, groups):
                for expert in range(size):
                    keys[best_groups[place] * size + expert] = -math.inf
        order_row(output + token * used, as_words(keys), experts, used, -1, heap)


@inline
def _weigh(
    weights: Pointer, scores: Pointer, ids: Pointer, experts: int, used: int, is_softmax: int, is_sigmoid: int,
    normalizes: int,
) -> float:  # fmt: skip
    """Write one token's weights, and return what they are still to be divided by."""
    peak = np.float32(-math.inf)
    for place in range(used):
        weights[place] = scores[ids[place]] if is_softmax or is_sigmoid else 1.0
        peak = max(peak, weights[place])
    if is_softmax and normalizes:
        return exponentiate(weights, used, peak)
    if is_softmax:
        for expert in range(experts):
            weights[used + expert] = scores[expert]
            peak = max(peak, scores[expert])
        exponentiate(weights, used, peak)
        return exponentiate(weights + used, experts, peak)
    for place in range(0, used if is_sigmoid else 0, LANES):
        store(weights + place, sigmoid(load(weights + place, used - place)), used - place)
    total = np.float32(1e-20)
    for place in range(used):
        total += weights[place]
    return float(total) if normalizes else 1.0


@inline
def mix_experts(
    task: Task, output: Pointer, results: Pointer, scores: Pointer, ids: Pointer, addend: Pointer, period: int,
    length: Pointer, experts: int, used: int, width: int, is_softmax: int, is_sigmoid: int, normalizes: int,
    scale: float,
) -> None:  # fmt: skip
    """Sum each token's experts, weighted by their probabilities.

    A period of zero means that there is no addend. Tasks share vectors, and not tokens, as there may be just one.
    """
    weights, vectors = as_floats(task.scratch), (width + LANES - 1) // LANES
    own = share(task, length[0] * vectors)
    for token in range(own.start // vectors, (own.stop + vectors - 1) // vectors):
        own_scores, own_ids = scores + token * experts, ids + token * used
        factor = scale / _weigh(weights, own_scores, own_ids, experts, used, is_softmax, is_sigmoid, normalizes)
        addend_row = addend + token % max(period, 1) * width
        for vector in range(max(0, own.start - token * vectors), min(vectors, own.stop - token * vectors)):
            column, left, total = vector * LANES, width - vector * LANES, splat(0.0)
            for place in range(used):
                total += load(results + (token * used + place) * width + column, left) * weights[place]
            total *= factor
            store(output + token * width + column, total + load(addend_row + column, left) if period else total, left)
