"""The launcher of element-wise ops and norms, alone or fused into one kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernels_cuda.launches import Argument, Defines, RawKernel, RawLaunch, element_types, flat, whole_warps

MAX_OPERANDS = MAX_NUMBERS = 4

StackOp = tuple[str, int, tuple[float, ...]]
"""An op, how many values it takes from a stack, and its numbers. One that takes none loads the next operand."""


class Strided(NamedTuple):
    """An operand's memory and its strides."""

    values: torch.Tensor  # flat
    strides: tuple[int, ...]  # the `Axes` of strided.cuh


def fits(steps: Sequence[StackOp]) -> bool:
    """Return whether one kernel has room for the operands and the numbers of these steps."""
    operands, numbers = sum(takes == 0 for _, takes, _ in steps), sum(len(numbers) for _, _, numbers in steps)
    return operands <= MAX_OPERANDS and numbers <= MAX_NUMBERS


def launch(
    steps: Sequence[StackOp],
    output: Strided,
    operands: Sequence[Strided],
    length: torch.Tensor,
    axes: int,
    sizes: tuple[int, ...],
    width: int,
) -> RawLaunch:
    """Return the launch of a fused element-wise chain.

    `sizes` are the `Axes` of the result, and `width` is that of a norm's rows. Numbers are no part of the kernel.
    """
    numbers = [number for _, _, own in steps for number in own]
    padded = [*operands, *[operands[0]] * (MAX_OPERANDS - len(operands))]
    arguments: tuple[Argument, ...] = (
        *output,
        *(part for operand in padded for part in (operand.values, operand.strides)),
        *(length, axes, sizes),
        *(*numbers, *[0.0] * (MAX_NUMBERS - len(numbers))),
    )
    texts, count = _texts(steps), math.prod(sizes[:axes])
    defines: Defines = (*element_types(output.values, operands[0].values), ("OPERANDS", len(operands)), *texts.items())
    if "INTO" not in texts:
        return flat(RawKernel("elementwise", defines), count, *arguments)
    return RawLaunch(
        RawKernel("normalize", defines), (count // width,), whole_warps(-(-width // 4)), (*arguments, width)
    )


def _texts(steps: Sequence[StackOp]) -> dict[str, str | int]:
    stack: list[str] = []
    texts: dict[str, str | int] = {}
    loaded = counted = 0
    for op, takes, numbers in steps:
        values = [stack.pop() for _ in range(takes)][::-1]
        options = [f"numbers[{counted + at}]" for at in range(len(numbers))]
        if not takes:
            stack.append(f"x({loaded})")
        elif op.endswith("norm"):
            texts = {
                "INTO": values[0],
                "EPSILON": options[0],
                "CENTERED": int(op == "norm"),
                "UNIT": int(op == "l2_norm"),
            }
            stack.append("normed")
        else:
            stack.append(f"op::{op}({','.join([*values, '{}'][:2] + options if options else values)})")
        loaded, counted = loaded + (not takes), counted + len(numbers)
    return texts | {"RESULT": stack.pop()}
