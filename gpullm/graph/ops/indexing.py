"""Ops that pick rows by their indexes."""

import math

import numpy as np

from gpullm import quant
from gpullm.graph.ops import checks
from gpullm.graph.ops.views import cpy, node, reshape
from gpullm.graph.tensor import MAX_AXES, Tensor, constant, state


def get_rows(matrix: Tensor, indexes: Tensor) -> Tensor:
    """Return `matrix[indexes]`, as F32, or as I32 from integers.

    If `matrix` has more than two axes, all axes of `indexes` but the last are a batch: `matrix[b][indexes[b]]`.
    """
    checks.tensor("get_rows", matrix, axes=range(2, MAX_AXES + 1))
    batch = 0 if len(matrix.shape) == 2 else _batch_axes("get_rows", matrix, indexes)
    checks.indexes("get_rows", indexes, below=matrix.shape[batch])
    shape = (*indexes.shape, *matrix.shape[batch + 1 :])
    if matrix.op == "constant" and len(matrix.shape) == 2 and matrix.dtype != "I32":
        flat = indexes if indexes.length else reshape(indexes, -1)
        return reshape(node("get_rows", "F32", (*flat.shape, matrix.width), matrix, flat, like=flat), shape)
    dtype = "F32" if matrix.dtype in quant.FLOAT_TYPES else matrix.dtype
    rows = node("gather", dtype, shape, matrix, indexes, like=indexes, batch_axes=batch)
    return rows if dtype == "I32" else cpy(rows, "F32")


def stored_rows(source: Tensor, indexes: Tensor) -> Tensor:
    """Return `source[indexes]` for one axis of indexes, bit for bit and in its own type."""
    shape = (*indexes.shape, *source.shape[1:])
    return node("gather", source.dtype, shape, source, indexes, like=indexes, batch_axes=0)


def set_rows(target: Tensor, rows: Tensor, indexes: Tensor) -> Tensor:
    """Return a copy of `target` with `target[indexes] = rows`, converted to its type. The indexes must be distinct.

    All axes of `indexes` but the last are a batch, as for `get_rows`.
    """
    checks.tensor("set_rows", target)
    known = checks.known_values(checks.indexes("set_rows", indexes))
    if known is not None and not np.diff(np.sort(known)).all():
        raise ValueError("set_rows: an index appears twice")
    every_row = constant(np.arange(target.shape[0], dtype=np.int32))
    return write_rows(write_rows(state(target.dtype, target.shape), target, every_row), rows, indexes)


def write_rows(target: Tensor, rows: Tensor, indexes: Tensor) -> Tensor:
    """Write rows into a state in place, as `set_rows` does into a copy. What reads the result runs after the write."""
    assert target.owner.op == "state"
    batch = _batch_axes("set_rows", target, indexes)
    checks.indexes("set_rows", indexes, below=target.shape[batch])
    splits_blocks = batch + 1 == len(target.shape) and quant.block_values(target.dtype) > 1
    if checks.tensor("set_rows", rows).shape != (*indexes.shape, *target.shape[batch + 1 :]) or splits_blocks:
        raise ValueError(f"set_rows: cannot write {rows} into {target} at {indexes}")
    if rows.dtype != target.dtype and not {rows.dtype, target.dtype} <= set(quant.FLOAT_TYPES):
        rows = cpy(rows, target.dtype)
    return node("set_rows", target.dtype, target.shape, target, rows, indexes, like=target, batch_axes=batch)


def row_addressing(source: Tensor, indexes: Tensor, batch_axes: int) -> tuple[int, int, int]:
    """Return the number of indexes in a leading entry and in a batch, and the rows from one batch to the next."""
    return math.prod(indexes.shape[1:]), indexes.width, source.shape[batch_axes] if batch_axes else 0


def _batch_axes(op: str, source: Tensor, indexes: Tensor) -> int:
    batch = checks.tensor(op, indexes).shape[:-1]
    if len(batch) + 1 >= max(len(source.shape), 2) or batch != source.shape[: len(batch)]:
        raise ValueError(f"{op}: the first axes of {indexes} are not a batch of {source}")
    return len(batch)
