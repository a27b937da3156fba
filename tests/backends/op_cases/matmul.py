"""Op cases for matmuls, experts and the other linear algebra."""

import numpy as np
import torch

from gpullm.graph import constant, ops
from gpullm.graph.ops.indexing import stored_rows
from gpullm.graph.ops.matmul import mul_mat_heads
from gpullm.graph.ops.routing import mix_experts, select_experts
from gpullm.quant import FORMATS, block_values
from tests.backends.op_cases.table import (
    FLOAT16,
    FLOAT32,
    INT8,
    TYPICAL_FORMATS,
    WHOLE,
    add,
    odd_columns,
)


def mul_mat(make, *, dtype, rows=77, columns=None, added=None):
    columns = columns or odd_columns(dtype)
    (matrix, weights), (x, values) = make.matrix(dtype, rows, columns), make.rows(columns)
    if added is None:
        return ops.mul_mat(matrix, x), values @ weights.T
    x = x * constant(np.ones(columns, np.float32))  # now it lives in the arena, and is a candidate for overwriting
    other, other_values = {
        "input": lambda: (x, values),
        "bias": lambda: make.fixed(rows),
        "residual": lambda: make.rows(rows),
    }[added]()
    return ops.mul_mat(matrix, x) + other, values @ weights.T + other_values


def mul_mat_of_extremes(make, *, dtype, kind, is_routed):
    """Use activations that int8 and float16 hold exactly, so that only an overflow can cause an error."""
    matrix, weights = make.matrix(dtype, 32, 256)
    values = np.zeros((make.tokens, 256))
    if kind == "outlier":
        values[:, 5] = 100_000
    else:
        values[:, 32:64] = 3000
    x, values = make.feed(values)
    if not is_routed:
        return ops.mul_mat(matrix, x), values @ weights.T
    ids, _ = make.feed([[1, 0]] * make.tokens)
    return ops.mul_mat_id(ops.reshape(matrix, 2, 16, -1), x, ids), (values @ weights.T).unflatten(1, (2, 16)).flip(1)


def mul_mat_id(make, *, dtype, experts=3, used=2, rows=21, columns=None, is_shared=True):
    """Route unevenly: the last expert is popular, and with more than three, the first is never chosen."""
    columns = columns or max(3 * block_values(dtype), 96) // (3 if block_values(dtype) == 256 else 1)
    (stack, weights), (x, values) = (
        make.matrix(dtype, experts, rows, columns),
        make.rows(1 if is_shared else used, columns),
    )
    ids, chosen = make.feed(make.random.integers(experts > 3, experts + 1, (make.tokens, used)).clip(max=experts - 1))
    return ops.mul_mat_id(stack, x, ids), (weights[chosen] @ values[..., None])[..., 0]


def by_head(make, *, dtype):
    (stack, weights), (x, values) = make.matrix(dtype, 3, 21, 96), make.rows(3, 96)
    return mul_mat_heads(stack, x), (weights @ values[..., None])[..., 0]


def mixture(make, *, experts, used, is_biased):
    """Build a whole MoE layer, from its scores to the residual stream. No token's top scores are close to a tie."""
    (x, values), (residual, residual_values) = make.rows(96), make.rows(37)
    scores, score_values = make.feed([make.random.permutation(experts) / 4 + 200 for _ in range(make.tokens)])
    (stack, weights), (biases, bias_values) = make.matrix("F16", experts, 37, 96), make.fixed(experts, 37, spread=9)
    ids, (best, chosen) = ops.top_k(scores, used), score_values.topk(used)
    results, expected = ops.mul_mat_id(stack, x, ids), (weights[chosen] @ values[:, None, :, None])[..., 0]
    if is_biased:
        results, expected = results + stored_rows(biases, ids), expected + bias_values[chosen]
    mixed, expected = mix_experts(results, scores, ids), (best.softmax(-1)[..., None] * expected).sum(1)
    return (mixed + residual * 9, expected + residual_values * 9) if is_biased else (mixed, expected)


