"""Formulas: element-wise ops, and at most one norm, that run as one kernel over strided operands."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpullm.backends.lowering import geometry
from gpullm.graph import Layout, Tensor
from gpullm.graph.definitions import OPS
from gpullm.graph.ops.views import broadcast_to, reshape, strided


class Step(NamedTuple):
    """It replaces so many values on top of a stack by its result. One that takes none loads the next operand."""

    op: str
    takes: int
    numbers: tuple[float, ...] = ()


_LOAD = Step("load", 0)


class Formula(NamedTuple):
    shape: tuple[int, ...]  # which the operands broadcast to
    steps: tuple[Step, ...]
    operands: tuple[Tensor, ...]

    @classmethod
    def of(cls, node: Tensor) -> Formula:
        """From an element-wise op, a norm, or what `node` made."""
        if node.op == "formula":
            return cls(node.shape, node.options["steps"], node.inputs)
        numbers, count = tuple(node.options.values()), len(node.inputs)
        if node.definition.fuses:
            norm, consumer = node.definition.fuses
            return cls(node.shape, (_LOAD, Step(norm, 1, numbers), _LOAD, Step(consumer, 2)), node.inputs)
        return cls(node.shape, (*[_LOAD] * count, Step(node.op, count, numbers)), node.inputs)

    def node(self, length: Tensor | None) -> Tensor:
        return Tensor("formula", "F32", self.shape, self.operands, {"steps": self.steps}, length)

    @property
    def has_norm(self) -> bool:
        return any(OPS[step.op].is_norm for step in self.steps if step.takes)

    def absorbing(self, position: int, source: Formula) -> Formula | None:
        """With `source` in place of the operand that is its result, reshaped or not. None if they cannot be one."""
        operand = self.operands[position]
        if self.has_norm and source.has_norm:
            return None
        if (
            operand.shape == source.shape and not source.has_norm
        ):  # it may be computed again for each value that it meets
            source = source._replace(shape=self.shape)
        elif math.prod(source.shape) != math.prod(self.shape):
            return None
        at = [index for index, step in enumerate(self.steps) if step == _LOAD][position]
        steps = *self.steps[:at], *source.steps, *self.steps[at + 1 :]
        for shape in (self.shape, source.shape):
            own, theirs = self._operands_in(shape), source._operands_in(shape)
            if own and theirs:
                return Formula(shape, steps, (*own[:position], *theirs, *own[position + 1 :]))
        return None

    def _operands_in(self, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """For the same values in another shape. None, if that would cut a norm's rows or need a copy."""
        if shape == self.shape:
            return self.operands
        views = tuple(filter(None, (_reshaped(broadcast_to("formula", x, self.shape), shape) for x in self.operands)))
        keeps_rows = shape[-1] == self.shape[-1] or not self.has_norm
        return views if keeps_rows and len(views) == len(self.operands) else ()


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """A view, if each new axis lies within one run of evenly spaced values."""
    if not x.view:
        return reshape(x, shape)
    axes, sizes, (steps,) = geometry(x.shape, [x])
    runs, strides = list(zip(sizes[:axes], steps, strict=False)), []
    left = stride = 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop(0)
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return strided(x, shape, Layout(x.view.offset, tuple(reversed(strides))))
