"""The rules for computing a slice of a tensor from slices of its inputs, down to the weights and the KV cache."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph import Layout, Tensor, constant
from gpullm.graph.ops.assembly import concat
from gpullm.graph.ops.views import ELEMENT_TYPES, cont, node
from gpullm.graph.tensor import Reader

HEADS = -2


class Cut(NamedTuple):
    """A range along one axis of a tensor."""

    axis: int  # counted from the last, as broadcasting aligns them
    start: int
    stop: int

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape of this cut of a tensor."""
        sizes = list(tensor.shape)
        sizes[self.axis] = self.stop - self.start
        return tuple(sizes)


def needs(tensor: Tensor, cut: Cut) -> list[Cut | None] | None:
    """Return the cut of each input that this cut of a node needs, with None for a whole input.

    If no cuts of the inputs give it, return None.
    """
    op, definition, inputs = tensor.op, tensor.definition, tensor.inputs
    others: list[Cut | None] = [None] * (len(inputs) - 1)
    if definition.is_elementwise:
        return [cut if _spans(x, cut.axis, tensor) else None for x in inputs]
    if definition.is_matmul and cut.axis == -1:
        return [cut._replace(axis=-2), *others]
    if op == "mul_mat_heads" and cut.axis == HEADS:
        return [cut._replace(axis=-3), cut]
    if cut.axis == HEADS and _moves_columns(tensor):
        return [cut] * len(inputs)
    if definition.is_per_row and cut.axis != -1:
        return [cut, *others]
    if op == "hadamard" and not any(end % tensor.options["block_size"] for end in (cut.start, cut.stop)):
        return [cut, cut]
    if op == "gather" and not tensor.options["batch_axes"] and -cut.axis < len(tensor.input("source").shape):
        return [cut, None]
    if op == "set_rows" and cut.axis == HEADS:
        return [cut, cut, None]
    if op == "reshape" and (before := _before_reshape(tensor, cut)):
        return [before]
    if op == "flash_attn_ext" and cut.axis == HEADS and (keys := _kv_heads(tensor, cut)):
        extras = ((name, tensor.input(name)) for name in tensor.options["extras"])
        own = (
            cut._replace(axis=-1) if name == "sinks" else cut if _spans(x, HEADS, tensor) else None
            for name, x in extras
        )
        return [cut, keys, keys, None, None, *own]
    return None


def on_slices(tensor: Tensor, cut: Cut, inputs: Sequence[Tensor]) -> Tensor:
    """Return a cut of a node, given the cuts of its inputs that it `needs`."""
    if tensor.op == "view":
        return inputs[0][..., tensor.layout.offset :][..., : tensor.width]
    if tensor.op == "paste":
        return concat(inputs, -1)
    inputs = inputs if tensor.definition.is_elementwise else list(map(cont, inputs))
    return replace(tensor, shape=cut.shape(tensor), inputs=tuple(inputs))


def splits_blocks(tensor: Tensor, cut: Cut) -> bool:
    """Return whether a cut falls inside a block of a quantized format."""
    return cut.axis == -1 and any(end % quant.block_values(tensor.dtype) for end in (cut.start, cut.stop))


def piece_of(leaf: Tensor, cut: Cut) -> Tensor:
    """Return a constant or a state as a smaller one. A constant's other bytes are never uploaded."""
    if splits_blocks(leaf, cut):
        raise UnsupportedError(f"{leaf} cannot be shared between ranks, since column {cut.stop} is inside a block")
    piece = replace(leaf, shape=cut.shape(leaf))
    if not leaf.reader:
        return piece
    inner = leaf.shape[cut.axis :][1:]
    ends = (quant.storage_bytes(leaf.dtype, (end, *inner)) for end in (cut.start, cut.stop, leaf.shape[cut.axis]))
    return replace(piece, reader=partial(_reading_runs, leaf.reader, *ends))


def slice_of(whole: Tensor, cut: Cut) -> Tensor:
    """Return a cut of a tensor that is computed in full."""
    if whole.dtype in ELEMENT_TYPES:
        return whole[(..., slice(cut.start, cut.stop), *[slice(None)] * (-1 - cut.axis))]
    # Blocks cannot be viewed, but the heads of each token can be gathered.
    assert (len(whole.shape), cut.axis) == (3, HEADS)
    heads, shape = constant(np.arange(cut.start, cut.stop, dtype=np.int32)), cut.shape(whole)
    indexes = Tensor("view", "I32", shape[:2], (heads,), length=whole.length, view=Layout(0, (0, 1)))
    return node("gather", whole.dtype, shape, whole, indexes, like=whole, batch_axes=1)


def _moves_columns(tensor: Tensor) -> bool:
    """Return whether a node is a run of its input's columns, or its inputs' columns side by side."""
    if tensor.op not in ("view", "paste") or any(x.shape[:-1] != tensor.shape[:-1] for x in tensor.inputs):
        return False
    if tensor.op == "view":
        return tensor.layout.strides == tensor.inputs[0].layout.strides
    starts = accumulate((x.width for x in tensor.inputs[:-1]), initial=0)
    return tensor.options["places"] == tuple(Layout(start, tensor.layout.strides) for start in starts)


def _spans(operand: Tensor, axis: int, result: Tensor) -> bool:
    """Return whether an operand has this axis of the result, and is not broadcast along it."""
    return -axis <= len(operand.shape) and operand.shape[axis] == result.shape[axis]


def _before_reshape(tensor: Tensor, cut: Cut) -> Cut | None:
    shape, values = tensor.inputs[0].shape, math.prod(tensor.shape[cut.axis :][1:])
    for axis in range(-len(shape), 0):
        step = math.prod(shape[axis:][1:])
        starts_alike = math.prod(shape[:axis]) == math.prod(tensor.shape[: cut.axis])
        is_tokens = axis == -len(shape) and tensor.length is not None
        if starts_alike and not (is_tokens or cut.start * values % step or cut.stop * values % step):
            return Cut(axis, cut.start * values // step, cut.stop * values // step)
    return None


def _kv_heads(attention: Tensor, heads: Cut) -> Cut | None:
    """Return the KV heads that these query heads read, or None.

    Kernels give each KV head as many queries, so a cut takes whole GQA groups, or a part of only one.
    """
    group = attention.shape[HEADS] // attention.input("keys").shape[HEADS]
    keys = Cut(HEADS, heads.start // group, -(-heads.stop // group))
    return keys if keys.stop - keys.start == 1 or not (heads.start % group or heads.stop % group) else None


@contextmanager
def _reading_runs(reader: Reader, first: int, last: int, period: int, start: int, stop: int) -> Iterator[np.ndarray]:
    """Lend a range of the bytes `first` to `last` of each `period`, laid end to end."""
    (run, offset), size = divmod(start, last - first), stop - start
    if offset + size <= last - first:
        with reader(run * period + first + offset, run * period + first + offset + size) as data:
            yield data
    else:
        with reader(run * period, -(-stop // (last - first)) * period) as data:
            yield data.reshape(-1, period)[:, first:last].reshape(-1)[offset : offset + size]