def routing(make, *, experts, used, gating, is_biased=False, groups=(1, 1), normalizes=True):
    """Choose experts as transformers' DeepSeek V2 and V3 do, and sum made-up results, which differ by place."""
    (scores, score_values), (bias, bias_values) = make.rows(experts, spread=2), make.fixed(experts, spread=0.1)
    (results, values), (groups, used_groups) = make.rows(used, 37), groups
    probabilities = score_values.softmax(-1) if gating == "softmax" else score_values.sigmoid()
    keys = (probabilities + bias_values * is_biased).unflatten(-1, (groups, -1))
    worst = keys.topk(2 if is_biased else 1).values.sum(-1).topk(groups - used_groups, largest=False).indices
    chosen = keys.scatter(1, worst[..., None].expand(-1, -1, keys.shape[-1]), -torch.inf).flatten(1).topk(used).indices
    weights = probabilities.gather(1, chosen) if gating != "none" else torch.ones(chosen.shape)
    weights = weights / weights.sum(-1, keepdim=True) if normalizes else weights
    choice = {"bias": bias if is_biased else None, "groups": groups, "used_groups": used_groups}
    ids = select_experts(scores, used, gating=gating, **choice)
    mixed = mix_experts(results, scores, ids, gating=gating, normalizes=normalizes, scale=2.5)
    return mixed, 2.5 * (weights[..., None] * values).sum(1)


def mul_mat_id_of_computed_experts(make):
    (stack, weights), (x, values), (ids, chosen) = (
        make.fixed(4, 21, 37),
        make.fixed(5, 37),
        make.hold(make.random.integers(0, 4, (5, 2))),
    )
    return ops.mul_mat_id(stack * 2, x, ids), (2 * weights[chosen] @ values[:, None, :, None])[..., 0]


