"""Op cases for the ops along the last axis."""

import numpy as np
import torch
from torch.nn import functional

from gpullm.graph import constant, ops
from gpullm.graph.ops.hadamard import hadamard
from tests.backends.op_cases.table import (
    SMALL,
    WHOLE,
    add,
)


def rms_norm(make, *, shape, weighted):
    (x, values), (weight, weight_values) = make.rows(*shape, spread=0.01), make.fixed(shape[-1])
    normed, expected = ops.rms_norm(x, epsilon=1e-4), torch.nn.functional.rms_norm(values, shape[-1:], eps=1e-4)
    return (normed * weight, expected * weight_values) if weighted else (normed, expected)


def soft_max(make, *, shape, masked):
    x, values = make.rows(*shape, spread=8)
    if not masked:
        return ops.soft_max(x, scale=0.5), torch.softmax(values * 0.5, -1)
    mask = np.where(make.random.random(shape) < 0.5, -np.inf, -200).astype(np.float32)
    mask[..., 0] = -200
    return ops.soft_max(x, constant(mask), scale=0.5), torch.softmax(values * 0.5 + torch.from_numpy(mask), -1)


def alibi(make, *, heads):
    """Compare with the ALiBi slopes of transformers' BLOOM, which has a `max_bias` of 8."""
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    slopes = build_alibi_tensor(torch.ones(1, 2), heads, torch.float64)[:, :, 1:]
    (x, values), (mask, distances) = make.rows(heads, 3, 19), make.fixed(3, 19, spread=5)
    return ops.soft_max(x, mask, scale=0.5, max_bias=8), torch.softmax(values * 0.5 + distances * slopes, -1)


def soft_max_with_a_broadcast_mask(make):
    (x, values), (mask, mask_values) = make.rows(4, 3, 19), make.rows(4, 1, 19)
    return ops.soft_max(x, mask, scale=2), torch.softmax(values * 2 + mask_values, -1)


def norm(make, *, shape):
    """Use a mean far from zero, so that a variance taken in one pass would lose its digits."""
    x, values = make.rows(*shape, mean=0.3, spread=0.01)
    weight, weight_values = make.fixed(shape[-1])
    return ops.norm(x, epsilon=1e-4) * weight, functional.layer_norm(values, shape[-1:], weight_values, eps=1e-4)


def l2_norm(make):
    x, values = make.feed(make.random.normal(size=(make.tokens, 3, 37)) * [[1], [1e-3], [0]])
    return ops.l2_norm(x, epsilon=0.1), functional.normalize(values, dim=-1, eps=0.1)


def walsh_hadamard(make, *, shape, block_size):
    (x, values), (signs, sign_values) = make.rows(*shape), make.hold(make.random.choice([-1.0, 1.0], shape[-1]))
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < block_size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    blocks = (values * sign_values).reshape(-1, block_size) @ matrix / block_size**0.5
    return hadamard(x, signs, block_size), blocks.reshape(values.shape)


def group_norm(make):
    x, values = make.rows(6, 5, 7, mean=1)
    return ops.group_norm(x, 3, epsilon=0.01), functional.group_norm(values, 3, eps=0.01)


def of_one_row(make, *, op):
    x, values = make.fixed(37, mean=1)
    expected = {
        "rms_norm": functional.rms_norm(values, [37], eps=1e-6),
        "soft_max": values.softmax(0),
        "mean": values.mean(0, keepdim=True),
        "argmax": values.argmax(0, keepdim=True),
        "argsort": values.argsort(),
    }
    return getattr(ops, op)(x)[None], expected[op][None]


def sums(make, *, op, shape):
    x, values = make.rows(*shape, mean=1)
    return getattr(ops, op)(x), (torch.mean if op == "mean" else torch.sum)(values, -1, keepdim=True)


def sum_of_many(make):
    """Sum values that, added one after another in float32, would be off by far more than the tolerance."""
    x, values = make.hold(np.full((1001, 1003), 0.1))
    return ops.sum(x), values.sum()[None]


def count_equal(make):
    (x, first), (y, second) = (make.hold(make.random.integers(0, 3, (7, 501)) + 2**30) for _ in range(2))
    return ops.count_equal(x, y), (first == second).sum()[None]


def awkward_rows(make, width):
    """Return rows with many ties, and with both zeros, both infinities and NaN."""
    values = make.random.integers(-40, 40, (make.tokens, 2, width)) / 4
    values[:, 1] = make.random.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1], (make.tokens, width))
    return make.feed(values)


def argsort(make, *, width, descending):
    x, values = awkward_rows(make, width)
    return ops.argsort(x, descending=descending), values.argsort(stable=True, descending=descending)


def top_k(make, *, width, k):
    x, values = awkward_rows(make, width)
    return ops.top_k(x, k), values.argsort(stable=True, descending=True)[..., :k]


def argmax(make, *, width):
    x, values = awkward_rows(make, width)
    return ops.argmax(x), values.argmax(-1)


for shape in ((1031,), (3, 7)):
    for flag in (False, True):
        add(rms_norm, SMALL, shape=shape, weighted=flag)
        add(soft_max, SMALL, shape=shape, masked=flag)
    add(norm, SMALL, shape=shape)
    add(sums, SMALL, op="sum_rows", shape=shape)
    add(sums, SMALL, op="mean", shape=shape)
for heads in (1, 8, 11):
    add(alibi, [(2, 4)], heads=heads)
for function in (soft_max_with_a_broadcast_mask, l2_norm, group_norm):
    add(function, SMALL)
for op in ("rms_norm", "soft_max", "mean", "argmax", "argsort"):
    add(of_one_row, WHOLE, op=op)
add(walsh_hadamard, SMALL, shape=(2, 96), block_size=32)
add(walsh_hadamard, [(2, 3)], repeats=False, shape=(3072,), block_size=1024)
add(sum_of_many, WHOLE, repeats=False)
add(count_equal, WHOLE, 0)
for width in (1, 16, 301):
    add(argsort, [(2, 3)], 0, width=width, descending=False)
    add(argsort, [(2, 3)], 0, width=width, descending=True)
    add(argmax, [(2, 3)], 0, width=width)
for width, k in ((8, 8), (301, 7), (301, 100), (5003, 3)):
    add(top_k, [(2, 3)], 0, width=width, k=k)
