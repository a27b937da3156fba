"""The lowering that both compiled back ends share, and the geometry by which their kernels walk strided operands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gpullm.graph import MAX_AXES, Layout, Tensor, constant
from gpullm.graph.ops.views import broadcast_layout, cont, reshape


def streams_weights(node: Tensor, max_tokens: int) -> bool:
    """Return whether a matmul has so few tokens for each matrix that a mat-vec for each token is the quicker way."""
    matrix = node.input("matrix")
    rows_each = 2 if matrix.options.get("stacks_dense_adapters") else 1  # a LoRA is too small to repay sorting
    is_sparse = "ids" in node.input_names and node.rows <= rows_each * matrix.shape[0]
    return node.shape[0] <= max_tokens or is_sparse


def heads_as_experts(node: Tensor) -> Tensor:
    """Return `mul_mat_heads` as a `mul_mat_id` in which every token chooses every expert, and any other node as is."""
    if node.op != "mul_mat_heads":
        return node
    ids = Tensor("view", "I32", node.shape[:2], (_numbers(node.shape[1]),), length=node.length, view=Layout(0, (0, 1)))
    return replace(node, op="mul_mat_id", inputs=(*node.inputs, cont(ids)))


@cache
def _numbers(count: int) -> Tensor:
    """Return the integers below `count` as the same leaf every time, so that all layers share their ids and route."""
    return constant(np.arange(count, dtype=np.int32), name="heads")


def with_staged_activations(node: Tensor, op: str, dtype: str, width: int, **options: int) -> Tensor:
    """Return a matmul that reads its activations as `op` prepares them. Matmuls of one input share the result."""
    matrix, x, *others = node.inputs
    is_widened = x.op == "reshape" and x.inputs[0].shape == (x.shape[0], x.width)  # experts get an axis more
    rows = x.inputs[0] if is_widened else x
    staged = Tensor(op, dtype, (*rows.shape[:-1], width), (rows,), options, rows.length)
    return replace(node, inputs=(matrix, reshape(staged, *x.shape[:-1], width), *others))


def with_route(node: Tensor, shape: tuple[int, ...], **options: int) -> Tensor:
    """Return `mul_mat_id` with its ids sorted by expert, so that each expert is decoded once for all of its tokens."""
    experts, x, ids, *biases = node.inputs
    route = Tensor("route", "I32", shape, (ids,), {"experts": experts.shape[0], **options})
    return replace(node, inputs=(experts, x, route, *biases))


def route(ids: Tensor, experts: int, capacity: int) -> Tensor:
    """Return the pairs of a token and an expert sorted into tiles, each its expert and then `capacity` pairs.

    Each expert may leave one tile part full.
    """
    shape = ids.size // capacity + min(experts, ids.size), 1 + capacity
    return Tensor("route", "I32", shape, (ids,), {"experts": experts})


def rope_by_table(node: Tensor) -> Tensor:
    """Return RoPE as a rotation by a table of `[tokens, 2, pairs]` cosines and sines, which every layer shares."""
    x, positions, frequencies = node.inputs
    shape, magnitude = (x.shape[0], 2, frequencies.width), {"magnitude": node.options["magnitude"]}
    table = Tensor("rope_table", "F32", shape, (positions, frequencies), magnitude, x.length)
    return replace(node, op="rotate", inputs=(x, table), options={"neox": node.options["neox"]})


def attention_in_splits(node: Tensor, splits: int) -> Tensor:
    """Return split-K attention and the merge of its splits, so that even one token runs in parallel.

    Each split gives a row: its weighted sum of values, then its largest score, then its sum of weights.
    """
    tokens, heads, size = node.shape
    partial = replace(node, op="attention_splits", shape=(tokens, heads, splits, size + 2))
    return Tensor("attention_merge", "F32", node.shape, (partial,), length=node.length)


class Geometry(NamedTuple):
    """The sizes and strides by which an element-wise kernel walks its operands.

    A row has `MAX_AXES + 1` cells, last axis first.
    """

    axes: int
    sizes: tuple[int, ...]  # ends with the values in one leading entry
    strides: tuple[tuple[int, ...], ...]  # for each operand; ends with its offset


def geometry(shape: tuple[int, ...], operands: Sequence[Tensor]) -> Geometry:
    """Return the geometry of operands that broadcast to `shape`.

    Axes that are one run in every operand become one axis, so dense operands of any shape have just one.
    """
    layouts = [broadcast_layout(operand, len(shape)) for operand in operands]
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in reversed(range(len(shape))):
        strides = [layout.strides[axis] for layout in layouts]
        if sizes and strides == [step * sizes[-1] for step in steps[-1]]:
            sizes[-1] *= shape[axis]
        elif shape[axis] > 1 or not (axis or sizes):
            sizes.append(shape[axis])
            steps.append(strides)
    unused = (0,) * (MAX_AXES - len(sizes))
    rows = ((*(step[at] for step in steps), *unused, layout.offset) for at, layout in enumerate(layouts))
    return Geometry(len(sizes), (*sizes, *unused, math.prod(shape[1:])), tuple(rows))
