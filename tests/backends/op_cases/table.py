"""The registry of op cases, their tolerances, and the maker of their operands."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bench.synthetic import dequantize, random_matrix
from gpullm.graph import constant, ops, placeholder
from gpullm.quant import block_values

FLOAT32 = 1e-5
FLOAT16 = 3e-3  # where a device may compute in float16
INT8 = 1.5e-2  # rounding 32 normal values to int8 costs 0.5% of a matmul, on average over rows

TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

SMALL = [(1, 1), (5, 8)]
WHOLE = [(1, 1)]  # for cases whose operands are all `fixed`


class Maker:
    """Makes a case's operands. Of the `capacity` tokens that the graph has room for, `tokens` are in use.

    If `is_strided`, each is a view with an offset, a reversed axis, two swapped axes, and poison in its gaps.
    """

    def __init__(self, tokens, capacity, is_strided=False):
        self.random = np.random.default_rng([tokens, capacity])
        self.tokens, self.capacity, self.is_strided = tokens, capacity, is_strided
        self.length = placeholder("I32", (1,))
        self.inputs = {self.length: np.array([tokens], np.int32)}

    def feed(self, values):
        def leaf(stored):
            dtype = "I32" if stored.dtype == np.int32 else "F32"
            tensor = placeholder(dtype, (self.capacity, *stored.shape[1:]), length=self.length)
            self.inputs[tensor] = np.ascontiguousarray(stored)
            return tensor

        return self._operand(values, leaf, kept_axes=1)

    def hold(self, values):
        return self._operand(values, constant, kept_axes=0)

    def rows(self, *shape, spread=1.0, mean=0.0):
        return self.feed(self.random.normal(mean, spread, (self.tokens, *shape)))

    def fixed(self, *shape, spread=1.0, mean=0.0):
        return self.hold(self.random.normal(mean, spread, shape))

    def matrix(self, dtype, *shape):
        data = random_matrix(self.random, dtype, np.prod(shape[:-1]), shape[-1]).reshape(*shape[:-1], -1)
        return constant(data, dtype), torch.from_numpy(dequantize(data, dtype)).double()

    def _operand(self, values, leaf, kept_axes):
        values = np.asarray(values)
        is_integer = values.dtype.kind == "i"
        values = values.astype(np.int32 if is_integer else np.float32)
        expected = torch.from_numpy(values).to(torch.int64 if is_integer else torch.float64)
        if not self.is_strided:
            return leaf(values), expected
        poison = np.full_like(values, -(2**30) if is_integer else np.nan)
        if values.ndim < kept_axes + 2:
            stored = np.stack([poison, values], axis=-1)
            return leaf(stored)[..., 1], expected
        stored = np.stack([poison, values], axis=-1).swapaxes(-2, -3)[..., ::-1, :, :]
        return ops.transpose(leaf(stored)[..., ::-1, :, 1]), expected


class Case(NamedTuple):
    """One op at one size: how to build it, and how closely each device must agree."""

    build: Callable
    tokens: int
    capacity: int
    tolerance: float
    cuda_tolerance: float | None
    is_repeated: bool  # whether it runs again with strided inputs


CASES = {}


def add(function, sizes, tolerance=FLOAT32, cuda_tolerance=None, *, repeats=True, **options):
    """Register a case for each `(tokens, capacity)` of `sizes`."""
    for tokens, capacity in sizes:
        name = "-".join([function.__name__, *map(str, options.values()), f"{tokens}of{capacity}"]).replace(" ", "")
        assert name not in CASES
        CASES[name] = Case(partial(function, **options), tokens, capacity, tolerance, cuda_tolerance, repeats)


def odd_columns(dtype):
    """Return enough columns for several steps of every kernel, and a ragged end."""
    return {1: 203, 32: 32 * 19, 64: 64 * 9, 128: 128 * 5, 256: 256 * 5}[block_values(dtype)]


# Between them, these use every step of the formats' algebra and every kind of group.
TYPICAL_FORMATS = ("F32", "F16", "BF16", "F8_E4M3", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ3_XXS", "MXFP4")
