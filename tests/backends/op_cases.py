"""One table of op cases, for every back end.

A case builds a graph from a `Maker`, and gives it with what torch or the `gguf` package computes for it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bench.synthetic import dequantize, random_matrix
from gpullm.graph import constant, ops, placeholder, state
from gpullm.quant import FLOAT_TYPES, FORMATS, block_values

FLOAT32 = 1e-5
FLOAT16 = 3e-3  # where a device may compute in float16
INT8 = 1.5e-2  # rounding 32 normal values to int8 costs 0.5% of a product, on average over rows

TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Maker:
    """Makes a case's operands. Of the `capacity` tokens that the graph has room for, `tokens` are in use."""

    def __init__(self, tokens, capacity):
        self.random = np.random.default_rng([tokens, capacity])
        self.tokens, self.capacity = tokens, capacity
        self.length = placeholder("I32", (1,))
        self.inputs = {self.length: np.array([tokens], np.int32)}

    def feed(self, values):
        values = np.asarray(values)
        dtype, values = (
            ("I32", values.astype(np.int32)) if values.dtype.kind == "i" else ("F32", values.astype(np.float32))
        )
        tensor = placeholder(dtype, (self.capacity, *values.shape[1:]), length=self.length)
        self.inputs[tensor] = values
        return tensor, torch.from_numpy(values).to(torch.int64 if dtype == "I32" else torch.float64)

    def rows(self, *shape, spread=1.0):
        return self.feed(self.random.normal(0, spread, (self.tokens, *shape)))

    def fixed(self, *shape):
        values = self.random.standard_normal(shape, np.float32)
        return constant(values), torch.from_numpy(values).double()

    def matrix(self, dtype, rows, columns):
        data = random_matrix(self.random, dtype, rows, columns)
        values = dequantize(data, dtype)
        return constant(data, dtype), torch.from_numpy(values).double()


class Case(NamedTuple):
    build: Callable
    tokens: int
    capacity: int
    tolerance: float = FLOAT32
    cuda_tolerance: float | None = None


def binary(make, *, op, shape, other_shape=None):
    x, x_values = make.rows(*shape, spread=30 if op == "swiglu" else 1)
    other, other_values = make.fixed(*other_shape) if other_shape else make.rows(*shape)
    if op == "swiglu":
        return ops.swiglu(x, other), torch.nn.functional.silu(x_values) * other_values
    return (x + other, x_values + other_values) if op == "add" else (x * other, x_values * other_values)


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


def cpy(make, *, first, second):
    # From half's subnormals up to near its largest value.
    x, values = make.feed(
        make.random.normal(size=(make.tokens, 37)) * 10.0 ** make.random.integers(-8, 5, (make.tokens, 1))
    )
    return ops.cpy(ops.cpy(x, first), second), values.float().to(TORCH_TYPES[first]).to(TORCH_TYPES[second])


def rope(make, *, size, pairs, neox):
    (x, values), (positions, position_values) = (
        make.rows(3, size),
        make.feed(make.random.integers(0, 130000, make.tokens)),
    )
    frequencies = (10000 ** (-np.arange(pairs) / pairs)).astype(np.float32)
    angles = (position_values.float()[:, None, None] * torch.from_numpy(frequencies)).double()
    front = values[..., : 2 * pairs]
    paired = front.unflatten(-1, (2, pairs)).transpose(-1, -2) if neox else front.unflatten(-1, (pairs, 2))
    turned = torch.view_as_real(
        torch.view_as_complex(paired.contiguous()) * torch.polar(torch.ones_like(angles), angles)
    )
    expected = torch.cat([(turned.transpose(-1, -2) if neox else turned).flatten(-2), values[..., 2 * pairs :]], -1)
    return ops.rope(x, positions, constant(frequencies), neox=neox), expected


def odd_columns(dtype):
    """Enough for several steps of every kernel, and a ragged end."""
    return {1: 203, 32: 32 * 19, 64: 64 * 9, 128: 128 * 5, 256: 256 * 5}[block_values(dtype)]


