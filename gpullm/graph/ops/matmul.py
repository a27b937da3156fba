"""Matmuls and the other linear algebra.

A constant matrix is repacked once and stays in its format. Any other is decoded, and multiplied in plain float32.
"""

import math

import numpy as np

from gpullm import quant
from gpullm.arguments import flag
from gpullm.graph.ops import checks
from gpullm.graph.ops.views import broadcast_to, floats, node, reshape, transpose
from gpullm.graph.tensor import MAX_AXES, Tensor, constant

_MATRICES = range(2, MAX_AXES + 1)


def mul_mat(matrix: Tensor, x: Tensor) -> Tensor:
    """Return `x @ matrix.T`. For a constant matrix, a device may round to int8 or float16 first; it sums in float32.

    Leading axes are a batch. Where `x` has several entries for each of the matrix's, consecutive ones share it.
    """
    checks.tensor("mul_mat", matrix, axes=_MATRICES)
    x = floats("mul_mat", x)
    if x.width != matrix.width:
        raise ValueError(f"mul_mat: the rows of {matrix} and {x} differ")
    if len(x.shape) == 1:
        return mul_mat(matrix, reshape(x, 1, -1))[..., 0, :]
    if not _is_repacked(matrix) or (len(matrix.shape) > 2 and matrix.dtype in (*quant.FLOAT_TYPES, "I32")):
        return float_matmul("mul_mat", matrix, x)
    rows, columns = matrix.shape[-2:]
    if len(matrix.shape) == 2:
        tokens = reshape(x, -1, columns)
        result = node("mul_mat", "F32", (tokens.rows, rows), _weights("mul_mat", matrix), tokens, like=tokens)
        return reshape(result, *x.shape[:-1], rows)
    x, choices = _pair_batches("mul_mat", matrix, x)
    ids = constant(choices.repeat(x.shape[-2]).reshape(-1, 1))
    return reshape(mul_mat_id(reshape(matrix, -1, rows, columns), reshape(x, -1, columns), ids), *x.shape[:-1], rows)


def mul_mat_id(experts: Tensor, x: Tensor, ids: Tensor) -> Tensor:
    """Multiply by a mixture of experts: `result[t, u] = experts[ids[t, u]] @ x[t, u]`.

    Only the chosen experts are read. `experts` is `[experts, rows, columns]` and `ids` is `[tokens, used]`. `x` is
    `[tokens, used, columns]`, or it has one row for all of a token's experts: `[tokens, 1, columns]` or
    `[tokens, columns]`.
    """
    count, rows, columns = checks.tensor("mul_mat_id", experts, axes=[3]).shape
    tokens, used = checks.indexes("mul_mat_id", checks.tensor("mul_mat_id", ids, axes=[2]), below=count).shape
    x = floats("mul_mat_id", x)
    if x.shape not in ((tokens, used, columns), (tokens, 1, columns), (tokens, columns)):
        raise ValueError(f"mul_mat_id: {x} does not suit {experts} and {ids}")
    x = reshape(x, tokens, -1, columns)
    if _is_repacked(experts):
        return node("mul_mat_id", "F32", (tokens, used, rows), _weights("mul_mat_id", experts), x, ids, like=x)
    pairs = reshape(broadcast_to("mul_mat_id", x, (tokens, used, columns)), -1, 1, columns)
    return reshape(_batched(floats("mul_mat_id", experts), pairs, reshape(ids, -1)), tokens, used, rows)


def mul_mat_heads(matrices: Tensor, x: Tensor) -> Tensor:
    """Multiply each head by a constant matrix of its own: `result[t, h] = matrices[h] @ x[t, h]`."""
    heads, rows, columns = matrices.shape
    assert matrices.op == "constant" and x.shape[1:] == (heads, columns)
    return node("mul_mat_heads", "F32", (x.shape[0], heads, rows), matrices, x, like=x)


def out_prod(x: Tensor, y: Tensor) -> Tensor:
    """Return `y.T @ x`: the sum of the outer products of their rows. Batches are as for `mul_mat`."""
    x, y = floats("out_prod", x, axes=_MATRICES), floats("out_prod", y, axes=_MATRICES)
    if x.shape[-2] != y.shape[-2]:
        raise ValueError(f"out_prod: {x} and {y} have different numbers of rows")
    return float_matmul("out_prod", transpose(x), transpose(y))


def solve_tri(triangle: Tensor, right: Tensor, *, lower: bool = True) -> Tensor:
    """Return the `x` for which `triangle @ x` is `right`: `[..., n, n]` and `[..., n, k]`.

    The other half is not read.
    """
    triangle, right = floats("solve_tri", triangle, axes=_MATRICES), floats("solve_tri", right, axes=_MATRICES)
    if triangle.shape != (*right.shape[:-1], right.shape[-2]):
        raise ValueError(f"solve_tri: {triangle} is not a square for each matrix of {right}")
    if not flag("lower", lower):
        return solve_tri(triangle[..., ::-1, ::-1], right[..., ::-1, :])[..., ::-1, :]
    triangle, systems = (reshape(x, -1, *x.shape[-2:]) for x in (triangle, right))
    return reshape(node("solve_tri", "F32", systems.shape, triangle, systems, like=systems), right.shape)


def float_matmul(op: str, matrix: Tensor, x: Tensor) -> Tensor:
    """Return `mul_mat` in plain float32, with no rounding of its operands."""
    x, choices = _pair_batches(op, matrix, x)
    matrices, batches = (reshape(operand, -1, *operand.shape[-2:]) for operand in (floats(op, matrix), x))
    return reshape(_batched(matrices, batches, constant(choices)), *x.shape[:-1], -1)


def _batched(matrices: Tensor, x: Tensor, choices: Tensor) -> Tensor:
    """Return `result[b] = x[b] @ matrices[choices[b]].T`."""
    return node("batched_product", "F32", (*x.shape[:2], matrices.shape[1]), matrices, x, choices, like=x)


def _pair_batches(op: str, matrix: Tensor, x: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return `x` with the batch of the result, and the matrix that each of its entries meets."""
    axes = max(len(matrix.shape), len(x.shape))
    matrices, entries = ((1,) * (axes - len(operand.shape)) + operand.shape[:-2] for operand in (matrix, x))
    choices = np.arange(math.prod(matrices), dtype=np.int32).reshape(matrices)
    for axis, (have, want) in enumerate(zip(matrices, entries, strict=True)):
        if want > 1 and want % have:
            raise ValueError(f"{op}: the batch of {x} is not a multiple of that of {matrix}")
        choices = choices.repeat(max(1, want // have), axis)
    return broadcast_to(op, x, (*choices.shape, *x.shape[-2:])), choices.reshape(-1)


def _is_repacked(matrix: Tensor) -> bool:
    return matrix.op == "constant" and not matrix.options.get("exceeds_float16")


def _weights(op: str, matrix: Tensor) -> Tensor:
    return floats(op, matrix) if matrix.dtype == "I32" else matrix  # which refuses integers
