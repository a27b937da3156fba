"""Operands as the CUDA launches take them."""

from typing import Any

import torch

from gpullm.backends.multi_output import results_of
from gpullm.backends.protocol import Call, Operand
from gpullm.quant import FORMATS
from kernels_cuda import matrix

ELEMENTS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}


def arguments_of(call: Call) -> list[Any]:
    """Return what most launchers take: the outputs, the length, and then the inputs."""
    counted = call.inputs[0] if call.output.tensor.op in ("route", "select_blocks") else call.output
    return [*outputs_of(call), length_of(counted), *map(view_of, call.inputs)]


def outputs_of(call: Call) -> list[Any]:
    """Return a torch view of each result of a call, and of its scratch."""
    return list(map(view_of, results_of(call.output)))


def length_of(operand: Operand) -> torch.Tensor:
    """Return the one-element tensor that says how many of an operand's leading entries are in use."""
    return operand.length.view(torch.int32)


def view_of(operand: Operand) -> Any:
    """Return an operand as a torch tensor, or as a `Matrix` if it is repacked.

    A format that torch has no type for is its bytes.
    """
    tensor = operand.tensor
    if operand.is_tiled:
        return matrix.Matrix(operand.memory, FORMATS[tensor.dtype].recipe, *tensor.shape[-2:])
    return operand.memory.view(ELEMENTS.get(tensor.dtype, torch.uint8)).view(*tensor.shape[:-1], -1)