def get_rows(make, *, dtype):
    matrix, values = make.matrix(dtype, 45, odd_columns(dtype))
    indexes, index_values = make.feed([44, 0, 17, 17, 31][: make.tokens])
    return ops.get_rows(matrix, indexes), values[index_values]


def get_activation_rows(make):
    (x, values), (indexes, index_values) = make.rows(21), make.feed(make.random.permutation(make.tokens))
    return ops.get_rows(x, indexes), values[index_values]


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


def mul_mat_of_extremes(make, *, dtype, kind):
    """Activations that int8 and float16 hold exactly, so that only an overflow can cause an error."""
    matrix, weights = make.matrix(dtype, 32, 256)
    values = np.zeros((make.tokens, 256))
    if kind == "outlier":
        values[:, 5] = 100_000
    else:
        values[:, 32:64] = 3000
    x, values = make.feed(values)
    return ops.mul_mat(matrix, x), values @ weights.T


def attention(make, *, dtype, heads, key_heads, size, lengths, window=None):
    """The tokens are the ends of sequences of the given lengths, whose slots are scattered through the cache."""
    slot_count = sum(lengths) + 9
    slots = make.random.permutation(slot_count).astype(np.int32)[: sum(lengths)]
    # Gaps between the sequences' runs of the table name a slot that is never written.
    unused = np.setdiff1d(np.arange(slot_count, dtype=np.int32), slots)[:1].repeat(70)
    runs = np.split(slots, np.cumsum(lengths)[:-1])
    table = np.concatenate([part for run in runs for part in (unused, run)])
    spans, start = [], 0
    for length, new in zip(lengths, map(len, np.array_split(np.arange(make.tokens), len(lengths))), strict=True):
        start += len(unused)
        spans += [
            (start + max(0, stop - (window or stop)), start + stop) for stop in range(length - new + 1, length + 1)
        ]
        start += length

    caches, cache_values = [], []
    for _ in range(2):
        rows, values = make.fixed(len(slots), key_heads, size)
        caches.append(ops.set_rows(state(dtype, (slot_count, key_heads, size)), rows, constant(slots)))
        cache_values.append(torch.zeros(slot_count, key_heads, size, dtype=torch.float64))
        cache_values[-1][slots] = values.to(TORCH_TYPES[dtype]).double()
    q, queries = make.rows(heads, size, spread=2)
    expected = [
        torch.nn.functional.scaled_dot_product_attention(
            query[:, None], *(cache[table[start:stop]].transpose(0, 1) for cache in cache_values), enable_gqa=True
        )[:, 0]
        for query, (start, stop) in zip(queries, spans, strict=True)
    ]
    return ops.flash_attn_ext(q, *caches, constant(table), make.feed(spans)[0], scale=size**-0.5), torch.stack(expected)


def attention_over_equal_keys(make):
    """The sum of 50,000 values near 100 is far beyond float16."""
    keys, values = (constant(np.full((1, 1, 16), value, np.float16)) for value in (1, 100.5))
    spans, _ = make.feed([(0, 50_000)] * make.tokens)
    output = ops.flash_attn_ext(
        make.rows(1, 16)[0], keys, values, constant(np.zeros(50_000, np.int32)), spans, scale=0.25
    )
    return output, torch.full((make.tokens, 1, 16), 100.5)


def attention_with_an_outlier(make, *, dtype, where):
    """One value that float16 cannot hold, in the queries, the keys or the values."""
    operands = make.random.standard_normal((3, make.tokens, 1, 16)).astype(np.float32)
    operands["qkv".index(where), 0, 0, 3] = 2**17
    queries, keys, values = torch.from_numpy(operands).to(TORCH_TYPES[dtype]).double()
    caches = (ops.cpy(constant(cache.float().numpy()), dtype) for cache in (keys, values))
    table, (spans, _) = constant(np.arange(make.tokens, dtype=np.int32)), make.feed([(0, make.tokens)] * make.tokens)
    expected = torch.nn.functional.scaled_dot_product_attention(queries[:, 0], keys[:, 0], values[:, 0])[:, None]
    return ops.flash_attn_ext(make.feed(queries)[0], *caches, table, spans, scale=0.25), expected


