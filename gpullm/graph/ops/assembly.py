"""Ops that build a tensor from parts. Most are one `paste`, which runs as one strided copy for each part."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpullm import quant
from gpullm.graph.ops import checks
from gpullm.graph.ops.views import addressable, broadcast_to, floats, region, reshape
from gpullm.graph.tensor import Layout, Tensor, constant, placeholder


def paste(shape: Sequence[int], parts: Sequence[tuple[Tensor, Layout]]) -> Tensor:
    """Return a tensor that is assembled from parts.

    Each part goes to its place, over those before it. Together they must cover the result.
    """
    tensors, places = zip(*parts, strict=True)
    checks.integer("the result", "an axis", max(shape))
    checks.whole("paste", *(x for x in tensors if x.shape[0] != shape[0]))
    length = next((x.length for x in tensors if x.length), None)
    return Tensor("paste", tensors[0].dtype, tuple(shape), tensors, {"places": places}, length)


def pieces(pasted: Tensor) -> Iterator[Tensor]:
    """Yield the copies that make up a `paste`. Each is a view of its memory."""
    for part, place in zip(pasted.inputs, pasted.options["places"], strict=True):
        yield Tensor("cpy", pasted.dtype, part.shape, (part,), length=pasted.length, view=place)


def onto(value: float, shape: Sequence[int], x: Tensor, place: Layout) -> Tensor:
    """Return `x` at a place in a tensor that otherwise holds `value`."""
    filler = np.array([value], np.int32) if x.dtype == "I32" else quant.encode(np.array([value]), x.dtype)
    background = broadcast_to("pad", constant(filler, x.dtype), shape)
    return paste(shape, [(background, Layout.dense(tuple(shape))), (x, place)])


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one type along an axis."""
    if not isinstance(tensors, tuple | list) or not tensors:
        raise TypeError(f"concat takes a list of tensors, not {tensors!r:.80}")
    first, *_ = (addressable("concat", x) for x in tensors)
    axis = checks.axis_of("concat", first, axis)
    if len({(x.dtype, len(x.shape), *x.shape[:axis], *x.shape[axis + 1 :]) for x in tensors}) > 1:
        raise ValueError(f"concat: {', '.join(map(repr, tensors))} differ in more than axis {axis}")
    *starts, total = np.cumsum([0, *(x.shape[axis] for x in tensors)]).tolist()
    shape = (*first.shape[:axis], total, *first.shape[axis + 1 :])
    strides = Layout.dense(shape).strides
    return paste(shape, [(x, Layout(at * strides[axis], strides)) for x, at in zip(tensors, starts, strict=True)])


def pad(x: Tensor, widths: int | Sequence[int | Sequence[int]], *, value: float = 0) -> Tensor:
    """Pad `x` with `value`.

    `widths` has a `(before, after)` for each axis. As in NumPy, one number stands for both, or for all.
    """
    addressable("pad", x)
    value = checks.integer("pad", "value", value, -(2**31)) if x.dtype == "I32" else checks.real("pad", "value", value)
    each = widths if isinstance(widths, tuple | list) else [widths] * len(x.shape)
    if len(each) == 2 and not any(isinstance(width, tuple | list) for width in each):
        each = [each] * len(x.shape)
    if len(each) != len(x.shape):
        raise ValueError(f"pad: {x} needs a (before, after) for each axis, not {widths}")
    pairs = [checks.integers("pad", "a width", pair, 2, minimum=0) for pair in each]
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    if shape == x.shape:
        return x
    strides = Layout.dense(shape).strides
    offset = sum(before * stride for (before, _), stride in zip(pairs, strides, strict=True))
    return onto(value, shape, x, Layout(offset, strides))


def repeat(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Tile `x` to a shape whose sizes are multiples of its own. Missing axes come first."""
    addressable("repeat", x)
    if not isinstance(shape, tuple | list):
        raise TypeError(f"repeat takes a shape, not {type(shape).__name__}")
    shape, new = checks.integers("repeat", "a size", shape, len(shape)), len(shape) - len(x.shape)
    sizes = (1,) * new + x.shape
    if new < 0 or any(wanted % size for wanted, size in zip(shape, sizes, strict=True)):
        raise ValueError(f"repeat: {list(shape)} is not a whole number of copies of {x}")
    for axis in reversed(range(len(shape))):
        if shape[axis] > sizes[axis]:
            runs = reshape(x, math.prod(sizes[:axis]), 1, -1)
            x = broadcast_to("repeat", runs, (runs.shape[0], shape[axis] // sizes[axis], runs.width))
    return reshape(x, shape)


def acc(x: Tensor, patch: Tensor, index: Any) -> Tensor:
    """Return a copy of `x` with `x[index] += patch`. Write the index with `np.s_`, as in `np.s_[1:3, ::2]`."""
    x = floats("acc", x)
    checks.whole("acc", x)
    shape, place = region("acc", placeholder("F32", x.shape), index)
    total = x[index] + broadcast_to("acc", floats("acc", patch), shape)
    return paste(x.shape, [(x, Layout.dense(x.shape)), (total, place)])


def arange(start: float, stop: float | None = None, step: float = 1.0) -> Tensor:
    """Return F32 values from `start` up to `stop`, or from 0 up to `start`."""
    bounds = (0, start) if stop is None else (start, stop)
    start, stop, step = (checks.real("arange", "an argument", value, -3e38, 3e38) for value in (*bounds, step))
    if not step or not 0 < (stop - start) / step < 2**31:
        raise ValueError(f"arange: from {start} to {stop} by {step} must give from 1 to 2**31 values")
    return constant(np.arange(start, stop, step).astype(np.float32))
