"""The graph's one node type, and its three kinds of leaf."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpullm import quant

_NUMPY_NAMES = {np.dtype(np.float32): "F32", np.dtype(np.float16): "F16", np.dtype(np.int32): "I32"}


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An immutable node: the result of `op` on `inputs`. Axes are in NumPy's order, and storage is dense.

    A graph is built once for a bucket of sizes, so `shape[0]` may be only a capacity. `length` is then the input that
    says how many of those leading entries are in use at this step. The others are neither computed nor read.
    """

    op: str
    dtype: str  # a GGUF type name
    shape: tuple[int, ...]
    inputs: tuple[Tensor, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    length: Tensor | None = None
    name: str = ""
    data: np.ndarray | None = None  # a constant's bytes, as uint8 [..., bytes per row]

    @property
    def nbytes(self) -> int:
        return quant.storage_bytes(self.dtype, self.shape)

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def is_alias(self) -> bool:
        """Whether this node lives in its first input's memory."""
        return self.op in ("reshape", "set_rows")

    @property
    def owner(self) -> Tensor:
        """The node whose memory holds this one."""
        return self.inputs[0].owner if self.is_alias else self

    def __add__(self, other: Tensor) -> Tensor:
        return broadcast("add", self, other)

    def __mul__(self, other: Tensor) -> Tensor:
        return broadcast("mul", self, other)

    def __repr__(self) -> str:
        return f"{self.name or self.op} {self.dtype}{list(self.shape)}"


def constant(array: np.ndarray, dtype: str | None = None, *, name: str = "") -> Tensor:
    """A leaf that is uploaded once. With a `dtype`, `array` is uint8 `[..., bytes per row]` in that format."""
    dtype = dtype or _NUMPY_NAMES[array.dtype]
    data = np.ascontiguousarray(array).view(np.uint8)
    block = quant.block_values(dtype)
    blocks, ragged = divmod(data.shape[-1], quant.storage_bytes(dtype, [block]))
    if ragged:
        raise ValueError(f"a row of {data.shape[-1]} bytes is not a whole number of {dtype} blocks")
    return Tensor("constant", dtype, (*data.shape[:-1], blocks * block), name=name, data=data)


def state(dtype: str, shape: tuple[int, ...], *, name: str = "") -> Tensor:
    """A leaf that keeps what `set_rows` wrote from step to step, for every Program. It starts out undefined."""
    return Tensor("state", dtype, shape, name=name)


def placeholder(dtype: str, shape: tuple[int, ...], *, length: Tensor | None = None, name: str = "") -> Tensor:
    """A leaf that each step writes anew."""
    return Tensor("input", dtype, shape, length=length, name=name)


def broadcast(op: str, x: Tensor, other: Tensor) -> Tensor:
    """An element-wise op. `other` has the shape of `x` or of its last axes, and repeats along the rest."""
    require_rows(op, x)
    if other.dtype != "F32" or other.shape != x.shape[-len(other.shape) :]:
        raise ValueError(f"{op}: {other} does not broadcast to {x}")
    return Tensor(op, "F32", x.shape, (x, other), length=x.length)


def require_rows(op: str, x: Tensor) -> None:
    if x.dtype != "F32" or len(x.shape) < 2:
        raise ValueError(f"{op} takes F32 rows, with at least two axes, not {x}")