def mul_mat_of_activations(make, *, matrix_shape, x_shape):
    """Use values beyond float16, to which a constant matrix might be rounded."""
    (matrix, weights), (x, values) = make.fixed(*matrix_shape), make.fixed(*x_shape)
    if len(matrix_shape) > 2 and x_shape[-3] > matrix_shape[-3]:
        weights = weights.repeat_interleave(x_shape[-3] // matrix_shape[-3], -3)
    return ops.mul_mat(matrix * 2**20, x), values @ weights.mT * 2**20


def mul_mat_in_batches(make, *, matrix_shape, x_shape):
    (matrix, weights), (x, values) = make.matrix("Q8_0", *matrix_shape), make.fixed(*x_shape)
    if len(matrix_shape) > 2:
        weights = weights.repeat_interleave(x_shape[0] // matrix_shape[0], 0)
    return ops.mul_mat(matrix, x)[None], (values @ weights.mT)[None]


def out_prod(make):
    (x, first), (y, second) = make.fixed(1, 19, 67), make.fixed(3, 19, 5)
    return ops.out_prod(x, y), torch.einsum("nm,bnp->bpm", first[0], second)


def solve_tri(make, *, size, columns, lower):
    """Solve a triangular system whose other half, which must not be read, holds NaN."""
    values = make.random.normal(0, 1 / size, (2, 3, size, size)) + np.eye(size) * 2
    triangle, values = make.hold(np.where(np.tri(size) if lower else np.tri(size).T, values, np.nan))
    right, right_values = make.fixed(2, 3, size, columns)
    expected = torch.linalg.solve_triangular(values.nan_to_num(), right_values, upper=not lower)
    return ops.solve_tri(triangle, right, lower=lower), expected


for dtype in FORMATS:
    rounding = FLOAT32 if block_values(dtype) == 1 else INT8
    add(mul_mat, [(1, 1), (3, 4)], rounding, repeats=dtype in TYPICAL_FORMATS, dtype=dtype)
    add(mul_mat_id, [(1, 1)], rounding, repeats=False, dtype=dtype)
    on_cuda = FLOAT16 if block_values(dtype) == 1 else INT8
    add(mul_mat, [(13, 16)], rounding, on_cuda, repeats=dtype in ("F16", "Q4_0"), dtype=dtype)
    add(mul_mat_id, [(5, 6)], rounding, on_cuda, repeats=False, dtype=dtype, experts=2)
add(mul_mat, [(50, 50), (133, 512)], INT8, repeats=False, dtype="Q4_0", rows=150, columns=160)
add(mul_mat, [(2, 2), (33, 64)], INT8, repeats=False, dtype="Q4_0", rows=70, columns=32 * 83)  # several splits
for added in ("residual", "bias"):
    add(mul_mat, [(7, 16)], INT8, repeats=False, dtype="Q4_K", rows=70, added=added)
    add(mul_mat, [(66, 70)], INT8, repeats=False, dtype="Q8_0", rows=21, columns=96, added=added)
for added in ("residual", "bias", "input"):
    add(mul_mat, [(1, 1), (7, 16)], FLOAT32, FLOAT16, dtype="F32", rows=96, columns=96, added=added)
    add(mul_mat, [(1, 1), (7, 16)], INT8, dtype="Q8_0", rows=96, columns=96, added=added)
    add(mul_mat, [(1, 2), (2, 2)], INT8, repeats=False, dtype="Q4_0", rows=96, columns=96, added=added)
for dtype in ("F16", "Q8_0", "Q4_K"):
    for kind in ("outlier", "block"):
        for is_routed in (False, True) if dtype != "F16" else (False,):
            options = {"dtype": dtype, "kind": kind, "is_routed": is_routed}
            add(mul_mat_of_extremes, [(1, 1), (4, 4), (5, 16)], FLOAT32, FLOAT16, repeats=False, **options)
for is_shared in (False, True):
    add(mul_mat_id, [(3, 4), (37, 40)], INT8, dtype="Q4_0", experts=5, used=3, is_shared=is_shared)
add(mul_mat_id, [(5, 6)], FLOAT32, dtype="F16", experts=20, used=3, is_shared=False)
add(mul_mat_id, [(130, 140)], FLOAT32, FLOAT16, repeats=False, dtype="F16", experts=2, used=1)
add(mixture, [(1, 1), (3, 4)], experts=256, used=19, is_biased=False)
add(mixture, [(3, 4)], experts=32, used=4, is_biased=True)
add(mixture, [(5, 16)], FLOAT32, FLOAT16, repeats=False, experts=32, used=4, is_biased=True)
add(routing, [(1, 1), (9, 12)], experts=160, used=19, gating="sigmoid", is_biased=True, groups=(8, 3))
add(routing, [(9, 12)], experts=150, used=6, gating="softmax", groups=(5, 2), normalizes=False)
add(routing, [(9, 12)], experts=6, used=2, gating="sigmoid", is_biased=True, normalizes=False)
add(routing, [(9, 12)], experts=8, used=4, gating="softmax", is_biased=True, groups=(4, 2))
add(routing, [(9, 12)], experts=8, used=2, gating="none", normalizes=False)
add(mul_mat_id_of_computed_experts, WHOLE)
for matrix_shape, x_shape in (((77, 37), (67, 37)), ((2, 5, 19), (3, 6, 7, 19)), ((3, 5, 19), (1, 7, 19))):
    add(mul_mat_of_activations, WHOLE, matrix_shape=matrix_shape, x_shape=x_shape)
for matrix_shape, x_shape in (((21, 64), (64,)), ((21, 64), (2, 3, 64)), ((2, 21, 64), (4, 3, 64))):
    add(mul_mat_in_batches, WHOLE, INT8, matrix_shape=matrix_shape, x_shape=x_shape)
add(out_prod, WHOLE)
for size, columns, lower in ((1, 1, True), (37, 19, True), (9, 3, False)):
    add(solve_tri, WHOLE, size=size, columns=columns, lower=lower)
add(by_head, [(1, 1), (5, 16)], INT8, repeats=False, dtype="Q8_0")
