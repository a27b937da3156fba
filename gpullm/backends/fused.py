"""The builders of fused ops, which the runtime makes for a back end that `supports` them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpullm.backends.lowering import geometry
from gpullm.backends.multi_output import Result, multi_output
from gpullm.graph import Layout, Tensor
from gpullm.graph.definitions import OPS
from gpullm.graph.ops.views import broadcast_to, reshape, strided

MAX_MATMULS = 3


def matmuls(members: Sequence[Tensor], gate: Tensor | None = None) -> Tensor:
    """Return matmuls of one input as one `products` node: a multi-output op, or what `gate` makes of the two.

    The inputs are so many `matrices`, the activations, and then what `extras` names: the `ids` of experts, or the
    `addend_0` of the first matmul, and so on. `gate` is an element-wise op and its options.
    """
    first = members[0]
    extras = {f"addend_{at}": x.input("addend") for at, x in enumerate(members) if "addend" in x.input_names}
    extras |= {"ids": first.input("ids")} if first.definition.is_expert_matmul else {}
    inputs = *(member.input("matrix") for member in members), first.input("x"), *extras.values()
    options = {"matrices": len(members), "extras": tuple(extras), "gate": gate and (gate.op, *gate.options.values())}
    if gate or len(members) == 1:
        return replace(first, op="products", inputs=inputs, options=options)
    return multi_output("products", [Result(member.dtype, member.shape) for member in members], inputs, options, first)


def rope_and_store(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Return one node that computes `q`, and writes `k` and `v` to the KV cache.

    `q` and `k` are ropes by the same angles. The inputs are those of `q`, then the keys before their rope, and the
    other arguments. It also takes over RMS norms of each head: those of `q` and `k`, whose weights come last, and with
    them one of `v` that has no weight.
    """
    heads = [q.input("x"), k.input("x"), v]
    norms = heads[:2] if all(x.op == "rms_norm_mul" and x.input("weight").size == x.width for x in heads[:2]) else []
    norms += [v] if norms and v.op == "rms_norm" else []
    if any(norm.options != norms[0].options for norm in norms):
        norms = []
    heads[: len(norms)] = (norm.input("x") for norm in norms)
    inputs = heads[0], *q.inputs[1:], *heads[1:], keys, values, slots, *(norm.input("weight") for norm in norms[:2])
    options = {**q.options, "norms": len(norms), **(norms[0].options if norms else {})}
    return replace(q, op="rope_and_store", inputs=inputs, options=options)


class StackOp(NamedTuple):
    """One operation of a fused element-wise chain.

    It replaces the top `takes` values of a stack by its result. One that takes none loads the next operand.
    """

    op: str
    takes: int
    numbers: tuple[float, ...] = ()


_LOAD = StackOp("load", 0)


class FusedElementwise(NamedTuple):
    """A chain of element-wise ops, with at most one norm, that runs as one kernel over strided operands."""

    shape: tuple[int, ...]  # which the operands broadcast to
    steps: tuple[StackOp, ...]
    operands: tuple[Tensor, ...]

    @classmethod
    def of(cls, node: Tensor) -> FusedElementwise:
        """Return the chain of an element-wise op, of a norm, or of a node that `node` made."""
        if node.op == "formula":
            return cls(node.shape, node.options["steps"], node.inputs)
        numbers, count = tuple(node.options.values()), len(node.inputs)
        if node.definition.fuses:
            norm, consumer = node.definition.fuses
            return cls(node.shape, (_LOAD, StackOp(norm, 1, numbers), _LOAD, StackOp(consumer, 2)), node.inputs)
        return cls(node.shape, (*[_LOAD] * count, StackOp(node.op, count, numbers)), node.inputs)

    def node(self, length: Tensor | None) -> Tensor:
        """Return the `formula` node that computes this chain."""
        return Tensor("formula", "F32", self.shape, self.operands, {"steps": self.steps}, length)

    @property
    def has_norm(self) -> bool:
        """Whether the chain has a norm in it."""
        return any(OPS[step.op].is_norm for step in self.steps if step.takes)

    def absorbing(self, position: int, source: FusedElementwise) -> FusedElementwise | None:
        """Return this chain with `source` inlined at `position`, or None if the two cannot be one kernel.

        That operand is the result of `source`, reshaped or not.
        """
        operand = self.operands[position]
        if self.has_norm and source.has_norm:
            return None
        if operand.shape == source.shape and not source.has_norm:
            # It may be computed again for each value that it is broadcast to.
            source = source._replace(shape=self.shape)
        elif math.prod(source.shape) != math.prod(self.shape):
            return None
        at = [index for index, step in enumerate(self.steps) if step == _LOAD][position]
        steps = *self.steps[:at], *source.steps, *self.steps[at + 1 :]
        for shape in (self.shape, source.shape):
            own, theirs = self._operands_in(shape), source._operands_in(shape)
            if own and theirs:
                return FusedElementwise(shape, steps, (*own[:position], *theirs, *own[position + 1 :]))
        return None

    def _operands_in(self, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Return the operands for the same values in another shape, or () if that would cut a norm's rows or copy."""
        if shape == self.shape:
            return self.operands
        views = tuple(filter(None, (_reshaped(broadcast_to("formula", x, self.shape), shape) for x in self.operands)))
        keeps_rows = shape[-1] == self.shape[-1] or not self.has_norm
        return views if keeps_rows and len(views) == len(self.operands) else ()


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Return a view of `x` in this shape, or None unless each new axis lies within one run of evenly spaced values."""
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