CASES = {}


def add(function, sizes, tolerance=FLOAT32, cuda_tolerance=None, **options):
    for tokens, capacity in sizes:
        name = "-".join([function.__name__, *map(str, options.values()), f"{tokens}of{capacity}"]).replace(" ", "")
        CASES[name] = Case(partial(function, **options), tokens, capacity, tolerance, cuda_tolerance)


SMALL = [(1, 1), (5, 8)]

for op in ("add", "mul", "swiglu"):
    add(binary, SMALL, op=op, shape=(1031,))
    add(binary, SMALL, op=op, shape=(3, 2, 19), other_shape=(2, 19))
add(binary, [(70, 128)], op="add", shape=(523,), other_shape=(523,))
for flag in (False, True):
    for shape in ((1031,), (3, 7)):
        add(rms_norm, SMALL, shape=shape, weighted=flag)
        add(soft_max, SMALL, shape=shape, masked=flag)
    add(rope, SMALL, size=64, pairs=32, neox=flag)
    add(rope, SMALL, size=100, pairs=21, neox=flag)
for first in FLOAT_TYPES:
    for second in FLOAT_TYPES:
        add(cpy, [(40, 64)], tolerance=0, first=first, second=second)
add(get_activation_rows, SMALL, tolerance=0)

for dtype in FORMATS:
    add(get_rows, [(5, 8)], tolerance=1e-7, dtype=dtype)
    add(mul_mat, [(1, 1), (3, 4)], FLOAT32 if dtype in FLOAT_TYPES else INT8, dtype=dtype)
    add(mul_mat, [(13, 16)], FLOAT32 if dtype in FLOAT_TYPES else INT8, FLOAT16, dtype=dtype)
add(mul_mat, [(50, 64), (133, 512)], INT8, FLOAT16, dtype="Q4_0", rows=150, columns=160)
for added in ("residual", "bias", "input"):
    add(mul_mat, [(1, 1), (7, 16)], FLOAT32, FLOAT16, dtype="F32", rows=96, columns=96, added=added)
    add(mul_mat, [(1, 1), (7, 16)], INT8, dtype="Q8_0", rows=96, columns=96, added=added)
for dtype in ("F16", "Q8_0", "Q4_K"):
    for kind in ("outlier", "block"):
        add(mul_mat_of_extremes, [(1, 1), (4, 4), (5, 16)], FLOAT32, FLOAT16, dtype=dtype, kind=kind)

for dtype in FLOAT_TYPES:
    add(attention, [(1, 1)], dtype=dtype, heads=6, key_heads=2, size=64, lengths=[333])
    add(attention, [(37, 64)], FLOAT32, FLOAT16, dtype=dtype, heads=6, key_heads=2, size=64, lengths=[150])
for heads, key_heads, size in ((2, 2, 128), (10, 1, 100), (2, 1, 256)):
    options = {"dtype": "F16", "heads": heads, "key_heads": key_heads, "size": size}
    add(attention, [(3, 4)], **options, lengths=[1, 140, 37])
    add(attention, [(9, 16)], FLOAT32, FLOAT16, **options, lengths=[3, 140, 37])
add(attention, [(1, 1)], dtype="F16", heads=2, key_heads=1, size=64, lengths=[2500])
add(
    attention,
    [(4, 4), (150, 512)],
    FLOAT32,
    FLOAT16,
    dtype="F16",
    heads=2,
    key_heads=1,
    size=64,
    lengths=[75, 90],
    window=8,
)
add(attention_over_equal_keys, [(1, 1), (2, 16)], 1e-4)
for dtype in ("F32", "BF16"):
    for where in "qkv":
        add(attention_with_an_outlier, [(4, 4), (5, 16)], FLOAT32, FLOAT16, dtype=dtype, where=where)
