"""The graph's one node type, and its three kinds of leaf."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpullm import quant
from gpullm.graph.definitions import OPS, OpDefinition

MAX_AXES = 8

NUMPY_TYPES: dict[str, type] = {"F32": np.float32, "F16": np.float16, "I32": np.int32}

Reader = Callable[[int, int], AbstractContextManager[np.ndarray]]
"""Lends a constant's bytes from a start to a stop, so that a weight need never be in memory whole before its upload."""


class Layout(NamedTuple):
    """The offset and strides of a tensor's values in the memory that holds them, counted in values."""

    offset: int
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, shape: tuple[int, ...]) -> Layout:
        """Return the contiguous, row-major layout of a shape."""
        return cls(0, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def select(self, memory: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the values that this layout picks from a flat array, without a copy."""
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.ndarray(shape, memory.dtype, memory, self.offset * memory.itemsize, strides)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(tensor: Tensor, other: Any) -> Tensor:
        from gpullm.graph import ops  # which are built on this module

        result: Tensor = getattr(ops, name)(*((other, tensor) if reflected else (tensor, other)))
        return result

    return apply


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An immutable node: the result of `op` on `inputs`. Its `shape`, its `dtype` and its operators are public.

    A graph is built once for a bucket of sizes, so `shape[0]` may be only a capacity. `length` is then the input that
    says how many of those leading entries are in use at this step. The others are neither computed nor read.
    """

    op: str
    dtype: str  # a GGUF type name
    shape: tuple[int, ...]  # in NumPy's order
    inputs: tuple[Tensor, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    length: Tensor | None = None
    view: Layout | None = None  # in its owner's memory; without it, the values are dense
    name: str = ""
    reader: Reader | None = None  # of a constant
    layer: int | None = None  # of a weight or a cache, by which it is placed

    @property
    def definition(self) -> OpDefinition:
        """The named inputs and the traits of its op."""
        return OPS[self.op]

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name that the op's definition gives to each of `inputs`."""
        return OPS[self.op].name_inputs(len(self.inputs), self.options.get("extras"))

    def input(self, name: str) -> Tensor:
        """Return the input with this name, or the first of them if it is repeated."""
        return self.inputs[self.input_names.index(name)]

    def inputs_named(self, *names: str) -> tuple[Tensor, ...]:
        """Return the inputs that have any of these names, in the node's order."""
        return tuple(x for name, x in zip(self.input_names, self.inputs, strict=True) if name in names)

    def with_inputs(self, inputs: tuple[Tensor, ...]) -> Tensor:
        """Return this node if it has these inputs, or else a copy that has. Every pass calls this for every node."""
        if inputs == self.inputs:
            return self
        copy = object.__new__(Tensor)
        copy.__dict__.update(self.__dict__, inputs=inputs)  # several times as fast as `dataclasses.replace`
        return copy

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in bytes, when stored densely."""
        return quant.storage_bytes(self.dtype, self.shape)

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.shape[-1]

    @property
    def rows(self) -> int:
        """The number of rows, over all axes but the last."""
        return math.prod(self.shape[:-1])

    @property
    def layout(self) -> Layout:
        """Its offset and strides in its owner's memory."""
        return self.view or Layout.dense(self.shape)

    @property
    def is_computed(self) -> bool:
        """Whether a kernel runs for this node."""
        return bool(self.inputs) and not OPS[self.op].is_view

    @property
    def is_late_input(self) -> bool:
        """Whether this is an input that may be written while the nodes before it already run."""
        return "is_late" in self.options

    @property
    def is_alias(self) -> bool:
        """Whether this node lives in its first input's memory."""
        return OPS[self.op].is_alias

    @property
    def is_exchange(self) -> bool:
        """Whether this node is a host call, or communicates with other ranks. A send or a receive may have no peer."""
        return OPS[self.op].is_collective or "peer" in self.options or self.op == "host_call"

    @property
    def owner(self) -> Tensor:
        """The node whose memory holds this one."""
        return self.inputs[0].owner if self.is_alias else self

    def read(self) -> np.ndarray:
        """Return a constant's bytes, as uint8 `[..., bytes per row]`."""
        assert self.reader
        with self.reader(0, self.nbytes) as data:
            return data.reshape(*self.shape[:-1], -1)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __getitem__ = _operator("view")
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to these

    def __neg__(self) -> Tensor:
        return self * -1

    def __repr__(self) -> str:
        return f"{self.name or self.op} {self.dtype}{list(self.shape)}"


def constant(array: np.ndarray, dtype: str | None = None, *, name: str = "", layer: int | None = None) -> Tensor:
    """Return a leaf that is uploaded once. With a `dtype`, `array` is uint8 `[..., bytes per row]` in that format."""
    dtype = dtype or next(name for name, kind in NUMPY_TYPES.items() if kind == array.dtype)
    data = np.ascontiguousarray(array).view(np.uint8)
    block = quant.block_values(dtype)
    blocks, ragged = divmod(data.shape[-1], quant.storage_bytes(dtype, [block]))
    if ragged:
        raise ValueError(f"a row of {data.shape[-1]} bytes is not a whole number of {dtype} blocks")

    def reader(start: int, stop: int) -> AbstractContextManager[np.ndarray]:
        return nullcontext(data.reshape(-1)[start:stop])

    return Tensor("constant", dtype, (*data.shape[:-1], blocks * block), name=name, reader=reader, layer=layer)


def state(dtype: str, shape: tuple[int, ...], *, name: str = "", layer: int | None = None) -> Tensor:
    """Return a leaf that keeps what was written to it from step to step, for every Program. It starts out undefined.

    Without a layer, each device that reads it has its own copy, and makes the same writes.
    """
    return Tensor("state", dtype, shape, name=name, layer=layer)


def placeholder(
    dtype: str, shape: tuple[int, ...], *, length: Tensor | None = None, name: str = "", is_late: bool = False
) -> Tensor:
    """Return a leaf that each step writes anew. A late one may be written while the nodes before it already run."""
    return Tensor("input", dtype, shape, options={"is_late": True} if is_late else {}, length=length, name=name)
