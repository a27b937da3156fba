"""The ops and their shape rules. They have ggml's names and meanings; `backends/reference.py` spells out each."""

import math
from dataclasses import replace

from gpullm.graph.tensor import Tensor, broadcast, require_rows
from gpullm.quant import FLOAT_TYPES


def reshape(x: Tensor, *trailing: int) -> Tensor:
    """Regroup every axis but the first."""
    if math.prod(trailing) != math.prod(x.shape[1:]):
        raise ValueError(f"reshape: {x} does not have {list(trailing)} in each entry")
    return Tensor("reshape", x.dtype, (x.shape[0], *trailing), (x,), length=x.length)


def cpy(x: Tensor, dtype: str) -> Tensor:
    """Convert between float types, rounding to nearest."""
    if x.dtype not in FLOAT_TYPES or dtype not in FLOAT_TYPES or len(x.shape) < 2:
        raise ValueError(f"cpy converts rows between {', '.join(FLOAT_TYPES)}, not {x} to {dtype}")
    return Tensor("cpy", dtype, x.shape, (x,), length=x.length)


def get_rows(matrix: Tensor, indexes: Tensor) -> Tensor:
    """`matrix[indexes]`, as F32. The indexes must be in range: kernels check no bounds."""
    _require_indexes("get_rows", indexes, indexes.shape[:1])
    if len(matrix.shape) != 2:
        raise ValueError(f"get_rows takes a matrix, not {matrix}")
    return Tensor("get_rows", "F32", (indexes.shape[0], matrix.width), (matrix, indexes), length=indexes.length)


def set_rows(target: Tensor, rows: Tensor, indexes: Tensor) -> Tensor:
    """`target[indexes] = rows`, in place in a state. What reads the result runs after the write."""
    _require_indexes("set_rows", indexes, rows.shape[:1])
    convertible = rows.dtype == target.dtype or (rows.dtype in FLOAT_TYPES and target.dtype in FLOAT_TYPES)
    if target.owner.op != "state" or rows.shape[1:] != target.shape[1:] or not convertible:
        raise ValueError(f"set_rows: cannot write {rows} into {target}")
    return Tensor("set_rows", target.dtype, target.shape, (target, rows, indexes))


def mul_mat(matrix: Tensor, x: Tensor) -> Tensor:
    """`x @ matrix.T`. A device may round `x` to int8 or float16 first; it sums in float32."""
    require_rows("mul_mat", x)
    if len(matrix.shape) != 2 or x.shape[1:] != matrix.shape[1:]:
        raise ValueError(f"mul_mat: the rows of {matrix} and {x} differ")
    return Tensor("mul_mat", "F32", (x.shape[0], matrix.shape[0]), (matrix, x), length=x.length)


def rms_norm(x: Tensor, *, epsilon: float) -> Tensor:
    """Divide each row by `sqrt(mean(row ** 2) + epsilon)`."""
    require_rows("rms_norm", x)
    return Tensor("rms_norm", "F32", x.shape, (x,), {"epsilon": float(epsilon)}, x.length)


def soft_max(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0) -> Tensor:
    """The softmax of each row of `x * scale + mask`."""
    require_rows("soft_max", x)
    node = broadcast("soft_max", x, mask) if mask else Tensor("soft_max", "F32", x.shape, (x,), length=x.length)
    return replace(node, options={"scale": float(scale)})


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return broadcast("swiglu", gate, up)


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, *, neox: bool = False) -> Tensor:
    """Rotate pair `i` of each head of `[tokens, heads, size]` by `position * frequencies[i]`, a float32 product.

    With `n` frequencies, pair `i` is `(2i, 2i + 1)`, or for NeoX `(i, i + n)`. Values past `2n` stay as they are.
    """
    require_rows("rope", x)
    _require_indexes("rope", positions, x.shape[:1])
    if len(x.shape) != 3 or frequencies.dtype != "F32" or frequencies.rows != 1 or 2 * frequencies.width > x.width:
        raise ValueError(f"rope: cannot rotate {x} by {frequencies}")
    return Tensor("rope", "F32", x.shape, (x, positions, frequencies), {"neox": neox}, x.length)


def flash_attn_ext(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, spans: Tensor, *, scale: float) -> Tensor:
    """Attention of `[tokens, heads, size]` over caches of `[slots, key heads, size]`, through a slot table.

    Token `t` attends to the slots `table[spans[t, 0] : spans[t, 1]]`, of which there must be at least one. That one
    rule gives causality, windows and separate sequences, with no mask. Consecutive heads share a key head.
    """
    require_rows("flash_attn_ext", q)
    _require_indexes("flash_attn_ext", table, table.shape[:1])
    _require_indexes("flash_attn_ext", spans, (q.shape[0], 2))
    alike = (keys.dtype, keys.shape) == (values.dtype, values.shape) and len(q.shape) == len(keys.shape) == 3
    if not alike or keys.dtype not in FLOAT_TYPES or q.width != keys.width or q.shape[1] % keys.shape[1]:
        raise ValueError(f"flash_attn_ext: {q} cannot attend to {keys} and {values}")
    return Tensor("flash_attn_ext", "F32", q.shape, (q, keys, values, table, spans), {"scale": float(scale)}, q.length)


def _require_indexes(op: str, indexes: Tensor, shape: tuple[int, ...]) -> None:
    if (indexes.dtype, indexes.shape) != ("I32", shape):
        raise ValueError(f"{op} needs I32{list(shape)}, not {indexes}")
