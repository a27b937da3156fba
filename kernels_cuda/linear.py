"""Launches of the linear algebra on plain float32 tensors, which nothing has repacked."""

import torch

from kernels_cuda.launches import RawKernel, RawLaunch

_TILE = 64


def batched_product(
    output: torch.Tensor, length: torch.Tensor, matrices: torch.Tensor, x: torch.Tensor, choices: torch.Tensor
) -> RawLaunch:
    batches, tokens, rows = output.shape
    arguments = output, matrices, x, choices, length, tokens, rows, x.shape[-1]
    return RawLaunch(RawKernel("batched_product"), (batches * -(-tokens // _TILE) * -(-rows // _TILE),), 256, arguments)


def solve_tri(output: torch.Tensor, length: torch.Tensor, triangles: torch.Tensor, right: torch.Tensor) -> RawLaunch:
    systems, size, columns = right.shape
    return RawLaunch(
        RawKernel("solve_tri"), (systems * columns,), 32, (output, triangles, right, length, size, columns)
    )
