"""Ops that give the same values another shape or type. A view costs nothing until a kernel needs its values dense."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpullm import quant
from gpullm.errors import UnsupportedError
from gpullm.graph.ops import checks
from gpullm.graph.tensor import MAX_AXES, Layout, Tensor, constant

ELEMENT_TYPES = (*quant.FLOAT_TYPES, "I32")
"""The types whose values can be addressed one by one."""


def node(op: str, dtype: str, shape: Sequence[int], *inputs: Tensor, like: Tensor, **options: Any) -> Tensor:
    """Return the node of a kernel that reads dense inputs, and has as many entries in use as `like`."""
    return Tensor(op, dtype, tuple(shape), tuple(map(cont, inputs)), options, like.length)


def cont(x: Tensor) -> Tensor:
    """Return the same values, dense. Ops that need this do it themselves."""
    return Tensor("cpy", x.dtype, x.shape, (x,), length=x.length) if checks.tensor("cont", x).view else x


def cpy(x: Tensor, dtype: str) -> Tensor:
    """Convert from any type to a float type, or to any format that has an encoder."""
    checks.tensor("cpy", x)
    dtype = type_name("cpy", dtype)
    if dtype != "I32":
        quant.check_encodable(dtype)
    if dtype == x.dtype:
        return cont(x)
    if dtype == "I32":
        raise UnsupportedError(f"cpy cannot convert {x} to I32")
    if dtype != "F32" and x.dtype not in quant.FLOAT_TYPES:
        return cpy(cpy(x, "F32"), dtype)
    if x.dtype not in ELEMENT_TYPES:
        return node("decode", dtype, x.shape, x, like=x)
    if dtype in quant.FLOAT_TYPES:
        return Tensor("cpy", dtype, x.shape, (x,), length=x.length)
    _require_blocks("cpy", dtype, x.width)
    return node("encode", dtype, x.shape, cpy(x, "F32"), like=x)


def type_name(op: str, dtype: object) -> str:
    """Return the name of a known type in upper case, and refuse any other."""
    if not isinstance(dtype, str):
        raise TypeError(f"{op}: a type is a name such as 'F16' or 'Q4_K', not {type(dtype).__name__}")
    if dtype.upper() not in (*quant.FORMATS, "I32"):
        raise ValueError(f"{op}: unknown type {dtype!r}; the choices are I32, {', '.join(quant.FORMATS)}")
    return dtype.upper()


def floats(op: str, x: object, *, axes: Sequence[int] | None = None) -> Tensor:
    """Return an operand as F32. A view stays a view."""
    checked = checks.tensor(op, x, axes=axes)
    if checked.dtype == "I32":
        raise TypeError(f"{op} takes floats, not {checked}; ops.cpy converts it to F32")
    return checked if checked.dtype == "F32" else cpy(checked, "F32")


def reshape(x: Tensor, *shape: int | Sequence[int]) -> Tensor:
    """Return the same values in another shape. As in NumPy, one size may be -1."""
    checks.tensor("reshape", x)
    sizes = [checks.integer("reshape", "a size", size, -1, math.inf) for size in _unpacked(shape)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    if not 1 <= len(sizes) <= MAX_AXES or min(sizes) < 1 or math.prod(sizes) != x.size:
        raise ValueError(f"reshape: {x} cannot become {list(_unpacked(shape))}, with 1 to {MAX_AXES} axes")
    checks.integer("reshape", "a size", max(sizes))
    _require_blocks("reshape", x.dtype, sizes[-1])
    if tuple(sizes) == x.shape:
        return x
    if sizes[0] != x.shape[0]:
        checks.whole("reshape", x)
    if x.op == "constant" and x.dtype not in ELEMENT_TYPES:  # matmuls read a format only from a constant itself
        return replace(x, shape=tuple(sizes))
    return node("reshape", x.dtype, sizes, x.inputs[0] if x.op == "reshape" else x, like=x)


def view(x: Tensor, index: Any) -> Tensor:
    """Return `x[index]`, with NumPy's basic indexing: integers, slices with any step, `...` and `None`.

    Of a format in blocks, only a constant can be indexed, and its rows are cut only between blocks.
    """
    shape, layout = region("view", checks.tensor("view", x), index)
    if x.dtype in ELEMENT_TYPES:
        return strided(x, shape, layout)
    block = quant.block_values(x.dtype)
    *starts, step = layout.offset, *layout.strides
    if x.op != "constant" or step != 1 or any(count % block for count in (*starts, shape[-1])):
        raise ValueError(f"view: cannot cut {x} that way; convert it with ops.cpy first")
    block_bytes = quant.storage_bytes(x.dtype, [block])
    offset, *strides = (count // block * block_bytes for count in starts)
    in_bytes = (*shape[:-1], shape[-1] // block * block_bytes)
    return constant(Layout(offset, (*strides, 1)).select(x.read().reshape(-1), in_bytes), x.dtype)


def region(op: str, x: Tensor, index: Any) -> tuple[tuple[int, ...], Layout]:
    """Return the shape and the place of `x[index]`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    at_dots = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    spare = len(x.shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if spare < 0 or len(at_dots) > 1:
        raise IndexError(f"{op}: too many indexes for {x}")
    dots = at_dots[0] if at_dots else len(entries)
    entries[dots : dots + 1] = [slice(None)] * spare
    offset, axes, kept = x.layout.offset, zip(x.shape, x.layout.strides, strict=True), []
    for entry in entries:
        size, stride = (1, 0) if entry is None else next(axes)
        if entry is None or isinstance(entry, slice):
            if not (chosen := range(size)[entry or slice(None)]):
                raise ValueError(f"{op}: {entry} leaves nothing of {x}, and a tensor cannot be empty")
            kept.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
            offset += stride * chosen.start
        elif isinstance(entry, bool) or not isinstance(entry, int | np.integer):
            raise TypeError(f"{op} takes integers and slices, not {type(entry).__name__}; see ops.get_rows")
        elif not -size <= entry < size:
            raise IndexError(f"{op}: the index {entry} is outside {x}")
        else:
            offset += stride * (operator.index(entry) % size)
    shape, strides = zip(*(kept or [(1, 1)]), strict=True)
    return shape, Layout(offset, strides)


def permute(x: Tensor, *axes: int | Sequence[int]) -> Tensor:
    """Reorder the axes. Axis `i` of the result is axis `axes[i]` of `x`, as in NumPy's `transpose`."""
    order = [checks.axis_of("permute", checks.tensor("permute", x), axis) for axis in _unpacked(axes)]
    if sorted(order) != list(range(len(checks.tensor("permute", x).shape))):
        raise ValueError(f"permute: {order} does not name each axis of {x} once")
    strides = tuple(x.layout.strides[axis] for axis in order)
    return strided(addressable("permute", x), [x.shape[axis] for axis in order], Layout(x.layout.offset, strides))


def transpose(x: Tensor) -> Tensor:
    """Swap the last two axes."""
    last = len(checks.tensor("transpose", x, axes=range(2, MAX_AXES + 1)).shape) - 1
    return permute(x, *range(last - 1), last, last - 1)


def broadcast_to(op: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of `x` that repeats it to `shape`, by NumPy's rules."""
    if len(x.shape) > len(shape) or any(
        have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{op}: {x} does not broadcast to {list(shape)}")
    return strided(x, shape, broadcast_layout(x, len(shape)))


def broadcast_layout(x: Tensor, axes: int) -> Layout:
    """Return the layout of `x` among operands with so many axes. Where it has one entry, its stride is zero."""
    strides = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.layout.strides, strict=True))
    return Layout(x.layout.offset, (0,) * (axes - len(x.shape)) + tuple(strides))


def strided(x: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Return any view of the memory that holds `x`. The caller sees to it that the view stays inside."""
    shape = tuple(shape)
    if len(shape) > MAX_AXES:
        raise ValueError(f"a tensor has at most {MAX_AXES} axes, not {len(shape)}")
    if shape[0] != x.shape[0] or (shape[0] > 1 and layout.strides[0] != x.layout.strides[0]):
        checks.whole("a view", x)
    base = x.inputs[0] if x.view else x
    steps = zip(shape, layout.strides, Layout.dense(shape).strides, strict=True)
    if not layout.offset and math.prod(shape) == base.size and all(size == 1 or a == b for size, a, b in steps):
        return reshape(base, shape)
    return Tensor("view", x.dtype, shape, (base,), length=x.length, view=layout)


def addressable(op: str, x: object) -> Tensor:
    """Return `x` if it is a tensor whose values can be addressed one by one, and refuse a quantized one."""
    if (checked := checks.tensor(op, x)).dtype not in ELEMENT_TYPES:
        raise TypeError(f"{op} cannot move the single values of {checked}; convert it with ops.cpy first")
    return checked


def _unpacked(values: Sequence[Any]) -> Sequence[Any]:
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def _require_blocks(op: str, dtype: str, width: int) -> None:
    if width % (block := quant.block_values(dtype)):
        raise ValueError(f"{op}: a row of {dtype} must be a multiple of {block} values, not {width}")
