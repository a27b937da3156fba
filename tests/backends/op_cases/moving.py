"""Op cases for views, copies and indexing."""

import numpy as np
import torch
from torch.nn import functional

from gpullm.graph import ops
from gpullm.quant import FLOAT_TYPES, FORMATS
from tests.backends.op_cases.table import (
    SMALL,
    TORCH_TYPES,
    TYPICAL_FORMATS,
    WHOLE,
    add,
    odd_columns,
)


def cpy(make, *, first, second):
    # From half's subnormals up to near its largest value.
    x, values = make.feed(
        make.random.normal(size=(make.tokens, 37)) * 10.0 ** make.random.integers(-8, 5, (make.tokens, 1))
    )
    return ops.cpy(ops.cpy(x, first), second), values.float().to(TORCH_TYPES[first]).to(TORCH_TYPES[second])


def integers_to_floats(make):
    x, values = make.feed(make.random.integers(-(2**31), 2**31, (make.tokens, 3, 19)))
    return ops.cpy(x, "F32"), values.float()


def decode(make, *, dtype):
    matrix, values = make.matrix(dtype, 3, odd_columns(dtype))
    return ops.cpy(matrix, "F32"), values


VIEWS = {
    "whole": np.s_[...],
    "start": np.s_[:2],
    "stepped": np.s_[1:, ::-2, :, 5:0:-3],
    "picked": np.s_[-1, None, ..., 3],
    "one-value": np.s_[3, 4, 5, 6],
}


def view(make, *, index):
    x, values = make.fixed(4, 5, 6, 7)
    return x[VIEWS[index]], torch.from_numpy(np.array(values.numpy()[VIEWS[index]], ndmin=1))


def view_of_a_format(make):
    matrix, values = make.matrix("Q4_0", 3, 9, 160)
    return ops.cpy(ops.reshape(matrix[1:, ::-2, 32:96], 5, -1), "F32"), values[1:, :, 32:96].flip(1)[:, ::2].reshape(
        5, -1
    )


def permute_and_reshape(make, *, dtype):
    x, values = make.rows(3, 4, 5)
    moved = ops.reshape(ops.permute(ops.cpy(x, dtype), 0, 3, 1, 2), -1, 15, 4)
    return ops.transpose(moved), values.to(TORCH_TYPES[dtype]).permute(0, 3, 1, 2).reshape(-1, 15, 4).mT


def concat(make, *, axis, dtype):
    operand = make.fixed if axis == 0 else lambda tokens, *shape: make.rows(*shape)
    parts = [operand(*(size if at == axis else usual for at, usual in enumerate((2, 3, 19)))) for size in (1, 18, 5)]
    joined = ops.concat([ops.cpy(x, dtype) for x, _ in parts], axis)
    return joined, torch.cat([values for _, values in parts], axis).to(TORCH_TYPES[dtype])


def move_integers(make):
    """Move integers that have the bits of NaNs and subnormals, which a detour through floats might change."""
    x, values = make.hold([[-1, 1, 0x7F800001, -(2**31)], [2**24 + 1, 0, 7, 2**31 - 1]])
    return ops.pad(ops.concat([x, x], 1), 1, value=-3), functional.pad(
        torch.cat([values, values], 1), [1] * 4, value=-3
    )


def pad(make):
    x, values = make.rows(3, 19)
    return ops.pad(x, [0, (2, 0), (1, 17)], value=1.5), functional.pad(values, (1, 17, 2, 0), value=1.5)


def repeat(make):
    x, values = make.fixed(2, 1, 19)
    return ops.repeat(x, (2, 6, 5, 38)), values.repeat(2, 3, 5, 2)


def acc(make):
    (x, values), (patch, patch_values) = make.fixed(4, 5, 37), make.fixed(2, 18)
    values[1:3, 4, 1::2] += patch_values
    return ops.acc(x, patch, np.s_[1:3, 4, 1::2]), values


def arange(make):
    return ops.concat([ops.arange(5), ops.arange(3, -2, -0.25)]), torch.cat(
        [torch.arange(5), torch.arange(3, -2, -0.25)]
    )


def get_rows(make, *, dtype):
    matrix, values = make.matrix(dtype, 45, odd_columns(dtype))
    indexes, index_values = make.feed([44, 0, 17, 17, 31][: make.tokens])
    return ops.get_rows(matrix, indexes), values[index_values]


def get_activation_rows(make):
    (x, values), (indexes, index_values) = make.rows(21), make.feed(make.random.permutation(make.tokens))
    return ops.get_rows(x, indexes), values[index_values]


def get_rows_in_batches(make, *, dtype):
    (matrix, values), (indexes, chosen) = (
        make.matrix(dtype, 2, 3, 7, 64),
        make.hold(make.random.integers(0, 7, (2, 3, 5))),
    )
    return ops.get_rows(matrix, indexes), values.take_along_dim(chosen[..., None], 2)


def get_rows_of_each_token(make):
    (x, values), (indexes, chosen) = make.rows(7, 3), make.feed(make.random.integers(0, 7, (make.tokens, 4)))
    return ops.get_rows(x, indexes), values.take_along_dim(chosen[..., None], 1)


def get_rows_by_a_table(make):
    (matrix, values), (indexes, chosen) = make.matrix("F16", 20, 33), make.hold(make.random.integers(0, 20, (3, 5)))
    return ops.get_rows(matrix, indexes), values[chosen]


def set_rows(make, *, dtype):
    (target, values), (rows, new) = make.fixed(9, 3, 19), make.fixed(4, 3, 19)
    indexes, chosen = make.hold([8, 0, 3, 4])
    return ops.set_rows(ops.cpy(target, dtype), rows, indexes), values.index_copy(0, chosen, new).to(TORCH_TYPES[dtype])


def set_rows_in_batches(make):
    """Set rows and then read the original target again, which must be unchanged."""
    (target, values), (rows, new), (indexes, chosen) = (
        make.fixed(2, 5, 19),
        make.fixed(2, 2, 19),
        make.hold([[4, 0], [0, 2]]),
    )
    return ops.concat([ops.set_rows(target, rows, indexes), target]), torch.cat(
        [values.scatter(1, chosen[..., None].expand(2, 2, 19), new), values]
    )


for first in FLOAT_TYPES:
    for second in FLOAT_TYPES:
        add(cpy, [(40, 64)], 0, first=first, second=second)
    add(permute_and_reshape, SMALL, 0, dtype=first)
    add(set_rows, WHOLE, 0, dtype=first)
add(integers_to_floats, SMALL, 0)
for index in VIEWS:
    add(view, WHOLE, 0, index=index)
for axis in range(3):
    add(concat, [(5, 8)], 0, axis=axis, dtype="F16" if axis == 1 else "F32")
for function in (view_of_a_format, move_integers, repeat, arange, get_rows_by_a_table, set_rows_in_batches):
    add(function, WHOLE, 0)
add(acc, WHOLE, 1e-7)
for function in (pad, get_activation_rows, get_rows_of_each_token):
    add(function, SMALL, 0)
for dtype in ("F16", "Q4_0"):
    add(get_rows_in_batches, WHOLE, 0, dtype=dtype)
for dtype in FORMATS:
    add(get_rows, [(5, 8)], 0, repeats=dtype in TYPICAL_FORMATS, dtype=dtype)
    add(decode, WHOLE, 0, repeats=dtype in TYPICAL_FORMATS, dtype=dtype)
