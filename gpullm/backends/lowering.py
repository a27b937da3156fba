"""The ways in which both compiled back ends cut one op into several kernels."""

from dataclasses import replace

from gpullm.graph import Tensor
from gpullm.quant import FLOAT_TYPES

MAX_HEAD_SIZE = 256
MATRIX_PRODUCTS = ("mul_mat", "mul_mat_add")


def operands_are_supported(node: Tensor) -> bool:
    """Block formats are read only from tiles, and only constants are laid out in tiles."""
    if node.op in MATRIX_PRODUCTS:
        return node.inputs[0].op == "constant"
    if node.op == "get_rows":
        return node.inputs[0].op == "constant" or node.inputs[0].dtype in FLOAT_TYPES
    return node.op != "flash_attn_ext" or node.width <= MAX_HEAD_SIZE


def with_staged_activations(node: Tensor, op: str, dtype: str, width: int, **options: int) -> Tensor:
    """A matrix product that reads its activations as `op` prepares them. Products of one input share the result."""
    matrix, x, *residual = node.inputs
    staged = Tensor(op, dtype, (x.shape[0], width), (x,), options, x.length)
    return replace(node, inputs=(matrix, staged, *residual))


def rope_by_table(node: Tensor) -> Tensor:
    """A table of `[tokens, 2, pairs]` cosines and sines, which every layer shares, and a rotation by it."""
    x, positions, frequencies = node.inputs
    shape = (x.shape[0], 2, frequencies.width)
    table = Tensor("rope_table", "F32", shape, (positions, frequencies), length=x.length)
    return replace(node, op="rotate", inputs=(x, table))


def attention_in_splits(node: Tensor, splits: int) -> Tensor:
    """Attention for a few tokens, which is parallel only if the context is cut into splits, and then their merge.

    Each split gives a row: its weighted sum of values, then its largest score, then its sum of weights.
    """
    tokens, heads, size = node.shape
    partial = replace(node, op="attention_splits", shape=(tokens, heads, splits, size + 2))
    return Tensor("attention_merge", "F32", node.shape, (partial,), length=node.length)
